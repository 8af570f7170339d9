"""Offload's bookkeeping, with both halves on the CPU. `test_gpu.py` runs it on a GPU."""

import pytest
import torch

import moekit
from moekit import Experts, MoEError, Routing
from moekit.backends.cpu import native
from moekit.experts import run_experts
from moekit.parallel import offload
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


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(native, "PARALLEL_FROM", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("backend", "hooked", "order"),
    [("cpu", False, "CGgc"), ("cpu", True, "GgCc"), ("reference", False, "CcGg")],
)
def test_the_gpus_share_is_launched_while_the_cpus_runs(backend, hooked, order, monkeypatch):
    (whole, layer), events = split(3, options={"backend": backend}), []

    def recorded(experts, *arguments, **keywords):
        events.append("C" if experts is layer.experts else "G")
        output = run_experts(experts, *arguments, **keywords)
        events.append("c" if experts is layer.experts else "g")
        return output

    monkeypatch.setattr(offload, "run_experts", recorded)
    if hooked:
        layer.experts.register_forward_hook(lambda *_: None)
    assert_same_output(whole, layer, tokens(9, seed=0))
    assert "".join(events) == order
    assert layer.expert_load().sum() == 9 * 3


@pytest.mark.usefixtures("two_threads")
def test_an_error_in_the_gpus_share_reaches_the_caller_and_the_layer_still_runs(monkeypatch):
    whole, layer = split(3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(layer.spread.gpu, "forward", lambda *_: 1 / 0)
        layer(tokens(9, seed=0))
    assert_same_output(whole, layer, tokens(9, seed=0))
