"""Families with no row, which keep the host's router and shared expert."""

import copy
import json
import types

import pytest
import torch
import transformers
from transformers import conversion_mapping, core_model_loading

import moekit
from moekit import MoEError
from tests.checkpoints import shrunk, tiny, writers
from tests.cli.conftest import folder, moekit_command  # noqa: F401
from tests.support import relative_error


def test_packed_experts_stay_packed(tmp_path):
    model = shrunk.shrunk_model("phimoe")  # whose block and projections transformers renames
    config, tensors = tiny.read_checkpoint(tiny.saved(model, tmp_path))

    def encode(module, weight):
        return writers.compress(weight, "W8A16") if ".experts." in module else None

    stored, plain = writers.rewrite(tensors, encode)
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.write_checkpoint(tmp_path / "plain", config, plain)
    )
    scheme = writers.scheme_of("W8A16", [r"re:.*block_sparse_moe\.experts\.\d+\.w\d"])
    config["quantization_config"] = writers.compressed_settings(scheme)
    loaded = moekit.load_model(tiny.write_checkpoint(tmp_path, config, stored))
    assert writers.format_of(tiny.moekit_layers(loaded)[0]).name == "int8"
    assert relative_error(tiny.logits(loaded), tiny.logits(twin)) < 1e-4


@pytest.mark.parametrize("model_type", ["phimoe", "granitemoeshared", "gemma4_text"])
def test_the_commands_take_them(model_type, folder, tmp_path, moekit_command):  # noqa: F811
    tiny.saved(shrunk.shrunk_model(model_type), folder)
    status, out, _ = moekit_command("inspect", folder, "--json")
    assert status == 0 and json.loads(out)["num_experts"] == 4
    status, out, _ = moekit_command(
        "check", folder, "--quantize", "int8", "--max-tokens", 32, "--json"
    )
    assert status == 0 and 0 < json.loads(out)["kl_divergence"] < 0.01
    assert moekit_command("quantize", folder, tmp_path / "out", "--format", "int8")[0] == 0
    expected = tiny.logits(moekit.load_model(folder, quantize="int8"))
    assert relative_error(tiny.logits(moekit.load_model(tmp_path / "out")), expected) < 1e-5


def test_experts_that_compute_something_else_are_refused(tmp_path, monkeypatch):
    model = shrunk.shrunk_model("qwen2_moe")
    kind = type(tiny.blocks(model)[0].experts)
    usual = kind.forward

    def doubled(self, *arguments):
        return 2 * usual.__wrapped__(self, *arguments)

    home = usual.__wrapped__.__globals__  # as if the family were written so
    forward = types.FunctionType(doubled.__code__, home, closure=doubled.__closure__)
    monkeypatch.setattr(kind, "forward", forward)
    for attempt in (
        lambda: moekit.load_model(tiny.saved(model, tmp_path)),
        lambda: moekit.patch(model),
    ):
        with pytest.raises(MoEError, match=r"Qwen2MoeExperts of this qwen2_moe .* differs"):
            attempt()


def test_experts_in_a_nested_config_are_found(tmp_path):
    """Qwen3-Omni's are in its thinker's language model."""
    thinker = transformers.AutoConfig.for_model("qwen3_omni_moe").thinker_config
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    changes = {
        "text_config": {"rope_parameters": rope},
        "vision_config": {"depth": 1, "out_hidden_size": 64},
        "audio_config": {"encoder_layers": 1, "output_dim": 64, "downsample_hidden_size": 8},
    }
    parts = {
        name: shrunk.small_sizes(getattr(thinker, name).to_dict()) | one
        for name, one in changes.items()
    }
    config = transformers.Qwen3OmniMoeConfig(thinker_config=parts, enable_audio_output=False)
    model = tiny.randomized(transformers.Qwen3OmniMoeForConditionalGeneration(config))
    expected = tiny.logits(model.thinker)
    for one in (moekit.load_model(tiny.saved(model, tmp_path)), moekit.patch(model)):
        assert len(tiny.moekit_layers(one)) == shrunk.LAYERS
        assert relative_error(tiny.logits(one.thinker), expected) < 1e-4


def with_rule(monkeypatch, operation):
    """Qwen2-MoE, as if transformers converted its stacked tensors by `operation`."""
    names = ("experts.gate_up_proj", "experts.down_proj")
    rules = [core_model_loading.WeightConverter(name, name, [operation]) for name in names]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: rules)


def test_orientation_comes_from_the_rules_and_not_from_the_shape(tmp_path, monkeypatch):
    model = shrunk.shrunk_model("qwen2_moe")
    assert tiny.blocks(model)[0].experts.gate_up_proj.shape == (4, 64, 64)
    tensors = {name: one.mT if one.dim() == 3 else one for name, one in model.state_dict().items()}
    with_rule(monkeypatch, core_model_loading.Transpose(1, 2))
    loaded = moekit.load_model(tiny.write_checkpoint(tmp_path, model.config.to_dict(), tensors))
    expected = tiny.logits(model)
    for one in (loaded, moekit.patch(model)):
        assert relative_error(tiny.logits(one), expected) < 1e-4


def test_a_conversion_that_is_not_understood_is_refused(tmp_path, monkeypatch):
    model = shrunk.shrunk_model("qwen2_moe")
    tiny.write_checkpoint(tmp_path, model.config.to_dict(), model.state_dict())
    with_rule(monkeypatch, core_model_loading.Transpose(0, 1))
    with pytest.raises(MoEError, match=r"converts tensor .*experts\.\w+ by Transpose"):
        moekit.load_model(tmp_path)


def test_a_missing_or_extra_tensor_is_named(tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(shrunk.shrunk_model("qwen2_moe"), tmp_path))
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    for changed, cause in (
        ({key: one for key, one in tensors.items() if key != name}, f"{name} is missing"),
        (tensors | {name.replace(".2.", ".4."): tensors[name]}, "4.up_proj.weight is unexpected"),
    ):
        with pytest.raises(MoEError, match=cause):
            moekit.load_model(tiny.write_checkpoint(tmp_path, config, changed))


def test_load_layer_needs_a_row(tmp_path):
    with pytest.raises(MoEError, match=r"'qwen2_moe'.*load_model takes"):
        moekit.load_layer(tiny.saved(shrunk.shrunk_model("qwen2_moe"), tmp_path), 0)


def test_a_copy_is_independent_and_casts(tmp_path):
    model = moekit.patch(shrunk.shrunk_model("qwen2_moe"))
    expected, other = tiny.logits(model), copy.deepcopy(model).bfloat16()
    assert torch.equal(tiny.logits(model), expected)
    assert tiny.logits(other).dtype == torch.bfloat16


def test_some_experts_can_stay_on_the_cpu(tmp_path, device):
    model = shrunk.shrunk_model("qwen2_moe")
    loaded = moekit.load_model(tiny.saved(model, tmp_path), device=device, gpu_experts=3)
    assert tiny.moekit_layers(loaded)[0].spread.gpu.up_weight.device.type == device
    assert relative_error(tiny.logits(loaded).cpu(), tiny.logits(model)) < 1e-4
