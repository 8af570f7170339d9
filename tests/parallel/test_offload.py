"""Offload's bookkeeping, with both halves on the CPU. `test_gpu.py` runs it on a card."""

import pytest
import torch

import moekit
from moekit import Experts, MoEError, Routing
from tests.parallel.cases import assert_same_output, pair, tokens
from tests.support import WEIGHT_FORMATS, random_routing, random_weights


def split(gpu_experts, **arguments):
    return pair(None, spread_arguments={"gpu_experts": gpu_experts}, **arguments)


@pytest.mark.parametrize("gpu_experts", [0, 3, 7, [5, 1]], ids=str)
@pytest.mark.parametrize("format", [None, "fp8-block", "nvfp4"])
@pytest.mark.parametrize("transform", [None, lambda rows, ids: rows.tanh() * ids[:, None]])
def test_the_two_halves_add_up_to_the_whole(gpu_experts, format, transform):
    whole, layer = split(gpu_experts, format=format, route_transform=transform)
    layer.warmup(8)
    for count in (0, 9):
        assert_same_output(whole, layer, tokens(count, seed=0))
    assert_same_output(whole, layer, tokens(9, seed=0), routing=random_routing(9, 7, 3, holes=0.3))


def test_only_the_chosen_experts_follow_the_model_to_another_device():
    _, layer = split([5, 1])
    assert layer.placement() == ((5, 1), (0, 2, 3, 4, 6))
    assert "these 5 stay on the CPU" in moekit.explain(layer)
    layer.to("meta", torch.bfloat16)
    weights = [one for name, one in layer.named_buffers() if name.endswith("up_weight")]
    assert [(len(one), one.device.type) for one in weights] == [(5, "cpu"), (2, "meta")]
    assert {one.dtype for one in weights} == {torch.bfloat16}


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)
def test_the_busiest_experts_move_to_the_gpu_and_updates_find_them(format):
    (whole, layer), x = split(2, format=format), tokens(7, seed=0)
    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    layer(x[:3], routing=Routing(torch.tensor([[6, 1], [6, 4], [1, -1]]), torch.ones(3, 2)))
    layer.rebalance()
    assert layer.placement()[0] == (6, 1)
    assert_same_output(whole, layer, x)

    weights = random_weights(7, 128, 64, format=format, dtype=torch.float32, bias=True)
    state = {f"experts.{name}": one for name, one in Experts(**weights).state_dict().items()}
    layer.update_weights(state)
    whole.update_weights(state)
    assert_same_output(whole, layer, x)
    assert addresses == [tensor.data_ptr() for tensor in layer.buffers()]
    _, fresh = split(2, format=format)
    fresh.load_state_dict(layer.state_dict())
    assert_same_output(whole, fresh, x)


@pytest.mark.parametrize("gpu_experts", [-1, 8, 1.5, True, "3", [1, 1], [7]], ids=repr)
def test_a_bad_count_or_list_is_refused(gpu_experts):
    with pytest.raises(MoEError, match="gpu_experts is"):
        split(gpu_experts)
