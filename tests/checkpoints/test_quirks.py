"""Published configs that describe their tensors loosely, and flaws in what is never used."""

import json

import pytest
import torch

import moekit
from moekit import Format, MoEError, Options
from moekit.checkpoints.dialects.names import ModuleList
from tests.checkpoints import tiny, writers
from tests.checkpoints.test_dialects import (
    EXPERTS,
    assert_model_matches,
    fp8_bytes,
    modelopt_case,
    worked_example,
)
from tests.checkpoints.writers import expert_values, format_of
from tests.support import relative_error

INDEX = "model.safetensors.index.json"


def test_nvfp4_experts_load_under_an_fp8_config(tmp_path):
    config, _, stored, expected = modelopt_case("qwen3 NVFP4")
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "moe_quant_algo": "NVFP4",
    }
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 0)
    assert format_of(layer) == Format("nvfp4")
    assert relative_error(expert_values(layer)["down"], expected["down"]) < 1e-6


def test_a_table_of_modules_may_spell_them_as_another_host_does(tmp_path):
    config, _, stored, expected = modelopt_case("qwen3 FP8")
    experts = "language_model.model.layers.0.block_sparse_moe.experts"
    names = [f"{experts}.{expert}.w{number}" for expert in range(2) for number in (1, 2, 3)]
    table = {name: {"quant_algo": "FP8"} for name in names}
    config["quantization_config"] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 0)
    assert torch.equal(expert_values(layer)["down"], expected["down"])


@pytest.mark.parametrize(
    ("attention", "experts"),
    [
        ("re:.*attn.*(fused_wqa_wkv|wq_b)$", r"re:.*ffn.*\.w[123]$"),
        ("Linear", "re:.*experts.*(gate_up|down)_proj$"),
    ],
)
def test_targets_may_spell_projections_as_another_host_does(attention, experts, tmp_path):
    config, tensors = writers.wide_qwen(tmp_path)
    stored, plain = writers.rewrite(
        tensors,
        lambda module, weight: (
            (".experts." in module or "q_proj" in module)
            and writers.compress(weight, "W4A16" if ".experts." in module else "FP8_DYNAMIC")
        ),
    )
    schemes = writers.scheme_of("FP8_DYNAMIC", [attention]), writers.scheme_of("W4A16", [experts])
    expected = moekit.load_model(tiny.write_checkpoint(tmp_path / "plain", config, plain))
    config["quantization_config"] = writers.compressed_settings(*schemes)
    found = moekit.load_model(tiny.write_checkpoint(tmp_path, config, stored), dtype=torch.float32)
    assert relative_error(tiny.logits(found), tiny.logits(expected)) < 1e-4


def test_of_two_groups_with_the_same_weights_the_one_that_names_the_experts_is_taken(tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "FP8_DYNAMIC")
    weight_only = writers.scheme_of("FP8_DYNAMIC", [r"re:.*ffn.*\.w[123]$"])
    weight_only.input_activations = None
    config["quantization_config"] = writers.compressed_settings(
        writers.scheme_of("FP8_DYNAMIC"), weight_only
    )
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert layer.experts.options.input_format == "none"


def test_only_transforms_that_are_fused_into_the_weights_are_accepted(tmp_path):
    def load(location):
        settings = writers.compressed_settings(writers.scheme_of("FP8_DYNAMIC"))
        steps = [{"location": "weight_input"}, {"location": location}]
        settings["transform_config"] = {"config_groups": {"R1": {"apply": steps}}}
        parts = {"weight": fp8_bytes(0x38), "weight_scale": torch.full((128, 1), 3.0)}
        return worked_example(tmp_path, settings, parts)

    assert (expert_values(load("weight_output"))["up"] == 3).all()
    with pytest.raises(MoEError, match="applies at 'input'"):
        load("input")


def test_quark_fp8_blocks(tmp_path):
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [64, 64]}
    settings = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    parts = {"weight": fp8_bytes(0x38), "weight_scale": torch.tensor([[1.0, 2], [3, 4]])}
    values = expert_values(worked_example(tmp_path, settings, parts))
    assert values["up"][0, ::64, ::64].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("entry", "is_listed"),
    [
        *(("gate", False), ("mlp", True), ("layers.1.mlp", False), ("model.layers.12.*", True)),
        *(("model.layers.1*", True), ("model.layers.1.*", False), ("*.layers.*.mlp", True)),
    ],
)
def test_a_list_names_whole_parts_of_a_module_s_name(entry, is_listed):
    assert ("model.layers.12.mlp.gate_proj" in ModuleList([entry])) == is_listed


def test_a_dead_input_scale_leaves_auto_with_dynamic_scales(tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "FP8")
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert layer.experts.down_input_scale is not None
    stored[f"{EXPERTS}.3.up_proj.input_scale"] = torch.zeros(1)
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert layer.experts.down_input_scale is None and layer.experts.options == Options()


def test_the_router_and_the_head_may_be_packed_too(tmp_path):
    config, tensors = writers.wide_qwen(tmp_path)
    stored, plain = writers.rewrite(
        tensors, lambda module, weight: "embed" not in module and writers.compress(weight, "W4A16")
    )
    assert {"lm_head.weight_packed", "model.layers.1.mlp.gate.weight_packed"} <= stored.keys()
    settings = writers.compressed_settings(writers.scheme_of("W4A16"), ignore=())
    tiny.write_checkpoint(tmp_path, config | {"quantization_config": settings}, stored)
    assert_model_matches(tmp_path, config, plain)


def test_a_layer_that_was_left_plain_may_stay_stacked_beside_packed_ones(tmp_path):
    model = tiny.tiny_model("qwen3.5")
    config, tensors = model.config.to_dict(), model.state_dict()
    gate, up = tensors.pop(f"{EXPERTS}.gate_up_proj").chunk(2, 1)
    for name, stack in (("gate", gate), ("up", up), ("down", tensors.pop(f"{EXPERTS}.down_proj"))):
        for expert, weight in enumerate(stack):
            parts, values = writers.compress(weight, "FP8_DYNAMIC")
            tensors |= {f"{EXPERTS}.{expert}.{name}_proj.{part}": parts[part] for part in parts}
            weight.copy_(values)
    scheme, skipped = writers.scheme_of("FP8_DYNAMIC"), [r"re:model\.layers\.0\."]
    config["quantization_config"] = writers.compressed_settings(scheme, ignore=skipped)
    loaded = moekit.load_model(tiny.write_checkpoint(tmp_path, config, tensors), dtype="float32")
    assert list(map(format_of, tiny.moekit_layers(loaded))) == [None, Format("fp8-channel")]
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < 1e-4


def test_unpacked_gpt_oss_may_keep_the_mxfp4_settings_in_its_config(tmp_path):
    config, plain = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("gpt-oss"), tmp_path))
    config["quantization_config"] = {"quant_method": "mxfp4"}
    assert_model_matches(tiny.write_checkpoint(tmp_path, config, plain), config, plain)


def test_calibration_that_nothing_uses_is_passed_over(tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "W8A8")
    expected = tiny.logits(moekit.load_model(tiny.write_checkpoint(tmp_path, config, stored)))
    unused = (
        *(f"{EXPERTS}.1.up_proj.{part}" for part in ("input_zero_point", "output_scale")),
        *(f"{module}.input_scale" for module in ("lm_head", "model.layers.1.mlp.gate")),
    )
    stored |= {name: torch.tensor(torch.nan) for name in unused}
    found = moekit.load_model(tiny.write_checkpoint(tmp_path, config, stored))
    assert torch.equal(tiny.logits(found), expected)


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
@pytest.mark.parametrize("flaw", ["unlisted", "listed but absent", "no shard", "truncated shard"])
def test_a_flaw_in_a_prediction_layer_does_not_block_loading(flaw, name, tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("glm-4.5"), tmp_path))
    config["num_nextn_predict_layers"] = 1
    expected = tiny.logits(moekit.load_model(tmp_path))
    extra = {name: torch.ones(2, 2)} if flaw == "unlisted" else {}
    tiny.write_checkpoint(tmp_path, config, tensors | extra)
    (tmp_path / "model.safetensors").rename(tmp_path / "main.safetensors")
    listed = dict.fromkeys(tensors, "main.safetensors")
    if flaw != "unlisted":
        listed[name] = "mtp.safetensors" if "shard" in flaw else "main.safetensors"
    if flaw == "truncated shard":
        (tmp_path / "mtp.safetensors").write_bytes(b"\x40")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": listed}))
    assert torch.equal(tiny.logits(moekit.load_model(tmp_path)), expected)
