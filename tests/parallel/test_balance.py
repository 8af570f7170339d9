"""The planner, and moving experts while a layer is in use."""

import collections
import itertools
import json
import statistics
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed

from moekit import MoEError, QuantizedWeight, Routing
from moekit.experts import description_of, held_description
from moekit.parallel import plan_placement
from moekit.parallel.placement import deal, first_placement
from tests.backends import transposing
from tests.parallel import interpreted
from tests.parallel.cases import COLLECTIVE_TRANSPORTS, assert_same_output, over_world, pair, tokens
from tests.support import WEIGHT_FORMATS


def imbalance(placement, load):
    """The busiest rank's load over the mean, when replicas share an expert's load evenly."""
    replicas = collections.Counter(itertools.chain(*placement))
    busiest = max(sum(load[expert] / replicas[expert] for expert in held) for held in placement)
    return busiest * len(placement) / sum(load)


def test_granite_at_8_ranks_with_8_spare_slots_comes_within_a_tenth_of_even():
    loads = json.loads(Path(__file__).with_name("granite_load.json").read_text())["load"]
    linear = first_placement("linear", 32, 8, 0)
    assert statistics.mean(imbalance(linear, load) for load in loads) > 1.3
    planned = [imbalance(plan_placement(load, 8, spare_slots=8), load) for load in loads]
    assert len(planned) == 24 and statistics.mean(planned) <= 1.1


@settings(deadline=None, max_examples=60)
@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=24), st.integers(1, 9), st.integers(0, 30)
)
def test_a_plan_fills_every_slot_and_keeps_every_expert(load, ranks, spare_slots):
    for placement in (
        plan_placement(load, ranks, spare_slots=spare_slots),
        first_placement("linear", len(load), ranks, spare_slots),
        first_placement("round-robin", len(load), ranks, spare_slots),
    ):
        assert [len(held) for held in placement] == deal(len(load) + spare_slots, ranks)
        assert set(itertools.chain(*placement)) == set(range(len(load)))


def test_a_hot_expert_is_replicated_onto_different_ranks():
    placement = plan_placement(torch.tensor([1, 100, 1, 1, 1]), 4, spare_slots=3)
    assert all(held.count(1) == 1 for held in placement)


def test_swaps_mend_what_greedy_packing_leaves():
    load = [8, 7, 6, 5, 4, 0]  # heaviest first gives 17 and 13
    assert imbalance(plan_placement(load, 2), load) == 1


def test_a_node_aware_plan_keeps_each_group_on_one_node():
    load = (torch.rand(32) * 100).tolist()
    placement = plan_placement(load, 8, spare_slots=8, ranks_per_node=4, groups=8)
    first, second = ({one // 4 for one in sum(placement[at : at + 4], ())} for at in (0, 4))
    assert len(first) == len(second) == 4 and not first & second
    assert imbalance(placement, load) < 1.1


@pytest.mark.parametrize(
    ("load", "arguments", "message"),
    [
        ([], {}, "load is"),
        ([1, float("nan")], {}, "load is"),
        (torch.ones(2, 2), {}, "load is"),
        ([1, 2], {"ranks_per_node": 3}, "divide 4 ranks"),
        ([1, 2], {"groups": 3}, "divide 2 experts"),
    ],
)
def test_bad_plans_are_refused_by_name(load, arguments, message):
    with pytest.raises(MoEError, match=message):
        plan_placement(load, 4, **arguments)


def live(dispatch):
    whole, spread = pair(over_world(dispatch, spare_slots=4), experts=8, top_k=2)
    received = []
    spread.experts.register_forward_pre_hook(
        lambda _, inputs: received.append(int((inputs[1].ids >= 0).sum()))
    )
    logits = tokens(12, 8) + torch.tensor([0, 9, 0, 0, 0, 0, 0, 0])
    x, addresses = tokens(12), [tensor.data_ptr() for tensor in spread.buffers()]
    assert_same_output(whole, spread, x, logits=logits)
    ids = whole.router(logits).ids
    assert torch.equal(spread.expert_load(), ids.flatten().bincount(minlength=8))
    spread.rebalance()
    assert not spread.expert_load().any()
    assert_same_output(whole, spread, x, logits=logits)
    assert torch.equal(spread(x, logits=logits, return_routing=True)[1].ids, ids)
    assert addresses == [tensor.data_ptr() for tensor in spread.buffers()]
    return received[:2]


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_rebalancing_evens_the_load_and_keeps_outputs_pointers_and_logical_ids(worlds, dispatch):
    before, after = zip(*worlds[4].run(live, dispatch), strict=True)
    assert sum(before) == sum(after) == 96
    assert max(before) > 1.3 * 24 and max(after) <= 1.15 * 24


def moved(format):
    whole, spread = pair(over_world(spare_slots=2), experts=4, top_k=2, format=format)
    if isinstance(description_of(whole.experts).up, QuantizedWeight):
        name = "up_global_scale" if format == "nvfp4" else "up_scale"
        scale = whole.experts.get_buffer(name)
        factors = torch.tensor([1, 2, 4, 8]).view(-1, *[1] * (scale.dim() - 1))
        scale = scale * factors if scale.is_floating_point() else scale + factors.log2().byte()
        for layer in (whole, spread):
            layer.update_weights({f"experts.{name}": scale})
    routing = Routing(torch.tensor([[0, 3], [1, 2]] * 3 + [[3, 0]]), torch.rand(7, 2))
    for placement in ([(3, 1, 2), (2, 0, 0)], [(0, 0, 0), (3, 2, 1)], [(1, 3, 3), (0, 2, 3)]):
        spread.rebalance(placement)
        assert spread.placement() == tuple(placement)
        assert_same_output(whole, spread, tokens(7), routing=routing)


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)
def test_scales_and_biases_move_with_their_experts_even_as_replicas_on_one_rank(worlds, format):
    worlds[2].run(moved, format)


def moved_in_a_backends_layout():
    with transposing.registered():
        whole, spread = pair(over_world(), experts=4, top_k=2, options={"backend": "transposing"})
        assert held_description(whole.experts).repacked is None
        address = held_description(spread.experts).repacked["first"].data_ptr()
        spread.rebalance([(3, 0), (1, 2)])
        assert_same_output(whole, spread, tokens(7))
        update = {"experts.up_weight": torch.randn_like(whole.experts.up) / 8}
        for layer in (whole, spread):
            layer.update_weights(update)
        assert_same_output(whole, spread, tokens(7))
        assert held_description(spread.experts).repacked["first"].data_ptr() == address


def test_experts_in_a_backends_own_layout_move_and_update_in_place(worlds):
    worlds[2].run(moved_in_a_backends_layout)


def refused():
    whole, spread = pair(over_world(), experts=4, top_k=2)
    for message, placement in (
        ("lacks expert 3", [(0, 1), (2, 2)]),
        (r"has \[3, 1\] experts a rank", [(0, 1, 2), (3,)]),
        ("expected a list of ids", [0, 1]),
        ("placement is .* on rank 0", [(0, 1), (2, 3)][:: 1 - 2 * distributed.get_rank()]),
    ):
        with pytest.raises(MoEError, match=message):
            spread.rebalance(placement)
    spread.rebalance()  # with no load counted, there is nothing to go by
    assert spread.placement() == ((0, 1), (2, 3))
    assert_same_output(whole, spread, tokens(3))


def test_a_refused_placement_changes_nothing(worlds):
    worlds[2].run(refused)
