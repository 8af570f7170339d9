import pytest
import torch
import triton.language as tl

from moekit import Format
from moekit.kernels.cargo import Cargo
from moekit.kernels.plan import Routes, Sizes, make_plan
from moekit.kernels.quantize import quantize_rows, rounded_rows, rounding_of
from moekit.kernels.router import Logits


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile"),
    [
        (1, 1, 1, 8),
        (9, 3, 5, 8),
        (50, 8, 70, 16),
        (300, 2, 2, 8),
        (2500, 2, 40, 128),
        (20000, 8, 3, 64),
    ],
)
def test_every_route_gets_one_row_in_a_tile_of_its_expert(tokens, top_k, experts, tile, device):
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    ids[0, 0] = 0
    ids[1:2] = 2**32  # a hole, although its low half is an expert
    routes = Routes(ids, None, None, tl.constexpr(Sizes(top_k, experts, experts)))
    plan = make_plan(Logits(), routes, tile, first_row=5)

    ids = ids.flatten()
    live, rows = (ids >= 0) & (ids < experts), plan.row_of_pair[: len(ids)]
    assert (rows[~live] == -1).all()
    assert torch.equal(plan.pair_of_row[rows[live]].long(), live.nonzero()[:, 0])
    total, *claims = plan.counters.tolist()
    assert claims == [0, 0, 0]
    entries, covered = plan.tiles.view(-1, 4).tolist(), []
    for index, (expert, first_tile, first_row, count) in enumerate(entries[:total]):
        start = first_row + (index - first_tile) * tile
        span = range(start, min(start + tile, first_row + count))
        assert len(span) and (ids[plan.pair_of_row[span.start : span.stop]] == expert).all()
        covered += span
    assert covered == list(range(5, 5 + int(live.sum())))
    assert not any(count for *_, count in entries[total:])


def test_shuffled_columns_follow_the_documented_bits(device):
    x = torch.randn(70, 192, device=device).bfloat16()
    shuffled = torch.empty_like(x)
    routes = Routes(
        torch.zeros(70, 1, dtype=torch.int32, device=device),
        None,
        None,
        tl.constexpr(Sizes(1, 1, 1)),
    )
    make_plan(Logits(), routes, 8, cargo=Cargo(x=x, shuffled=shuffled, width=tl.constexpr(192)))
    # From the column's (c, h, e, j) to the place's (h, j, c, e).
    assert torch.equal(shuffled, x.view(-1, 4, 2, 2, 4).permute(0, 2, 4, 1, 3).reshape(x.shape))


@pytest.mark.parametrize("name", ["fp8-group128", "fp8-token"])
def test_rows_rounded_in_the_plans_launch_are_those_of_a_launch_of_their_own(name, device):
    x, format = torch.randn(70, 320, device=device).bfloat16(), Format(name)
    ids = torch.zeros(70, 8, dtype=torch.int32, device=device)
    routes, job = (
        Routes(ids, None, None, tl.constexpr(Sizes(8, 1, 1))),
        rounding_of(x, format, None),
    )
    make_plan(Logits(), routes, 8, cargo=Cargo(job))
    expected = quantize_rows(x, format, None, x.dtype).dequantize()
    assert torch.equal(rounded_rows(job, x.dtype).dequantize(), expected)
