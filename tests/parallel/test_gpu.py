"""What one GPU can show. Every case runs in child processes, which are killed if they hang."""

import contextlib
import time
import warnings

import pytest
import torch
from torch import distributed

from moekit import MoEError, Parallel, PeerLostError, Routing
from moekit.parallel import to_slabs
from tests.parallel.cases import COLLECTIVE_TRANSPORTS, assert_close, over_world, pair, tokens
from tests.parallel.world import World
from tests.support import random_routing

pytestmark = pytest.mark.gpu
BF16, HIDDEN, CAPACITY = torch.bfloat16, 256, 8
# Against fp32 arithmetic: the activation, each rank's part and the sums are rounded to bfloat16.
TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def cards():
    """NCCL allows one rank a GPU, so two that share it meet over gloo."""
    worlds = {
        "nccl": World(1, backend="nccl", gpu=True, patience=60),
        "shared": World(2, gpu=True, patience=60),
    }
    for world in worlds.values():
        world.start()
    yield worlds
    for world in worlds.values():
        world.stop()


def layers(parallel, whole_backend="reference", **more):
    sizes = {"experts": 8, "top_k": 2, "hidden": HIDDEN, "intermediate": 128, "dtype": BF16}
    return pair(parallel, device="cuda", whole_backend=whole_backend, **sizes, **more)


def rows(count, seed=0):
    return tokens(count, HIDDEN, BF16, seed=10 * seed + distributed.get_rank(), device="cuda")


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(layer, x):
    """A function that replays `layer` on new rows."""
    x, graph = x.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    def replay(new):
        x.copy_(new)
        graph.replay()
        return y.clone()

    return replay


def eagerly(dispatch):
    rank = distributed.get_rank()
    whole, spread = layers(over_world(dispatch, max_tokens=CAPACITY))
    for seed, counts in enumerate([(8, 3), (0, 8), (3, 0), (3, 8)]):
        x = rows(counts[rank], seed)
        assert_close(spread(x), whole(x), TOLERANCE)
    routing = Routing(torch.tensor([[0, 1]] * 8).int().cuda(), torch.rand(8, 2).cuda())
    assert_close(spread(rows(8), routing=routing), whole(rows(8), routing=routing), TOLERANCE)
    batches = [rows(8, 1), rows(3, 2)]
    for found, x in zip(spread.interleave(batches), batches, strict=True):
        assert_close(found, whole(x), TOLERANCE)
    spread.check()
    spread.close()


def from_a_graph(dispatch):
    whole, spread = layers(over_world(dispatch, max_tokens=CAPACITY))
    x = rows(3 if distributed.get_rank() else 8)
    spread(x)
    with no_host_sync():
        spread(x)
    replay = captured(spread, x)
    for seed in range(1, 5):
        if seed == 3:
            spread.rebalance([held[::-1] for held in spread.placement()[::-1]])
        x = rows(len(x), seed)
        found = replay(x)
        assert torch.equal(found, spread(x))
        assert_close(found, whole(x), TOLERANCE)
    assert spread.expert_load().sum() == 4 * len(x) * 2
    spread.check()
    del replay
    spread.close()


def over_capacity_in_a_graph(dispatch):
    whole, spread = layers(over_world(dispatch, max_tokens=CAPACITY))
    x = rows(3 if distributed.get_rank() else CAPACITY + 1)
    with warnings.catch_warnings(action="ignore"):
        spread(x)
        with pytest.raises(MoEError, match="rank 0 passed 9 rows"):
            spread.check()
        replay = captured(spread, x)
    spread.check()
    assert replay(x).isnan().all()
    with pytest.raises(MoEError, match="rank 0 passed 9 rows"):
        spread.check()
    assert_close(spread(rows(8)), whole(rows(8)), TOLERANCE)
    spread.check()
    del replay
    spread.close()


def out_of_step_in_a_graph(dispatch):
    parallel, rank = over_world(dispatch, max_tokens=CAPACITY), distributed.get_rank()
    (whole, first), (_, second), x = layers(parallel), layers(parallel), rows(8)
    for layer in (first, second):
        layer(x)
    replays = [captured(layer, x) for layer in (first, second)]
    assert replays[rank](x).isnan().all()
    with pytest.raises(MoEError, match="out of step"):
        first.check()
    assert_close(replays[1](x), whole(x), TOLERANCE)
    second.check()
    del replays
    first.close()
    second.close()


def test_one_sided_notices_ranks_out_of_step_inside_a_graph(cards):
    cards["shared"].run(out_of_step_in_a_graph, "one-sided")


def summed_over_nccl():
    for batch_invariant in (False, True):
        parallel = Parallel(tensor_group=distributed.group.WORLD)
        whole, spread = layers(parallel, options={"batch_invariant": batch_invariant})
        spread(x := rows(8))
        with no_host_sync():
            spread(x)
        assert_close(captured(spread, x)(rows(8, 1)), whole(rows(8, 1)), TOLERANCE)
        spread.check()


def test_the_tensor_parallel_sum_and_its_stamps_need_no_host_sync(cards):
    cards["nccl"].run(summed_over_nccl)


def fp8_on_the_wire(dispatch):
    parallel = over_world(dispatch, max_tokens=CAPACITY)
    options = {"input_format": "fp8-group128"}
    whole, spread = layers(parallel, "auto", format="fp8-block", options=options)
    x = rows(8)
    spread(x)
    with no_host_sync():
        found = spread(x)
    assert_close(found, whole(x), TOLERANCE)
    spread.check()
    spread.close()


@pytest.mark.parametrize("case", [eagerly, from_a_graph, over_capacity_in_a_graph])
def test_low_latency_over_nccl(cards, case):
    cards["nccl"].run(case, "low-latency")


@pytest.mark.parametrize("case", [eagerly, from_a_graph, over_capacity_in_a_graph, fp8_on_the_wire])
def test_one_sided_between_two_processes_on_one_card(cards, case):
    cards["shared"].run(case, "one-sided")


@pytest.mark.parametrize("dispatch", ["all-to-all", "all-gather"])
@pytest.mark.parametrize("world", ["nccl", "shared"])
def test_the_variable_size_transports_carry_cuda_tensors(cards, world, dispatch):
    cards[world].run(eagerly, dispatch)


def examined(backend):
    from moekit.cli.doctor.transports import checked_transports  # which imports every command

    device = torch.device("cuda", 0)
    with checked_transports(device, backend, "[alo]*/bf16") as findings:
        return {name: finding.cases for name, finding in findings.items()}


@pytest.mark.parametrize(("world", "backend"), [("nccl", "cpu:gloo,cuda:nccl"), ("shared", "gloo")])
def test_the_doctor_passes_moekit_s_own_transports(cards, world, backend):
    passed = {name: {"bf16": "passed"} for name in (*COLLECTIVE_TRANSPORTS, "one-sided")}
    assert cards[world].run(examined, backend)[0] == passed


def offloaded():
    x = rows(8)
    for gpu_experts in (0, 4):
        whole, split = layers(None, "auto", spread_arguments={"gpu_experts": gpu_experts})
        split.cuda()
        assert split.experts.up_weight.is_cpu and len(split.experts.up_weight) == 8 - gpu_experts
        assert not gpu_experts or split.spread.gpu.up_weight.is_cuda
        assert_close(split(x), whole(x), TOLERANCE)
    split.rebalance([(7, 1, 5, 3), (0, 2, 4, 6)])
    assert_close(split(x), whole(x), TOLERANCE)


def test_offload_matches_the_all_gpu_result(cards):
    cards["nccl"].run(offloaded)


def slabs():
    x, routing = rows(8), random_routing(8, 4, 2, holes=0.3, device="cuda")
    expected = x * routing.weights.nan_to_num().sum(1, keepdim=True)
    for checking in (contextlib.nullcontext(), no_host_sync()):
        with checking:
            grouped = to_slabs(x, routing, 4)
            found = grouped.reduce(grouped.data)
    assert_close(found, expected.to(BF16))


def test_slabs_need_no_host_sync(cards):
    cards["nccl"].run(slabs)


def absent_peer():
    timeout = 2
    distributed.barrier()
    _, spread = layers(over_world("one-sided", max_tokens=CAPACITY, timeout=timeout))
    x = rows(8)
    spread(x)
    replay = captured(spread, x)
    if distributed.get_rank():
        distributed.barrier()  # it comes only after rank 0 has given up
    start = time.monotonic()
    assert replay(x).isnan().all()
    with pytest.raises(MoEError, match=f"rank {1 - distributed.get_rank()} died, gave up or"):
        spread.check()
    assert time.monotonic() - start < 1.5 * timeout
    if not distributed.get_rank():
        distributed.barrier()
    del replay
    spread.close()


def test_one_sided_gives_up_on_an_absent_peer_inside_a_graph(cards):
    cards["shared"].run(absent_peer)


def stuck_stream():
    _, spread = layers(over_world("low-latency", max_tokens=CAPACITY, timeout=0.5))
    spread(rows(8))
    spread.check()
    torch.cuda._sleep(3 * 10**9)  # cycles: 1.5 s or more, like a collective that awaits a peer
    with pytest.raises(PeerLostError, match=r"lost a peer.* timeout of 0\.5 s"):
        spread.check()
    spread.close()


def test_check_aborts_nccl_when_the_stream_is_stuck(cards):
    cards["nccl"].run(stuck_stream, last=True)
