"""Quantized checkpoints load to exactly their values, and stay packed."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open

import moekit
from moekit import Format, MoEError, Options, cli
from tests.checkpoints import tiny, writers
from tests.checkpoints.writers import E4M3, expert_values, format_of
from tests.support import relative_error

MODELOPT = safe_open(Path(__file__).parent / "data" / "modelopt.safetensors", "pt")
MODELOPT_FORMATS = {
    "qwen3 FP8": "fp8-tensor",
    "qwen3 FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "qwen3 MXFP8": "mxfp8",
    "qwen3 NVFP4": "nvfp4",
    "qwen3 W4A16_NVFP4": "nvfp4",
    "llama-4 FP8": "fp8-tensor",
    "llama-4 NVFP4": "nvfp4",
}
EXPERTS = "model.layers.1.mlp.experts"


def assert_holds(layer, plain, experts=4):
    """Equal in the dtype that the writer's own decoder gives."""
    for name, found in expert_values(layer).items():
        each = [plain[f"{EXPERTS}.{expert}.{name}_proj.weight"] for expert in range(experts)]
        assert torch.equal(found.to(each[0].dtype), torch.stack(each))


def assert_model_matches(folder, config, plain, tolerance=1e-4):
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.write_checkpoint(folder / "plain", config, plain), dtype=torch.float32
    )
    found = moekit.load_model(folder, dtype=torch.float32)
    assert relative_error(tiny.logits(found), tiny.logits(reference)) < tolerance


@pytest.mark.parametrize("preset", writers.PRESETS)
def test_compressed_tensors_loads_to_its_own_dequantized_values(preset, tmp_path):
    config, stored, plain = writers.compressed_qwen(tmp_path, preset)
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert format_of(layer).name == format_of(layer, "down").name == writers.PRESETS[preset][1]
    assert_holds(layer, plain)
    # Its NVFP4 decoder rounds to bfloat16, so only there do the two models' weights differ.
    assert_model_matches(tmp_path, config, plain, 1e-2 if "NVFP4" in preset else 1e-4)


def modelopt_case(case):
    config, side = json.loads(MODELOPT.metadata()[case])
    stored, expected = (
        {
            name.removeprefix(prefix): MODELOPT.get_tensor(name).clone()
            for name in MODELOPT.keys()
            if name.startswith(prefix)
        }
        for prefix in (f"{case}/stored/", f"{case}/expected/")
    )
    return config, side, stored, expected


@pytest.mark.parametrize("case", MODELOPT_FORMATS)
@pytest.mark.parametrize("settings", ["config.json", "hf_quant_config.json", "both"])
def test_modelopt_loads_to_its_own_dequantized_values(case, settings, tmp_path):
    config, side, stored, expected = modelopt_case(case)
    if settings != "config.json":
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    if settings == "hf_quant_config.json":
        del config["quantization_config"]
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 0)
    assert format_of(layer) == Format(MODELOPT_FORMATS[case])
    values = expert_values(layer)
    found = {"gate_up": torch.cat([values["gate"], values["up"]], 1), "down": values["down"]}
    # NVFP4's three factors are multiplied in another order, which may change fp32's last bit.
    torch.testing.assert_close(found, expected, atol=0, rtol=2**-22 if "NVFP4" in case else 0)


def test_modelopt_mixed_precision_gives_each_projection_its_format(tmp_path):
    config, _, fp4, fp4_values = modelopt_case("qwen3 NVFP4")
    _, _, fp8, fp8_values = modelopt_case("qwen3 FP8")
    stored = {name: tensor for name, tensor in fp4.items() if "down_proj" not in name}
    stored |= {name: tensor for name, tensor in fp8.items() if "down_proj" in name}
    experts = "model.layers.0.mlp.experts"
    layers = {f"{experts}.{expert}.down_proj": {"quant_algo": "FP8"} for expert in range(2)}
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {experts: {"quant_algo": "NVFP4", "group_size": 16}, **layers},
    }
    values = expert_values(moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 0))
    assert torch.equal(values["down"], fp8_values["down"])
    assert relative_error(values["gate"], fp4_values["gate_up"][:, :32]) < 1e-6


def worked_example(folder, settings, parts, hidden=128):
    """A layer of one expert, whose three square projections all hold `parts`."""
    config = {
        "model_type": "olmoe",
        "num_hidden_layers": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "quantization_config": settings,
    }
    tensors = {"model.layers.0.mlp.gate.weight": torch.ones(1, hidden)}
    for name in ("gate", "up", "down"):
        module = f"model.layers.0.mlp.experts.0.{name}_proj"
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    return moekit.load_layer(tiny.write_checkpoint(folder, config, tensors), 0, dtype=torch.float32)


def words(value, *shape):
    return torch.full(shape, value - (value >> 31 << 32), dtype=torch.int32)


def fp8_bytes(*values):
    return torch.tensor(values, dtype=torch.uint8).repeat(128, 128 // len(values)).view(E4M3)


def test_fp8_bytes_with_one_scale(tmp_path):
    parts = {"weight": fp8_bytes(0x38, 0xC4, 0x7E, 0x01), "weight_scale": torch.tensor(0.5)}
    layer = worked_example(tmp_path, {"quant_method": "fp8"}, parts)
    assert expert_values(layer)["up"][0, 5, :4].tolist() == [0.5, -1.5, 224, 2**-10]


def test_fp8_block_scales_multiply_and_are_never_rounded_to_powers_of_two(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    parts = {"weight": fp8_bytes(0x38), "weight_scale_inv": torch.tensor([[0.75]])}
    assert (expert_values(worked_example(tmp_path, settings, parts))["down"] == 0.75).all()


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize(
    "settings", [{"quant_method": "mxfp8"}, {"quant_method": "fp8", "weight_block_size": [1, 32]}]
)
def test_mxfp8_bytes(settings, scale, tmp_path):
    exponents = torch.tensor([127, 128, 125, 130], dtype=torch.uint8).repeat(128, 1)
    layer = worked_example(tmp_path, settings, {"weight": fp8_bytes(0xBC), scale: exponents})
    assert format_of(layer) == Format("mxfp8")
    assert expert_values(layer)["up"][0, 7, ::32].tolist() == [-1.5, -3, -0.375, -12]


def gptq_parts(zeros, group=32):
    return {
        "qweight": words(0xF9876210, 16, 128),
        "qzeros": words(zeros, 128 // group, 16),
        "scales": (2.0 ** torch.arange(128 // group))[:, None].repeat(1, 128).half(),
        "g_idx": torch.arange(128, dtype=torch.int32) // group,
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}


def test_gptq_bytes_run_along_the_inputs(tmp_path):
    layer = worked_example(tmp_path, GPTQ, gptq_parts(0x77777777))
    row = expert_values(layer)["up"][0, 3]
    assert format_of(layer) == Format("int4", group=32)
    assert row[:8].tolist() == [-8, -7, -6, -2, -1, 0, 1, 7]
    assert row[7::32].tolist() == [7, 14, 28, 56]


@pytest.mark.parametrize(("version", "offset"), [("gptq", 0x11111111), ("gptq_v2", 0)])
def test_gptq_zero_points_run_along_the_outputs_and_borrow_in_version_1(version, offset, tmp_path):
    settings = {**GPTQ, "sym": False, "checkpoint_format": version}
    layer = worked_example(tmp_path, settings, gptq_parts((0x0F300880 - offset) % 2**32))
    assert expert_values(layer)["up"][0, :8, 0].tolist() == [0, -8, -8, 0, 0, -3, -15, 0]


@pytest.mark.parametrize("zeros", [0x77777777, 0x88888888])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_symmetric_gptq_may_store_its_zero_points_either_way(version, zeros, tmp_path):
    layer = worked_example(tmp_path, {**GPTQ, "checkpoint_format": version}, gptq_parts(zeros))
    assert expert_values(layer)["up"][0, 3, :4].tolist() == [-8, -7, -6, -2]


def gptq_int8_parts(zeros):
    return gptq_parts(0) | {"qweight": words(0xFF817F00, 32, 128), "qzeros": words(zeros, 4, 32)}


def test_gptq_int8_stays_packed_in_its_groups(tmp_path):
    layer = worked_example(tmp_path, {**GPTQ, "bits": 8}, gptq_int8_parts(0x7F7F7F7F))
    row = expert_values(layer)["up"][0, 3]
    assert format_of(layer) == Format("int8", group=32)
    assert row[:4].tolist() == [-128, -1, 1, 127] and row[2::32].tolist() == [1, 2, 4, 8]


def test_int8_with_zero_points_is_unpacked_with_a_warning(tmp_path):
    parts = gptq_int8_parts(0xFF800200 - 0x01010101)
    with pytest.warns(UserWarning, match="INT8 with zero points"):
        layer = worked_example(tmp_path, {**GPTQ, "bits": 8, "sym": False}, parts)
    assert expert_values(layer)["up"][0, :4, 0].tolist() == [0, -2, -128, -255]


def test_desc_act_with_groups_in_order_stays_packed(tmp_path):
    layer = worked_example(tmp_path, {**GPTQ, "desc_act": True}, gptq_parts(0x77777777))
    assert format_of(layer) == Format("int4", group=32)
    assert expert_values(layer)["up"][0, 3, 7::32].tolist() == [7, 14, 28, 56]
    assert format_of(moekit.load_layer(tmp_path, 0, device="meta")) == format_of(layer)


@pytest.mark.filterwarnings("ignore:some experts are unpacked")
@pytest.mark.parametrize("shuffled", [False, True])
def test_compressed_tensors_is_unpacked_only_for_groups_out_of_order(shuffled, tmp_path):
    scheme, columns = writers.scheme_of("W4A16"), torch.arange(128, dtype=torch.int32)
    scheme.weights.group_size = 32
    parts = {
        "weight_packed": words(0x99999999, 128, 16),
        "weight_scale": torch.arange(1.0, 5).repeat(128, 1),
        "weight_g_idx": columns % 4 if shuffled else columns // 32,
    }
    layer = worked_example(tmp_path, writers.compressed_settings(scheme), parts)
    assert (format_of(layer) is None) == shuffled
    assert torch.equal(expert_values(layer)["up"][0, 5], 1.0 + parts["weight_g_idx"])


@pytest.mark.filterwarnings("ignore:some experts are unpacked")
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("storage", ["pack-quantized", "int-quantized"])
def test_compressed_tensors_int8_in_groups(storage, symmetric, tmp_path):
    scheme = writers.scheme_of("W4A16" if symmetric else "W4A16_ASYM")
    scheme.format, scheme.weights.num_bits, scheme.weights.group_size = storage, 8, 64
    parts, values = writers.compress(torch.randn(128, 128) + 0.5, scheme)
    layer = worked_example(tmp_path, writers.compressed_settings(scheme), parts)
    assert format_of(layer) == (Format("int8", group=64) if symmetric else None)
    assert torch.equal(expert_values(layer)["down"][0], values)


def test_gptq_with_one_group_a_row_stays_packed(tmp_path):
    layer = worked_example(tmp_path, {**GPTQ, "group_size": -1}, gptq_parts(0x77777777, 128))
    assert format_of(layer).name == "int4"
    assert expert_values(layer)["up"][0, 3, 7::32].tolist() == [7] * 4


def test_gptq_with_reordered_groups_is_unpacked_with_a_warning(tmp_path):
    parts = gptq_parts(0x77777777) | {"g_idx": torch.arange(128, dtype=torch.int32) % 4}
    with pytest.warns(UserWarning, match="unpacked"):
        layer = worked_example(tmp_path, {**GPTQ, "desc_act": True}, parts)
    assert expert_values(layer)["up"][0, 3, :4].tolist() == [-8, -14, -24, -16]
    with pytest.raises(MoEError, match="g_idx reorders"):
        worked_example(tmp_path, GPTQ, parts)


def test_gptq_zero_points_that_contradict_the_config_are_refused(tmp_path):
    with pytest.raises(MoEError, match="qzeros holds a zero point other than 8"):
        worked_example(tmp_path, GPTQ, gptq_parts(0x77777677))


@pytest.mark.parametrize(
    "settings", [{"bits": 4, "group_size": 64}, {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}]
)
def test_awq_bytes_run_along_the_outputs_interleaved(settings, tmp_path):
    parts = {
        "qweight": words(0x76543210, 128, 16),
        "qzeros": torch.cat([words(0, 1, 16), words(0x000000F1, 1, 16)]),
        "scales": torch.tensor([[1.0], [2.0]]).repeat(1, 128).half(),
    }
    values = expert_values(worked_example(tmp_path, {"quant_method": "awq", **settings}, parts))
    assert values["up"][0, 8:16, 63].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert values["up"][0, 8:16, 64].tolist() == [-2, 8, -28, 10, 4, 12, 6, 14]


def test_int4_zero_points_follow_small_groups(tmp_path):
    scheme = writers.scheme_of("W4A16_ASYM")
    scheme.weights.group_size = 32
    parts = {
        "weight_packed": words(0x88888888, 128, 16),
        "weight_scale": torch.full((128, 4), 0.5),
        "weight_zero_point": torch.cat([words(0x11111111 * z, 16, 1) for z in (0, 5, 10, 15)], 1),
        "weight_shape": torch.tensor([128, 128]),
    }
    layer = worked_example(tmp_path, writers.compressed_settings(scheme), parts)
    assert expert_values(layer)["up"][0, 9, ::32].tolist() == [4, 1.5, -1, -3.5]


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_gate_and_up_keep_their_own_global_scales(dialect, tmp_path):
    ones, scale = torch.full((128, 64), 0x22, dtype=torch.uint8), torch.ones(128, 8).to(E4M3)
    if dialect == "modelopt":
        settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
        data, overall, four = "weight", "weight_scale_2", torch.tensor(4.0)
    else:
        settings = writers.compressed_settings(writers.scheme_of("NVFP4A16"))
        data, overall, four = "weight_packed", "weight_global_scale", torch.tensor([0.25])
    worked_example(tmp_path, settings, {data: ones, "weight_scale": scale, overall: torch.ones(1)})
    config, tensors = tiny.read_checkpoint(tmp_path)
    tensors[f"model.layers.0.mlp.experts.0.up_proj.{overall}"] = four
    values = expert_values(moekit.load_layer(tiny.write_checkpoint(tmp_path, config, tensors), 0))
    assert (values["gate"] == 1).all() and (values["up"] == 4).all()


def test_gpt_oss_loads_from_its_published_mxfp4_blocks(tmp_path):
    config, plain = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("gpt-oss"), tmp_path))
    stored = dict(plain)
    for name in [name for name in plain if re.search(r"experts\.\w+_proj$", name)]:
        data, exponents, values = writers.random_mxfp4(*stored.pop(name).mT.shape)
        stored |= {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}
        plain[name] = values.mT
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    config["experts_per_token"] = config["num_experts_per_tok"]
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert format_of(layer) == Format("mxfp4")
    assert torch.equal(expert_values(layer)["up"], plain[f"{EXPERTS}.gate_up_proj"][..., 1::2].mT)
    assert_model_matches(tmp_path, config, plain)


def published_v4_name(name):
    name = name.removeprefix("model.").replace(".mlp.", ".ffn.")
    for usual, numbered in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        name = name.replace(f"shared_experts.{usual}", f"shared_experts.{numbered}")
    return name.replace("e_score_correction_bias", "bias")


@pytest.mark.parametrize("expert_dtype", ["fp4", None, "fp8"])
def test_deepseek_v4_loads_from_its_published_names(expert_dtype, tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("deepseek-v4"), tmp_path))

    def encode(module, weight):
        if ".experts." in module and expert_dtype != "fp8":
            data, exponents, values = writers.random_mxfp4(*weight.shape)
            scale = exponents.view(torch.float8_e8m0fnu)
            dtype = torch.int8 if expert_dtype else torch.float4_e2m1fn_x2
            return {"weight": data.view(dtype), "scale": scale}, values
        if "experts." in module or module.endswith(("wq_a", "wq_b", "wo_a", "wo_b")):
            data, scale, values = writers.fp8_blocks(weight, powers_of_two=True)
            return {"weight": data, "scale": scale.to(torch.float8_e8m0fnu)}, values

    stored, plain = writers.rewrite(tensors, encode)
    stored = {published_v4_name(name): tensor for name, tensor in stored.items()}
    assert {
        "layers.0.ffn.gate.tid2eid",
        "layers.1.ffn.gate.bias",
        "layers.1.ffn.experts.7.w3.scale",
        "layers.1.ffn.shared_experts.w2.scale",
    } <= stored.keys()
    stored["layers.0.ffn.gate.tid2eid"] = stored["layers.0.ffn.gate.tid2eid"].int()
    stored["mtp.0.ffn.experts.0.w1.weight"] = torch.zeros(4, 4, dtype=torch.int8)
    del config["mlp_layer_types"]
    config["num_hash_layers"] = 1
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    published = {**config, "expert_dtype": expert_dtype, "quantization_config": settings}
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, published, stored), 0)
    assert format_of(layer).name == ("fp8-block" if expert_dtype == "fp8" else "mxfp4")
    assert_model_matches(tmp_path, config, plain)


@pytest.mark.parametrize("family", ["deepseek-v3", "nemotron-3-latent", "qwen3-next"])
def test_fp8_weights_outside_the_experts_are_dequantized(family, tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model(family), tmp_path))

    def encode(module, weight):
        if "_proj" in module:
            data, scale, values = writers.fp8_blocks(weight, 32)
            return {"weight": data, "weight_scale_inv": scale}, values

    stored, plain = writers.rewrite(tensors, encode)
    stored["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    assert_model_matches(tiny.write_checkpoint(tmp_path, config, stored), config, plain)


@pytest.mark.parametrize("intermediate", [128, 192])
def test_stacked_fp8_blocks_may_span_gate_and_up(intermediate, tmp_path):
    model = tiny.tiny_model("qwen3", hidden_size=160, moe_intermediate_size=intermediate)
    config, plain = tiny.read_checkpoint(tiny.saved(model, tmp_path, save_original_format=False))
    stored = dict(plain)
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        stored[name], stored[f"{name}_scale_inv"], plain[name] = writers.fp8_blocks(plain[name])
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    values = expert_values(layer)
    assert format_of(layer).name == "fp8-block"
    assert torch.equal(
        torch.cat([values["gate"], values["up"]], 1), plain[f"{EXPERTS}.gate_up_proj"]
    )


def mixed_checkpoint(folder, choose, schemes, ignore=()):
    config, tensors = writers.wide_qwen(folder, mlp_only_layers=[])
    stored, plain = writers.rewrite(
        tensors,
        lambda module, weight: (
            ".experts." in module and choose(module) and writers.compress(weight, choose(module))
        ),
    )
    config["quantization_config"] = writers.compressed_settings(*schemes, ignore=ignore)
    tiny.write_checkpoint(folder, config, stored)
    return plain


def test_ignore_lists_and_targets_give_each_layer_and_projection_its_format(tmp_path):
    schemes = writers.scheme_of("W4A16"), writers.scheme_of("FP8_DYNAMIC", ["re:.*down_proj$"])
    plain = mixed_checkpoint(
        tmp_path,
        lambda name: ".layers.1." in name and ("FP8_DYNAMIC" if "down" in name else "W4A16"),
        schemes,
        ignore=[r"re:model\.layers\.0\."],
    )
    first, second = (moekit.load_layer(tmp_path, index) for index in (0, 1))
    assert format_of(first) is None
    assert (format_of(second).name, format_of(second, "down").name) == ("int4", "fp8-channel")
    assert_holds(second, plain)


def test_one_ignored_expert_unpacks_its_projection_with_a_warning(tmp_path):
    odd = f"{EXPERTS}.2.up_proj"
    schemes = [writers.scheme_of("W4A16")]
    plain = mixed_checkpoint(tmp_path, lambda name: name != odd and "W4A16", schemes, [odd])
    with pytest.warns(UserWarning, match="unpacked"):
        layer = moekit.load_layer(tmp_path, 1)
    assert format_of(layer) is None and format_of(layer, "down").name == "int4"
    assert_holds(layer, plain)


def test_a_packed_module_on_the_ignore_list_is_refused(tmp_path):
    mixed_checkpoint(tmp_path, lambda name: "W4A16", [writers.scheme_of("W4A16")], ["re:.*up_proj"])
    with pytest.raises(MoEError, match=r"experts\.0\.up_proj\.weight_packed.*not list it"):
        moekit.load_layer(tmp_path, 1)


def test_a_weight_only_checkpoint_never_has_its_activations_quantized(tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "FP8_BLOCK")
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1)
    assert layer.experts.options.input_format == "auto"
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    tiny.write_checkpoint(tmp_path, config, stored)
    assert moekit.load_layer(tmp_path, 1).experts.options.input_format == "none"
    asked = Options(input_format="fp8-token")
    assert moekit.load_layer(tmp_path, 1, options=asked).experts.options == asked


@pytest.mark.parametrize(
    ("preset", "rounding", "part", "power"),
    [("FP8", "fp8-tensor", "input_scale", 1), ("NVFP4", "nvfp4", "input_global_scale", -1)],
)
def test_static_input_scales_are_read_only_when_used(preset, rounding, part, power, tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, preset)
    options = Options(input_format=rounding)
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, stored), 1, options=options)
    for held, names in (("input_scale", "gate|up"), ("down_input_scale", "down")):
        pattern = rf"{EXPERTS}\.\d\.({names})_proj\.{part}"
        scales = [tensor**power for name, tensor in stored.items() if re.match(pattern, name)]
        assert getattr(layer.experts, held) == max(scales)
    stored[f"{EXPERTS}.3.up_proj.{part}"] = torch.zeros(1)
    tiny.write_checkpoint(tmp_path, config, stored)
    with pytest.raises(MoEError, match=rf"experts\.3\.up_proj\.{part}"):
        moekit.load_layer(tmp_path, 1, options=options)
    for unused in ("none", "fp8-token"):
        layer = moekit.load_layer(tmp_path, 1, options=Options(input_format=unused))
        assert layer.experts.input_scale is None


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_whole_int4_model_loads_and_is_inspected(method, tmp_path):
    """Random words, decoded here a nibble at a time."""
    config, tensors = writers.wide_qwen(tmp_path)

    def unpack(packed, order):
        return torch.stack([packed >> 4 * place & 15 for place in order], -1).flatten(1)

    def encode(module, weight):
        if not module.endswith("_proj"):
            return None
        rows, columns = weight.shape
        shape = (columns // 8, rows) if method == "gptq" else (columns, rows // 8)
        parts = {
            "qweight": torch.randint(-(2**31), 2**31, shape).int(),
            "qzeros": torch.randint(-(2**31), 2**31, (columns // 64, rows // 8)).int(),
            "scales": (0.005 + 0.005 * torch.rand(columns // 64, rows)).half(),
        }
        if method == "gptq":
            parts["bias"] = torch.zeros(rows).half()  # as AutoGPTQ writes
            codes, zeros = (
                unpack(parts["qweight"].T, range(8)).T,
                unpack(parts["qzeros"].long() + 0x11111111, range(8)),
            )
        else:
            codes, zeros = (
                unpack(parts[name], (0, 4, 1, 5, 2, 6, 3, 7)) for name in ("qweight", "qzeros")
            )
        scales = parts["scales"].float().repeat_interleave(64, 0)
        return parts, ((codes - zeros.repeat_interleave(64, 0)) * scales).T

    stored, plain = writers.rewrite(tensors, encode)
    tiny.write_checkpoint(tmp_path, config, stored)
    side = "quantize_config.json" if method == "gptq" else "quant_config.json"
    (tmp_path / side).write_text(json.dumps({"bits": 4, "group_size": 64, "sym": False}))
    assert_holds(moekit.load_layer(tmp_path, 1), plain)
    assert_model_matches(tmp_path, config, plain)
    assert cli.run(["inspect", str(tmp_path)]) == 0


def test_modelopt_block_scales_have_axes_of_one(tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
    scale = torch.tensor([1.0, 2, 3, 4]).view(2, 1, 2, 1)
    parts = {"weight": torch.ones(256, 256).to(E4M3), "weight_scale": scale}
    values = expert_values(worked_example(tmp_path, settings, parts, hidden=256))
    assert values["up"][0, ::128, ::128].tolist() == [[1, 2], [3, 4]]
