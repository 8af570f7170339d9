"""A backend that repacks the weights that moekit owns."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import moekit
from moekit import MoE, MoEError, Options, Router, explain
from moekit.backends import check_backend
from moekit.experts import held_description, own_weights
from tests.backends import transposing
from tests.checkpoints import tiny
from tests.support import build, random_rows, random_weights, relative_error

FORMATS = pytest.mark.parametrize("format", [None, "int4", "nvfp4"])


@pytest.fixture(autouse=True)
def _registered():
    with transposing.registered():
        yield


def make_layer(backend="transposing", format=None, seed=0, **keywords):
    torch.manual_seed(seed)
    experts = build(backend, random_weights(format=format, dtype=torch.float32, bias=True))
    return MoE(Router(4, 2), own_weights(experts), to_logits=torch.randn(4, 128) / 8, **keywords)


def address(experts):
    return held_description(experts).repacked["first"].data_ptr()


def assert_same_output(layer, expected):
    x = random_rows(6, dtype=torch.float32)
    assert relative_error(layer(x), expected(x)) < 1e-5


def assert_same_state(layer, expected):
    found, expected = layer.state_dict(), expected.state_dict()
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_borrowed_weights_are_never_repacked():
    weights = random_weights()
    experts = build("transposing", weights).to("cpu")
    assert held_description(experts).repacked is None
    assert experts.up.data_ptr() == weights["up"].data_ptr()


def test_owned_weights_exist_once():
    experts = build("transposing", random_weights())
    standard = weakref.ref(experts.up_weight.untyped_storage())
    own_weights(experts)
    gc.collect()
    assert standard() is None
    assert "in the backend's own layout" in explain(experts)


def test_a_loaded_layer_is_owned(tmp_path):
    folder = tiny.saved(tiny.tiny_model("qwen3"), tmp_path)
    layer = moekit.load_layer(folder, 1, options=Options(backend="transposing"))
    assert address(layer.experts)
    assert_same_state(layer, moekit.load_layer(folder, 1))


@FORMATS
def test_a_state_dict_has_the_standard_layout(format):
    layer, expected = make_layer(format=format), make_layer("reference", format)
    before = address(layer.experts)
    assert_same_state(layer, expected)
    assert_same_output(layer, expected)
    assert address(layer.experts) == before


@FORMATS
@pytest.mark.parametrize("method", ["update_weights", "load_state_dict"])
def test_new_weights_land_at_the_old_addresses(format, method):
    layer, new = make_layer(format=format), make_layer("reference", format, seed=1)
    assert_same_output(layer, make_layer("reference", format))
    before = address(layer.experts)
    getattr(layer, method)(new.state_dict())
    assert_same_output(layer, new)
    assert address(layer.experts) == before


def test_a_refused_update_changes_nothing():
    layer = make_layer()
    update = {"experts.up_weight": torch.zeros(4, 128, 128), "experts.gate_weight": torch.zeros(1)}
    with pytest.raises(MoEError, match="gate_weight has shape"):
        layer.update_weights(update)
    assert_same_state(layer, make_layer("reference"))


def test_assigned_tensors_are_borrowed():
    layer, new = make_layer(), make_layer("reference", seed=1)
    layer.load_state_dict(new.state_dict(), assign=True)
    assert layer.experts.up.data_ptr() == new.experts.up.data_ptr()
    assert_same_output(layer, new)


def test_rebalancing_swaps_experts_between_two_layouts():
    layer = make_layer(gpu_experts=2)
    before = address(layer.spread.gpu)
    assert held_description(layer.experts).repacked is None
    layer.rebalance([(3, 0), (1, 2)])
    assert_same_output(layer, make_layer("reference"))
    assert address(layer.spread.gpu) == before


def test_only_a_real_cast_or_another_backend_repacks_again():
    layer, expected = make_layer(), make_layer("reference")
    before = address(layer.experts)
    layer.to("cpu", torch.float32).eval().close()
    assert address(layer.experts) == before
    assert_same_state(layer.half(), expected.half())
    assert address(layer.experts)
    layer.experts.options = Options(backend="cpu")
    assert held_description(layer.experts).repacked is None
    assert_same_state(layer, expected)


def test_copies_and_compiled_graphs_run_on_the_repacked_weights():
    layer, expected = make_layer(), make_layer("reference")
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for one in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        assert_same_output(one, expected)


def test_a_tensor_swapped_behind_the_module_is_refused():
    layer, x = make_layer(), random_rows(2, dtype=torch.float32)
    with pytest.raises(MoEError, match="gate_weight was swapped"):
        torch.func.functional_call(layer, make_layer("reference", seed=1).state_dict(), (x,))


def test_a_layout_that_loses_bits_is_refused_and_the_weights_stay(monkeypatch):
    restore = transposing.Transposed.restore
    monkeypatch.setattr(
        transposing.Transposed,
        "restore",
        lambda *call: {name: one.flip(1) for name, one in restore(*call).items()},
    )
    weights = random_weights()
    experts = build("transposing", weights)
    with pytest.raises(MoEError, match="does not give gate_weight back"):
        own_weights(experts)
    assert torch.equal(experts.gate, weights["gate"])


def test_conformance_runs_the_repacked_path():
    class Forgetful(transposing.Transposing):
        _outputs = transposing.ReferenceBackend._outputs

    assert set(check_backend("transposing", only="layer/[br]*").values()) == {"passed"}
    with pytest.raises(MoEError, match="NaN"):
        check_backend(Forgetful, only="layer/biases")
