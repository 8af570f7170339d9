"""Nothing hangs, and no token is dropped silently."""

import os
import time
from unittest import mock

import pytest
import torch
from torch import distributed

from moekit import MoEError, Parallel, PeerLostError, Routing
from moekit.parallel import Channel, one_sided, open_transport
from moekit.parallel.peers import Peers
from tests.parallel import doubles, interpreted
from tests.parallel.cases import (
    ADAPTERS,
    COLLECTIVE_TRANSPORTS,
    assert_same_output,
    over_world,
    pair,
    tokens,
)
from tests.parallel.world import DIED, World

TIMEOUT = 2
# Time for a busy machine to schedule the ranks. The process group's own limit is ten minutes.
SLACK = 5


def over_capacity(dispatch):
    parallel, rank = over_world(dispatch, max_tokens=4), distributed.get_rank()
    whole, spread = pair(parallel, experts=16, top_k=16, hidden=3584, intermediate=4, shared=None)
    x = tokens((1, 5, 0)[rank], 3584)
    with pytest.raises(MoEError, match=r"rank 1 passed 5 rows .* capacity is 4; raise max_tokens"):
        spread(x)
    assert_same_output(whole, spread, x[:4])
    with parallel.using("all-to-all"):
        assert_same_output(whole, spread, x)
    with pytest.raises(MoEError, match="capacity is 4"):
        spread(x)


@pytest.mark.parametrize("dispatch", ["low-latency", interpreted.NAME])
@pytest.mark.parametrize("size", [2, 3])
def test_a_batch_over_capacity_is_an_error_on_every_rank_and_the_next_call_works(
    worlds, size, dispatch
):
    worlds[size].run(over_capacity, dispatch)


def by_hand(dispatch):
    sizes = {"slots": 1, "hidden": 8, "top_k": 1, "dtype": torch.float32, "device": "cpu"}
    channel = Channel(group=distributed.group.WORLD, max_tokens=4, **sizes)
    transport = open_transport(dispatch, channel)

    def start(count):
        routing = Routing(torch.arange(count)[:, None] % 2, torch.ones(count, 1))
        return transport.dispatch(tokens(count, 8), routing)

    handle = start((5, 1)[distributed.get_rank()])
    with pytest.raises(MoEError, match="was not finished"):
        start(1)
    with pytest.raises(MoEError, match="outputs has shape"):
        transport.combine(torch.zeros(1, 8), handle)
    returning = transport.combine(handle.wait()[0], handle)
    with pytest.raises(MoEError, match="already combined"):
        transport.combine(handle.wait()[0], handle)
    assert returning.wait().shape == (handle.tokens, 8) and returning.wait().isnan().all()
    with pytest.raises(MoEError, match="rank 0 passed 5 rows"):
        transport.check()
    handle = start(4)
    assert torch.equal(transport.combine(handle.wait()[0], handle).wait(), tokens(4, 8))
    transport.check()


@pytest.mark.parametrize("dispatch", ["low-latency", interpreted.NAME])
def test_until_it_is_checked_a_fault_is_a_flag_and_an_output_of_nan(worlds, dispatch):
    worlds[2].run(by_hand, dispatch)


def prepared(layout):
    """A layer that has run once, with a timeout that the ranks' start-up cannot use up."""
    world, dtype = distributed.group.WORLD, torch.float32
    if layout in ADAPTERS:
        doubles.install()
        dtype = torch.bfloat16
    for timeout in (30, TIMEOUT):
        parallel = Parallel(tensor_group=world, timeout=timeout)
        parallel = parallel if layout == "tensor" else over_world(layout, timeout=timeout)
        _, spread = pair(parallel, dtype=dtype)
        distributed.barrier()
        spread(x := tokens(2, dtype=dtype, seed=0))
    return spread, x


def assert_gives_up_in_time(spread, x, message=f"lost a peer.* timeout of {TIMEOUT} s"):
    start = time.monotonic()
    for _ in range(3):  # the later calls must not wait again
        with pytest.raises(PeerLostError, match=message):
            spread(x)
    with pytest.raises(PeerLostError, match=message):
        spread.check()
    spread.close()
    distributed.destroy_process_group()  # which waits for any collective that is still running
    assert time.monotonic() - start < TIMEOUT + SLACK


def dying(layout, *message):
    spread, x = prepared(layout)
    if distributed.get_rank() == 1:
        # Between dispatch and combine.
        spread.experts.register_forward_hook(lambda *_: os._exit(1))
    assert_gives_up_in_time(spread, x, *message)


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)


def stalling(layout, path):
    spread, x = prepared(layout)
    if distributed.get_rank() == 0:
        assert_gives_up_in_time(spread, x)
        path.touch()
        return
    wait_for(path)
    # It is too late for a sound result, and must not get a silent one.
    assert_gives_up_in_time(spread, x)


def closing_alone(layout, path):
    spread, _ = prepared(layout)
    if distributed.get_rank() == 1:
        wait_for(path)
        os._exit(1)
    start = time.monotonic()
    spread.close()
    path.touch()
    assert time.monotonic() - start < TIMEOUT + SLACK


@pytest.mark.parametrize("layout", [*COLLECTIVE_TRANSPORTS, interpreted.NAME, "tensor"])
def test_a_rank_that_dies_gives_every_survivor_an_error_in_time(layout):
    assert World(3).run(dying, layout, may_die=[1]) == [None, DIED, None]


@pytest.mark.parametrize("layout", ["all-to-all", "low-latency", interpreted.NAME])
def test_a_rank_that_stalls_gives_both_sides_an_error_in_time(layout, tmp_path):
    World(2).run(stalling, layout, tmp_path / "gave-up", last=True)


@pytest.mark.parametrize("dispatch", ADAPTERS)
def test_a_failure_in_an_outside_library_is_final_and_close_returns(dispatch):
    found = World(2).run(dying, dispatch, f"{dispatch} failed on rank 0", may_die=[1])
    assert found == [None, DIED]


@pytest.mark.parametrize("layout", ["low-latency", interpreted.NAME, *ADAPTERS])
def test_close_returns_when_a_peer_went_silent_after_the_last_call(layout, tmp_path):
    assert World(2).run(closing_alone, layout, tmp_path / "closed", may_die=[1]) == [None, DIED]


def forbidden_ipc():
    def refuse(handle, device):
        if distributed.get_rank():
            raise RuntimeError("pidfd_getfd: Operation not permitted")

    sizes = {"slots": 1, "hidden": 8, "top_k": 1, "dtype": torch.float32, "device": "cpu"}
    channel = Channel(group=distributed.group.WORLD, **sizes)
    with (
        mock.patch.object(one_sided.reductions, "reduce_tensor", return_value=(None, ())),
        mock.patch.object(one_sided, "_open", refuse),
        pytest.raises(MoEError, match=r"on rank 1: pidfd_getfd.* expandable_segments"),
    ):
        one_sided.OneSided(channel, Peers(channel.group, 30))


def test_ipc_that_a_container_forbids_names_expandable_segments_on_every_rank(worlds):
    worlds[2].run(forbidden_ipc)


def disagreeing():
    rank = distributed.get_rank()
    for message, parallel, arguments in (
        ("max_tokens is 4 on rank 0 and 5 on rank 1", over_world(max_tokens=4 + rank), {}),
        ("dispatch is all-gather on rank 0", over_world(COLLECTIVE_TRANSPORTS[rank]), {}),
        ("placement is", over_world(placement=("linear", "round-robin")[rank]), {}),
        ("top_k is 1 on rank 0", over_world(), {"top_k": 1 + rank}),
    ):
        with pytest.raises(MoEError, match=message):
            pair(parallel, **arguments)[1](tokens(1))


def test_ranks_that_disagree_on_settings_are_all_told(worlds):
    worlds[2].run(disagreeing)


def different_batches():
    whole, spread = pair(Parallel(tensor_group=distributed.group.WORLD))
    with pytest.raises(MoEError, match=r"passed \[0, 3\] tokens"):
        spread(tokens(3 * distributed.get_rank()))
    assert_same_output(whole, spread, tokens(3, seed=0))


def test_a_tensor_group_with_different_batches_is_told(worlds):
    worlds[2].run(different_batches)
