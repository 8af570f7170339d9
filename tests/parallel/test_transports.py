"""Real processes give the single-process result."""

import pytest
import torch
from torch import distributed

from benchmarks import wire
from moekit import Routing
from tests.parallel import interpreted
from tests.parallel.cases import (
    COLLECTIVE_TRANSPORTS,
    assert_same_on_rounded_rows,
    assert_same_output,
    over_world,
    pair,
    tokens,
)
from tests.support import WEIGHT_FORMATS, random_routing

TRANSPORTS = (*COLLECTIVE_TRANSPORTS, interpreted.NAME)
everywhere = pytest.mark.parametrize(
    ("size", "dispatch"), [(size, dispatch) for size in (2, 3, 4) for dispatch in TRANSPORTS]
)


def uneven_batches(dispatch, placement):
    rank = distributed.get_rank()
    whole, spread = pair(over_world(dispatch, placement=placement))
    for count in ((5, 16, 1, 9), (0, 3, 0, 0), (0, 0, 0, 0), (2, 0, 7, 1)):
        assert_same_output(whole, spread, tokens(count[rank]))
    assert_same_output(whole, spread, tokens(6).view(2, 3, -1))
    return spread.placement()[rank], spread.experts.num_experts


@everywhere
@pytest.mark.parametrize("placement", ["linear", "round-robin"])
def test_uneven_batches_and_idle_ranks_match_one_process(worlds, size, dispatch, placement):
    held, counts = zip(*worlds[size].run(uneven_batches, dispatch, placement), strict=True)
    assert sum(counts) == 7
    assert held[1][0] == (1 if placement == "round-robin" else counts[0])


def all_to_one_rank(dispatch):
    whole, spread = pair(over_world(dispatch), experts=8, top_k=2)
    for held in (spread.placement()[0], spread.placement()[-1]):
        routing = Routing(torch.tensor([held[:2]] * 16), torch.rand(16, 2))
        assert_same_output(whole, spread, tokens(16), routing=routing)


@everywhere
def test_every_token_can_go_to_one_rank(worlds, size, dispatch):
    worlds[size].run(all_to_one_rank, dispatch)


def quantized_weights(dispatch, formats):
    for format in formats:
        whole, spread = pair(over_world(dispatch), format=format)
        assert_same_output(whole, spread, tokens(1 + 2 * distributed.get_rank()))


@everywhere
def test_quantized_weights_match_one_process(worlds, size, dispatch):
    worlds[size].run(quantized_weights, dispatch, WEIGHT_FORMATS[size - 2 :: 3])


def holes_and_repeats(dispatch):
    whole, spread = pair(over_world(dispatch), shared=None)
    torch.manual_seed(distributed.get_rank())
    routing, x = random_routing(9, 7, 3, holes=0.3), tokens(9)
    routing.ids[0], x[0] = -1, torch.nan
    routing.ids[1], routing.weights[1] = 4, 0.5
    routing.ids[2, 0] = 8  # a physical id, but no logical one
    expected, found = whole(x, routing=routing), spread(x, routing=routing)
    assert not found[0].any()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dispatch", TRANSPORTS)
def test_holes_add_nothing_and_repeated_ids_add_up(worlds, dispatch):
    worlds[3].run(holes_and_repeats, dispatch)


@pytest.mark.parametrize(
    ("dispatch", "once_a_rank", "control"),
    [
        ("all-gather", False, (120, 0)),
        ("low-latency", False, (0, 0)),
        ("all-to-all", True, (120, 0)),
        ("one-sided", True, (48, 48)),
    ],
)
def test_bytes_on_the_wire_are_the_documented_ones(worlds, dispatch, once_a_rank, control):
    outward, back, _ = zip(
        *worlds[4].run(wire.count, dispatch, "fp8-group128", 6, 256), strict=True
    )
    copies = 0
    for rank in range(4):
        torch.manual_seed(rank)
        for owners in (wire.route(6).ids // 64).tolist():
            copies += len(set(owners if once_a_rank else range(4)) - {rank})
    assert (copies < 4 * 6 * 3) == once_a_rank
    packet = 352  # 256 codes, 2 scales, 8 ids and 8 weights, padded to 32 bytes
    assert sum(outward) == copies * packet + 4 * control[0]
    assert sum(back) == copies * 512 + 4 * control[1]


def with_backend(dispatch, backend):
    interpreted.mend_once()
    for wire_format in ("none", "fp8-group32"):
        parallel = over_world(dispatch, max_tokens=4, wire_format=wire_format)
        sizes = {"experts": 4, "top_k": 2, "hidden": 64, "intermediate": 32, "shared": None}
        whole, spread = pair(parallel, options={"backend": backend}, whole_backend="cpu", **sizes)
        x = tokens(1 + 2 * distributed.get_rank(), 64)
        assert_same_on_rounded_rows(whole, spread, x, wire_format)


@pytest.mark.parametrize("dispatch", TRANSPORTS)
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_every_backend_reads_rows_where_a_transport_leaves_them(worlds, dispatch, backend):
    worlds[2].run(with_backend, dispatch, backend)
