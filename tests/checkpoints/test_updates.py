"""New weights go into a live layer in place, or not at all."""

import copy

import pytest
import torch

import moekit
from moekit import MoEError
from moekit.formats.format import WEIGHT_FORMATS
from tests.checkpoints import tiny, writers
from tests.checkpoints.test_refusals import BLOCK


def block_of(tensors):
    inside = ("mlp.", "ffn.", "block_sparse_moe.", "feed_forward.", "mixer.")
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.partition("layers.1.")[2].startswith(inside)
    }


def pointers(layer):
    return {name: tensor.data_ptr() for name, tensor in layer.state_dict().items()}


def two_checkpoints(family, folder, **changes):
    return [
        tiny.saved(tiny.tiny_model(family, seed=seed, **changes), folder / str(seed))
        for seed in (0, 1)
    ]


def assert_update_equals_a_fresh_load(layer, tensors, fresh, hidden=64):
    x, token_ids = (one.to(fresh.experts.up_weight.device) for one in tiny.block_inputs(hidden))
    before, expected = pointers(layer), fresh(x, token_ids=token_ids)
    assert not torch.equal(layer(x, token_ids=token_ids), expected)
    for _ in range(2):
        layer.update_weights(tensors.items())
        assert torch.equal(layer(x, token_ids=token_ids), expected)
    assert pointers(layer) == before


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("names", ["published", "in memory"])
def test_an_update_equals_a_fresh_load_and_moves_no_pointer(family, names, tmp_path):
    old, new = two_checkpoints(family, tmp_path)
    tensors = tiny.read_checkpoint(new)[1]
    if names == "in memory":
        tensors = tiny.tiny_model(family, seed=1).state_dict(keep_vars=True)
    layer, fresh = moekit.load_layer(old, 1), moekit.load_layer(new, 1)
    assert_update_equals_a_fresh_load(layer, block_of(tensors), fresh)


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "NVFP4", "MXFP4A16", "W4A16_ASYM"])
def test_packed_weights_update_a_packed_layer(preset, tmp_path, device):
    layers = []
    for seed in (0, 1):
        config, stored, _ = writers.compressed_qwen(tmp_path, preset, seed=seed)
        tiny.write_checkpoint(tmp_path, config, stored)
        layers.append(moekit.load_layer(tmp_path, 1, device=device))
    assert_update_equals_a_fresh_load(layers[0], block_of(stored), layers[1], hidden=128)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_plain_weights_are_quantized_on_their_way_in(format, tmp_path, device):
    old, new = two_checkpoints("qwen3", tmp_path, moe_intermediate_size=96)
    layer, fresh = (moekit.load_layer(one, 1, quantize=format, device=device) for one in (old, new))
    tensors = {name: one.to(device) for name, one in tiny.read_checkpoint(new)[1].items()}
    assert_update_equals_a_fresh_load(layer, block_of(tensors), fresh)


def test_plain_weights_update_an_int4_checkpoint_whose_scales_have_another_dtype(tmp_path):
    config, stored, plain = writers.compressed_qwen(tmp_path, "W4A16")
    stored = {name: one.half() if "weight_scale" in name else one for name, one in stored.items()}
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    before = writers.expert_values(layer)["up"]
    layer.update_weights({name: -tensor for name, tensor in block_of(plain).items()})
    assert (writers.expert_values(layer)["up"] + before).norm() < 0.15 * before.norm()


@pytest.mark.parametrize("family", ["granite", "gpt-oss", "deepseek-v3", "nemotron-3-latent"])
def test_a_patched_model_takes_updates(family):
    model, new = moekit.patch(tiny.tiny_model(family)), tiny.tiny_model(family, seed=1)
    tensors = block_of(new.state_dict())
    layer, fresh = (
        [module for module in one.modules() if isinstance(module, moekit.MoE)][-1]
        for one in (model, moekit.patch(new))
    )
    assert_update_equals_a_fresh_load(layer, tensors, fresh)


def test_the_router_can_be_updated_alone_by_its_short_name(tmp_path):
    layer = moekit.load_layer(tiny.saved(tiny.tiny_model("qwen3"), tmp_path), 1)
    layer.update_weights({"gate.weight": torch.ones(8, 64)})
    assert (layer.to_logits.weight == 1).all()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (f"{BLOCK}.experts.3.down_proj.weight_scale", None, "is missing"),
        (f"{BLOCK}.experts.3.down_proj.weight", None, "is missing"),
        (f"{BLOCK}.experts.3.down_proj.weight_scale", torch.zeros(1, 2), "erases"),
        (f"{BLOCK}.experts.3.down_proj.weight", torch.ones(4, 4).to(writers.E4M3), "shape"),
        (f"{BLOCK}.experts.4.down_proj.weight", torch.ones(4, 4), "unexpected"),
        (f"{BLOCK}.gate.weight", torch.ones(4, 4), "shape"),
        (f"{BLOCK}.gate.weight", [1.0], "expected a Tensor"),
        ("model.norm.weight", torch.ones(4), "unexpected"),
    ],
)
def test_a_refused_update_leaves_the_layer_as_it_was(name, value, cause, tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "FP8_BLOCK")
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    tensors = block_of(writers.compressed_qwen(tmp_path, "FP8_BLOCK", seed=1)[1]) | {name: value}
    x = torch.randn(8, 128)
    expected = layer(x)
    with pytest.raises(MoEError, match=cause) as caught:
        layer.update_weights({key: one for key, one in tensors.items() if one is not None})
    assert name.removesuffix(".weight") in str(caught.value)
    assert torch.equal(layer(x), expected)


def test_another_layer_s_tensors_are_refused(tmp_path):
    layer = moekit.load_layer(tiny.saved(tiny.tiny_model("olmoe"), tmp_path), 0)
    with pytest.raises(MoEError, match="is layer 1's"):
        layer.update_weights(block_of(tiny.read_checkpoint(tmp_path)[1]))


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS])
def test_a_loaded_layer_can_be_saved_copied_moved_and_cast(format, tmp_path, device):
    old, new = two_checkpoints("deepseek-v3", tmp_path)
    layer, other = (moekit.load_layer(one, 1, quantize=format) for one in (old, new))
    x = torch.randn(8, 64)
    expected = layer(x)
    other.load_state_dict(layer.state_dict())
    torch.save(layer, tmp_path / "layer.pt")
    for one in (other, copy.deepcopy(layer), torch.load(tmp_path / "layer.pt", weights_only=False)):
        assert torch.equal(one.to(device).to("cpu")(x), expected)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.bfloat16()
    for name, tensor in layer.state_dict().items():
        is_cast = name.startswith("shared") or (format is None and name.startswith("experts"))
        wanted = before[name].bfloat16() if is_cast else before[name]
        assert tensor.dtype == wanted.dtype and torch.equal(tensor.float(), wanted.float())
    layer.update_weights(block_of(tiny.read_checkpoint(new)[1]))
    assert layer(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8-block", "nvfp4"])
def test_a_captured_graph_replays_with_the_new_weights(format, tmp_path):
    old, new = two_checkpoints("deepseek-v3", tmp_path, moe_intermediate_size=96)
    layer, fresh = (
        moekit.load_layer(one, 1, device="cuda", dtype=torch.bfloat16, quantize=format)
        for one in (old, new)
    )
    x, graph = torch.randn(8, 64, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        output = layer(x)
    tensors = block_of(tiny.read_checkpoint(new)[1])
    for _ in range(2):
        layer.update_weights({name: tensor.cuda() for name, tensor in tensors.items()})
    graph.replay()
    assert torch.equal(output, fresh(x))
