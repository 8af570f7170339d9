"""What only DeepEP's adapters do, against its double."""

import warnings
from unittest import mock

import pytest

from moekit import MoEError
from moekit.parallel.adapters.deepep import buffer as shared_buffer
from moekit.parallel.peers import Peers
from tests.parallel import doubles
from tests.parallel.cases import assert_close, assert_same_output, over_world, pair, tokens
from tests.parallel.doubles.common import built, watchers
from tests.parallel.test_adapters import BF16, HIGH, LOW, V2, layers


def nvfp4_rows(newest):
    whole, spread = layers(
        LOW,
        newest=newest,
        settings={"wire_format": "nvfp4"},
        input_format="nvfp4",
        expert_arguments={"input_scale": 2**-9, "down_input_scale": 2**-6},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_output(whole, spread, tokens(3, dtype=BF16))
    spread.close()
    [buffer] = built
    return bool(buffer.last_dispatch.use_nvfp4), [str(one.message) for one in caught]


def test_a_build_without_nvfp4_falls_back_with_one_warning(worlds):
    assert worlds[2].run(nvfp4_rows, True)[0] == (True, [])
    warning = "this build of DeepEP has no use_nvfp4, so rows travel as bfloat16"
    assert worlds[2].run(nvfp4_rows, False)[0] == (False, [warning])


def fabric(dispatch, options, newest):
    _, spread = layers(dispatch, options, newest=newest)
    spread(tokens(1, dtype=BF16))
    spread.close()
    [buffer] = built
    return buffer.built.allow_mnnvl, buffer.built.use_fabric


@pytest.mark.parametrize("dispatch", [HIGH, LOW])
def test_fabric_options_reach_builds_that_have_them(worlds, dispatch):
    assert worlds[2].run(fabric, dispatch, {}, True)[0] == (False, False)
    assert worlds[2].run(fabric, dispatch, {"allow_mnnvl": True}, True)[0] == (True, True)
    assert worlds[2].run(fabric, dispatch, {"allow_mnnvl": True}, False)[0] == (True, None)


def prefill_and_decode(first, ranks_per_node):
    doubles.install(ranks_per_node=ranks_per_node)
    parallel, x = over_world(first), tokens(5, dtype=BF16)
    whole, spread = pair(parallel, dtype=BF16)
    with mock.patch.object(shared_buffer, "RANKS_PER_NODE", ranks_per_node):
        for dispatch in (first, HIGH, LOW, HIGH):
            with parallel.using(dispatch):
                assert_same_output(whole, spread, x)
                assert_close(spread.interleave([x[:2], x])[1], whole(x))
        [live] = (buffer for buffer in built if not buffer.destroyed)
        assert live.clean_for is not None  # a graph's replay of a decode would not clean it
        if ranks_per_node == 1:
            with pytest.raises(MoEError, match="across nodes a process has one DeepEP buffer"):
                pair(over_world(LOW, max_tokens=32), dtype=BF16)[1](x)
    spread.close()
    assert live.destroyed
    return [buffer.built.low_latency_mode for buffer in built]


@pytest.mark.parametrize(
    ("first", "ranks_per_node", "modes"),
    [(LOW, 8, [True]), (HIGH, 8, [False, True]), (LOW, 1, [True]), (HIGH, 1, [True])],
)
def test_prefill_and_decode_share_one_buffer_and_start_nvshmem_once(
    worlds, first, ranks_per_node, modes
):
    assert worlds[2].run(prefill_and_decode, first, ranks_per_node)[0] == modes


def with_three_ranks():
    with pytest.raises(MoEError, match="DeepEP has no kernels for 3 ranks"):
        layers(HIGH)[1](tokens(1, dtype=BF16))


def test_high_throughput_declines_a_number_of_ranks_that_deepep_lacks(worlds):
    worlds[3].run(with_three_ranks)


def before_the_elastic_buffer():
    _, spread = layers(V2)
    events, all_gather = [], Peers.all_gather

    def agreed_over_gloo(peers, value, device):
        return [value] * peers.size

    def on_the_device(peers, tensor):
        events.append("collective")
        return all_gather(peers, tensor)

    watchers.append(events.append)
    with mock.patch.multiple(Peers, gather_objects=agreed_over_gloo, all_gather=on_the_device):
        spread(tokens(1, dtype=BF16))
    watchers.clear()
    spread.close()
    return events[:2]


def test_a_collective_on_the_device_makes_the_communicator_that_v2_borrows(worlds):
    assert worlds[1].run(before_the_elastic_buffer) == [["collective", "__init__"]]
