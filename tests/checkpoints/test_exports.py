"""AutoRound's and Quark's own exports load to the values that those tools chose."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import moekit
from moekit import Format, MoEError, Options
from tests.checkpoints import tiny
from tests.checkpoints.writers import expert_values, format_of
from tests.support import relative_error

EXPORTS = safe_open(Path(__file__).parent / "data" / "exports.safetensors", "pt")
SYMMETRIC, ASYMMETRIC = (Format("int4", group=32, zero_points=one) for one in (False, True))
FORMATS = {
    "auto-round symmetric": SYMMETRIC,
    "auto-round asymmetric": ASYMMETRIC,
    "auto-round as gptq": ASYMMETRIC,
    "auto-round as gptqmodel": ASYMMETRIC,
    "auto-round mixed": Format("int8", group=32),
    "auto-round gptq int8": Format("int8", group=32),
    "auto-round mxfp4": Format("mxfp4"),
    "auto-round mxfp8": Format("mxfp8"),
    "auto-round nvfp4": Format("nvfp4"),
    "quark fp8": Format("fp8-tensor"),
    "quark ptpc_fp8": Format("fp8-channel"),
    "quark int8": Format("int8"),
    "quark mxfp4": Format("mxfp4"),
    "quark nvfp4": Format("nvfp4"),
    "quark int4_wo_32": ASYMMETRIC,
    "quark uint4_wo_32": ASYMMETRIC,
}


def tensors_of(case, kind):
    prefix = f"{case}/{kind}/"
    names = [name for name in EXPORTS.keys() if name.startswith(prefix)]
    return {name.removeprefix(prefix): EXPORTS.get_tensor(name) for name in names}


def load(case, folder, changes=None, tensors=None, **keywords):
    config = json.loads(EXPORTS.metadata()[case])
    config["quantization_config"] |= changes or {}
    tiny.write_checkpoint(folder, config, tensors or tensors_of(case, "stored"))
    return moekit.load_layer(folder, 0, **keywords)


def assert_holds(layer, case, projections=("gate", "up", "down")):
    values, expected = expert_values(layer), tensors_of(case, "expected")
    for name in projections:
        rows = torch.stack([expected[f"{expert}.{name}_proj"] for expert in range(2)])
        # The tools keep their values in bfloat16.
        assert relative_error(values[name][:, : rows.shape[1]], rows) < 2**-8


@pytest.mark.parametrize("case", FORMATS)
def test_an_export_loads_packed_to_the_values_that_its_tool_chose(case, tmp_path):
    layer = load(case, tmp_path)
    assert format_of(layer, "down") == FORMATS[case]
    assert_holds(layer, case)


def test_auto_round_overrides_may_be_patterns_alone(tmp_path):
    case = "auto-round mixed"
    assert_holds(load(case, tmp_path, {"extra_config": {r"experts\.\d+\.down": {"bits": 8}}}), case)


def test_quark_gives_each_projection_its_format(tmp_path):
    fp4, fp8 = (tensors_of(f"quark {name}", "stored") for name in ("mxfp4", "ptpc_fp8"))
    tensors = {name: one for name, one in fp4.items() if "down" not in name}
    tensors |= {name: one for name, one in fp8.items() if "down" in name}
    settings = json.loads(EXPORTS.metadata()["quark ptpc_fp8"])["quantization_config"]
    overrides = {"layer_quant_config": {"*down_proj": settings["global_quant_config"]}}
    layer = load("quark mxfp4", tmp_path, overrides, tensors)
    assert_holds(layer, "quark mxfp4", ["gate", "up"])
    assert_holds(layer, "quark ptpc_fp8", ["down"])


@pytest.mark.parametrize(
    ("case", "input_format", "part"),
    [("quark fp8", "fp8-tensor", "input_scale"), ("quark nvfp4", "nvfp4", "input_scale_2")],
)
def test_quark_s_static_input_scales_are_read(case, input_format, part, tmp_path):
    layer = load(case, tmp_path, options=Options(input_format=input_format))
    scales = [
        one for name, one in tensors_of(case, "stored").items() if f"down_proj.{part}" in name
    ]
    assert layer.experts.down_input_scale == max(scales)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("auto-round symmetric", {"bits": 2}, "bits is 2"),
        ("auto-round symmetric", {"packing_format": "mlx"}, "packing_format is 'mlx'"),
        ("auto-round mxfp4", {"rotation_config": {"block_size": 32}}, "rotate activations"),
        ("quark fp8", {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        ("quark int8", {"algo_config": [{"name": "rotation", "r4": True}]}, "rotates activations"),
        (
            "quark mxfp4",
            {"global_quant_config": {"weight": {"dtype": "fp6_e2m3", "qscheme": "per_group"}}},
            "fp6_e2m3 per_group",
        ),
    ],
)
def test_what_moekit_cannot_run_is_refused_by_name(case, changes, cause, tmp_path):
    with pytest.raises(MoEError, match=cause):
        load(case, tmp_path, changes)
