"""A quantized shared expert stays packed, and still takes every state that it took unpacked."""

import copy

import pytest
import torch

import moekit
from moekit import MoEError
from tests.checkpoints import tiny, writers
from tests.support import on_devices, relative_error

SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "n_shared_experts": 1}
BLOCK = "model.layers.1.mlp."


def checkpoints(folder, preset, seed=0):
    """The layer from a quantized checkpoint and from its plain values, and the stored tensors."""
    model = tiny.tiny_model("deepseek-v3", seed=seed, **SIZES)
    config, tensors = tiny.read_checkpoint(tiny.saved(model, folder / "whole"))
    stored, plain = writers.rewrite(
        tensors, lambda module, weight: "experts" in module and writers.compress(weight, preset)
    )
    settings = writers.compressed_settings(writers.scheme_of(preset, ["re:.*experts.*"]))
    tiny.write_checkpoint(folder / "packed", config | {"quantization_config": settings}, stored)
    tiny.write_checkpoint(folder / "plain", config, plain)
    options = moekit.Options(input_format="none")
    layers = (
        moekit.load_layer(folder / name, 1, dtype=torch.float32, options=options)
        for name in ("packed", "plain")
    )
    return *layers, {name: one for name, one in stored.items() if name.startswith(BLOCK)}


def assert_same_shared_expert(layer, expected, bound=1e-5):
    x = torch.randn(5, 128)
    assert relative_error(layer.shared(x), expected.shared(x)) < bound


def addresses(layer):
    return [tensor.data_ptr() for tensor in layer.shared.buffers()]


@pytest.mark.parametrize(
    ("device", "preset"),
    on_devices("FP8_BLOCK", "NVFP4A16", "W4A16_ASYM", gpu=["FP8_BLOCK", "NVFP4A16"]),
)
def test_it_stays_packed_under_its_old_keys_and_gives_the_same_output(tmp_path, device, preset):
    packed, plain, _ = checkpoints(tmp_path, preset)
    assert plain.state_dict().keys() <= packed.state_dict().keys()
    assert sum(tensor.nbytes for tensor in packed.shared.buffers()) < 1.1 * 3 * 128 * 128
    for tokens in (1, 20):
        x = torch.randn(tokens, 128)
        assert relative_error(packed.to(device)(x.to(device)), plain(x)) < 1e-2
        assert relative_error(packed.shared(x.to(device)), plain.shared(x)) < 1e-2


def test_a_hook_on_one_projection_is_called(tmp_path):
    packed, plain, _ = checkpoints(tmp_path, "FP8_BLOCK")
    for layer in (packed, plain):
        layer.shared.up_proj.register_forward_hook(lambda module, inputs, output: 3 * output)
    assert_same_shared_expert(packed, plain)


def test_a_state_dict_with_unpacked_weights_loads_whole(tmp_path):
    """The first release stored them so."""
    packed, plain, _ = checkpoints(tmp_path, "W4A16")
    for weight in plain.shared.parameters():
        weight.normal_()  # values that INT4 cannot hold
    routed = {name: one for name, one in packed.state_dict().items() if "shared" not in name}
    state = routed | plain.shared.state_dict(prefix="shared.")
    packed.load_state_dict(state)
    assert_same_shared_expert(packed, plain)
    assert packed.state_dict().keys() == state.keys()


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "W4A16_ASYM"])
def test_packed_updates_are_exact_and_plain_ones_are_quantized_in_place(tmp_path, preset):
    layer, plain, _ = checkpoints(tmp_path / "old", preset)
    new, _, stored = checkpoints(tmp_path / "new", preset, seed=1)
    before, state = addresses(layer), copy.deepcopy(layer.state_dict())
    layer.update_weights(stored)
    assert_same_shared_expert(layer, new)
    layer.update_weights(plain.shared.state_dict(prefix="shared."))
    assert_same_shared_expert(layer, plain, 5e-2)
    layer.update_weights(stored)
    layer.load_state_dict(state)
    assert_same_shared_expert(layer, plain)
    assert addresses(layer) == before


def test_a_dead_scale_or_another_shape_is_refused(tmp_path):
    layer, plain, _ = checkpoints(tmp_path, "FP8_BLOCK")
    with pytest.raises(MoEError, match=r"up_proj.weight: its scale holds inf"):
        layer.update_weights({"shared.up_proj.scale": torch.full((1, 1), torch.inf)})
    with pytest.raises(MoEError, match=r"up_proj.weight has shape \[2, 2\]"):
        layer.update_weights({"shared.up_proj.weight": torch.ones(2, 2)})
    assert_same_shared_expert(layer, plain)


def test_it_is_copied_cast_and_traced(tmp_path):
    layer, plain, _ = checkpoints(tmp_path, "NVFP4A16")
    x = torch.randn(5, 128)
    expected = layer(x)
    traced = torch.compile(layer, backend="eager", fullgraph=True)
    torch.save(layer, tmp_path / "layer.pt")
    for one in (copy.deepcopy(layer), torch.load(tmp_path / "layer.pt", weights_only=False)):
        assert torch.equal(one(x), expected)
    assert relative_error(traced(x), expected) < 1e-5
    assert relative_error(layer.bfloat16().shared(x.bfloat16()), plain.shared(x)) < 1e-2
