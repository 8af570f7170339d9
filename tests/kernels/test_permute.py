import pytest
import torch
import triton
import triton.language as tl

from moekit import Format, Router, routing
from moekit.backends import check_backend
from moekit.backends.deep_gemm import DeepGemmBackend
from moekit.backends.routing import sort_on_device
from moekit.backends.triton.pipeline import permute_strategy
from moekit.kernels.launcher import Launcher
from moekit.kernels.permutation import Routes, Sizes, locate
from moekit.kernels.permute import permute as launch_permute
from moekit.kernels.prologue import Prologue
from moekit.kernels.quantize import quantize_job, quantize_rows, quantized_rows
from moekit.kernels.topk import Logits, as_logits, empty_routing
from moekit.router import scores_of
from tests.backends.doubles import deep_gemm as double


def permute(launcher, logits, routes, block_m, **options):
    block = permute_strategy(*routes.ids.shape, routes.sizes.value.experts).block
    return launch_permute(launcher, logits, routes, block_m, block, **options)


@triton.jit
def _note_places(permutation, places, tokens: tl.constexpr):
    place = locate(permutation, tl.program_id(0), 1, tokens)
    for field in tl.static_range(4):
        tl.store(places + 4 * tl.program_id(0) + field, place[field])


def tiles_of(permutation, tokens):
    """Each one's expert, first row and rows, as a kernel finds them."""
    places = torch.empty_like(permutation.tiles).view(-1, 4)
    _note_places[(len(places),)](permutation, places, tokens)
    return [(expert, first, rows) for expert, _, first, rows in places.tolist()]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile"),
    [
        (1, 1, 1, 8),
        (9, 3, 5, 8),
        (50, 8, 70, 16),
        (300, 2, 2, 8),
        (2500, 2, 40, 128),
        (2500, 2, 30, 144),
        (2500, 4, 3, 96),
        (6000, 8, 3, 192),
    ],
)
def test_every_route_gets_one_row_in_a_tile_of_its_expert(tokens, top_k, experts, tile, device):
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    ids[0, 0] = 0
    ids[1:2] = 2**32  # a hole, although its low half is an expert
    routes = Routes(ids, None, None, tl.constexpr(Sizes(top_k, experts, experts)))
    permutation = permute(Launcher(), Logits(), routes, tile, first_row=5)

    ids = ids.flatten()
    live, rows = (ids >= 0) & (ids < experts), permutation.row_of_route[: len(ids)]
    assert (rows[~live] == -1).all()
    assert torch.equal(permutation.route_of_row[rows[live]].long(), live.nonzero()[:, 0])
    total, *claims = permutation.counters.tolist()
    assert claims == [0, 0, 0]
    tiles, covered = tiles_of(permutation, tile), []
    for expert, first, count in tiles[:total]:
        assert 0 < count <= tile
        assert (ids[permutation.route_of_row[first : first + count]] == expert).all()
        covered += range(first, first + count)
    assert sorted(covered) == list(range(5, 5 + int(live.sum())))
    assert not any(count for *_, count in tiles[total:])


@pytest.mark.parametrize(
    ("tile", "rows", "expected"),
    [
        (144, 140, [140]),
        (144, 160, [128, 32]),
        (144, 530, [128, 144, 128, 130]),
        (192, 390, [128, 128, 134]),
    ],
)
def test_a_tiles_remainder_is_used_only_to_save_a_short_tile(tile, rows, expected, device):
    ids = torch.zeros(rows, 1, dtype=torch.int32, device=device)
    permutation = permute(
        Launcher(), Logits(), Routes(ids, None, None, tl.constexpr(Sizes(1, 1, 1))), tile
    )
    assert [count for *_, count in sorted(tiles_of(permutation, tile))] == expected


@pytest.mark.parametrize("tokens", [7, 211])
def test_permuting_routes_as_the_router_does(tokens, device):
    router = Router(40, 6, scoring="sigmoid", groups=(4, 2)).to(device)
    scores = scores_of(router, torch.randn(tokens, 40, device=device), None)
    found, expected = empty_routing(scores), routing.route(scores)
    x = torch.randn(tokens, 640, device=device).bfloat16()
    prologue = Prologue(x=x, shuffled=torch.zeros_like(x), width=tl.constexpr(640))
    routes = Routes(found.ids, found.weights, None, tl.constexpr(Sizes(6, 40, 40)))
    permutation = permute(Launcher(), as_logits(scores), routes, 16, prologue=prologue)
    assert torch.equal(found.ids, expected.ids)
    torch.testing.assert_close(found.weights, expected.weights)
    by_row = expected.ids.flatten()[permutation.route_of_row[: 6 * tokens]]
    assert torch.equal(by_row, expected.ids.flatten().sort().values)
    assert torch.equal(prologue.shuffled.sort().values, x.sort().values)


def test_shuffled_columns_follow_the_documented_bits(device):
    x = torch.randn(70, 192, device=device).bfloat16()
    shuffled = torch.empty_like(x)
    routes = Routes(
        torch.zeros(70, 1, dtype=torch.int32, device=device),
        None,
        None,
        tl.constexpr(Sizes(1, 1, 1)),
    )
    permute(
        Launcher(),
        Logits(),
        routes,
        8,
        prologue=Prologue(x=x, shuffled=shuffled, width=tl.constexpr(192)),
    )
    # From the column's (c, h, e, j) to the place's (h, j, c, e).
    assert torch.equal(shuffled, x.view(-1, 4, 2, 2, 4).permute(0, 2, 4, 1, 3).reshape(x.shape))


@pytest.mark.parametrize("name", ["fp8-group128", "fp8-token"])
def test_rows_quantized_in_the_prologue_are_those_of_a_launch_of_their_own(name, device):
    x, format = torch.randn(70, 320, device=device).bfloat16(), Format(name)
    ids = torch.zeros(70, 16, dtype=torch.int32, device=device)
    routes, job = (
        Routes(ids, None, None, tl.constexpr(Sizes(16, 1, 1))),
        quantize_job(x, format, None),
    )
    permute(Launcher(), Logits(), routes, 8, prologue=Prologue(job))
    expected = quantize_rows(Launcher(), x, format, None, x.dtype).dequantize()
    assert torch.equal(quantized_rows(job, x.dtype).dequantize(), expected)


@pytest.mark.parametrize("routes", [1, 130, 700, 1500])
def test_outside_backends_get_the_rows_of_an_argsort(routes, device, monkeypatch):
    ids = torch.randint(-1, 5, (routes,), device=device)
    ids[0] = 3
    live = ids >= 0
    for has_triton in (lambda _: True, lambda _: False):
        monkeypatch.setattr("moekit.backends.routing.has_triton", has_triton)
        rows = sort_on_device(ids, 5)
        assert (rows[~live] == -1).all()
        assert rows[live].sort().values.tolist() == list(range(live.sum()))
        assert torch.equal(ids[live].sort().values[rows[live]], ids[live])


def test_deep_gemm_runs_on_the_router_and_the_permutation(device, monkeypatch):
    monkeypatch.setattr("moekit.backends.routing.has_triton", lambda _: True)
    double.install(monkeypatch)
    outcomes = check_backend(DeepGemmBackend, device=device, only="routing/[hf]*")
    assert outcomes == {"routing/holes": "passed", "routing/from-logits": "passed"}
