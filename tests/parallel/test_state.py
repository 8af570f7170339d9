"""A share of the weights goes only to the rank that it is for."""

import warnings

import pytest
import safetensors.torch
import torch
from torch import distributed

from moekit import MoEError, Parallel
from tests.parallel.cases import assert_same_output, grid, over_world, pair, tokens


def from_rank(source, value):
    box = [value]
    distributed.broadcast_object_list(box, source)
    return box[0]


def another_rank_s_state():
    whole, spread = pair(Parallel(**grid(), timeout=30), experts=8)
    model, rank = torch.nn.Sequential(spread), distributed.get_rank()
    for source in (0, 3):
        state = safetensors.torch.load(
            from_rank(source, safetensors.torch.save(model.state_dict()))
        )
        if rank == source:
            with warnings.catch_warnings(action="error"):
                model.load_state_dict(state)
            continue
        state["0.to_logits.weight"].zero_()
        message = f"share of expert rank {source // 2} of 2 and tensor rank {source % 2} of 2"
        with pytest.raises(MoEError, match=message):
            model.load_state_dict(state, strict=False)
        with pytest.raises(MoEError, match=message):
            spread.update_weights({name[2:]: tensor for name, tensor in state.items()})
    spread.update_weights(spread.state_dict())
    assert_same_output(whole, spread, tokens(3, seed=0))


def test_another_rank_s_state_is_refused_before_anything_is_written(worlds):
    worlds[4].run(another_rank_s_state)


def of_the_first_release():
    (whole, spread), (_, fresh) = (pair(over_world(), experts=4) for _ in range(2))
    spread.rebalance(spread.placement()[::-1])
    state = spread.state_dict()
    del state["spread.position"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        fresh.load_state_dict({"to_logits.weight": state["to_logits.weight"]}, strict=False)
        fresh.load_state_dict(state)
    assert_same_output(whole, fresh, tokens(3))
    return [str(one.message).partition(";")[0] for one in caught]


def test_a_state_dict_with_no_position_loads_and_warns_if_there_are_other_ranks(worlds):
    warning = "the state dict has no spread.position, so the rank that saved it cannot be known"
    assert worlds[2].run(of_the_first_release) == [[warning]] * 2
    assert worlds[1].run(of_the_first_release) == [[]]


def loaded_on_one_rank():
    whole, spread = pair(over_world(), experts=4)
    before = {name: tensor.clone() for name, tensor in spread.state_dict().items()}
    spread.rebalance(spread.placement()[::-1])
    spread(x := tokens(3))
    if distributed.get_rank():
        spread.load_state_dict(before)
    with pytest.raises(MoEError, match="different settings or placements"):
        spread(x)
    spread.load_state_dict(before)
    assert_same_output(whole, spread, x)


def test_a_placement_that_only_one_rank_loaded_is_refused(worlds):
    worlds[2].run(loaded_on_one_rank)


def already_cut(layout):
    if layout == "gpu_experts":
        whole, spread = pair(None, experts=8, spread_arguments={"gpu_experts": 4})
    else:
        whole, spread = pair(Parallel(**{layout: distributed.group.WORLD}), experts=8)
    for name in ("up_weight", "down_weight", "up_bias"):
        share = torch.zeros_like(spread.experts.get_buffer(name))
        with pytest.raises(MoEError, match=f"{name} has shape .*; expected the whole"):
            spread.update_weights({f"experts.{name}": share})
    assert_same_output(whole, spread, tokens(3, seed=0))


@pytest.mark.parametrize("layout", ["expert_group", "tensor_group", "gpu_experts"])
def test_an_update_of_some_stacked_experts_is_not_taken_as_already_cut(worlds, layout):
    worlds[2].run(already_cut, layout)
