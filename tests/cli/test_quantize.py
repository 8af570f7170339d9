from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

import moekit
from moekit import Format
from moekit.checkpoints import writer
from moekit.formats.format import WEIGHT_FORMATS
from tests.checkpoints import shrunk, tiny, writers
from tests.support import relative_error

VARIANTS = {
    **{name: (Format(name), ["--format", name]) for name in WEIGHT_FORMATS},
    "int8 in groups": (Format("int8", group=64), ["--format", "int8", "--group", "64"]),
    "int4 asymmetric": (
        Format("int4", group=32, zero_points=True),
        ["--format", "int4", "--group", "32", "--zero-points"],
    ),
}


@pytest.fixture
def quantized(tmp_path, moekit_command):
    def run(*flags):
        status, _, error = moekit_command("quantize", tmp_path / "in", tmp_path / "out", *flags)
        assert (status, error) == (0, "")
        return tmp_path / "out"

    return run


@pytest.mark.parametrize("variant", VARIANTS)
def test_compressed_tensors_decodes_what_is_written(variant, tmp_path, quantized):
    format, flags = VARIANTS[variant]
    _, plain = writers.wide_qwen(tmp_path / "in")
    config, stored = tiny.read_checkpoint(quantized(*flags))
    scheme = QuantizationConfig.model_validate(config["quantization_config"]).config_groups[
        "group_0"
    ]
    module = "model.layers.1.mlp.experts.2.down_proj."
    parts = {name.removeprefix(module): one for name, one in stored.items() if module in name}
    found = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)[
        "weight"
    ]
    expected = moekit.quantize(plain[module + "weight"], format).dequantize()
    assert torch.equal(found, expected.to(found.dtype))
    layer = moekit.load_layer(tmp_path / "out", 1)
    assert writers.format_of(layer) == format and layer.experts.options.input_format == "none"
    # NVFP4's global scale is stored as its reciprocal, which may cost fp32's last bit.
    found = writers.expert_values(layer)["down"][2]
    torch.testing.assert_close(found, expected, atol=0, rtol=2**-22 if variant == "nvfp4" else 0)


def transformers_error(folder):
    """Of its logits, against moekit's."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = moekit.load_model(folder, dtype=torch.float32)
    return relative_error(tiny.logits(theirs), tiny.logits(ours))


# transformers 5.17 unpacks to bfloat16, whatever the model's dtype.
UNPACKED = 1e-2


@pytest.mark.parametrize(
    ("family", "flags", "is_read"),
    [
        *(("qwen3", name, True) for name in ("fp8-tensor", "fp8-channel", "mxfp4", "int8", "int4")),
        *(("qwen3", name, False) for name in ("fp8-block --group 32", "mxfp8", "nvfp4")),
        ("qwen3", "int4 --zero-points", False),
        ("qwen3", "int8 --group 32", True),
        ("qwen3", "fp8-channel --fp8-activations", True),
        *((name, "int8", True) for name in ("mixtral", "nemotron-3", "llama-4")),
        *((name, "int8", False) for name in ("granite", "gpt-oss")),
        ("llama-4", "fp8-block --group 32", True),
    ],
)
def test_transformers_reads_what_is_written_or_the_user_is_told(
    family, flags, is_read, tmp_path, moekit_command
):
    source, out = tiny.saved(tiny.tiny_model(family), tmp_path / "in"), tmp_path / "out"
    status, said, _ = moekit_command("quantize", source, out, "--format", *flags.split())
    assert status == 0 and ("Warning: transformers" not in said) == is_read
    try:
        assert (transformers_error(out) < UNPACKED) == is_read
    except RuntimeError:
        assert not is_read


def test_gpt_oss_in_mxfp4_is_written_as_it_is_published(tmp_path, quantized):
    tiny.saved(tiny.tiny_model("gpt-oss"), tmp_path / "in")
    out, unpacked = quantized("--format", "mxfp4"), transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=unpacked)
    experts, ours = tiny.blocks(theirs)[1].experts, writers.expert_values(moekit.load_layer(out, 1))
    assert torch.equal(experts.gate_up_proj[..., 1::2].mT.float(), ours["up"])
    assert torch.equal(experts.down_proj.mT.float(), ours["down"])


@pytest.mark.parametrize(
    ("model_type", "caveat"),
    [("qwen2_moe", ""), ("ergo", "random ones"), ("kimi_linear", "conv1d.weight")],
)
def test_a_family_with_no_row_is_written_with_its_caveat(
    model_type, caveat, tmp_path, moekit_command
):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    source, out = tiny.saved(shrunk.shrunk_model(model_type), tmp_path / "in"), tmp_path / "out"
    said = moekit_command("quantize", source, out, "--format", "int8")[1]
    expected = tiny.logits(moekit.load_model(source, quantize="int8"))
    assert torch.equal(tiny.logits(moekit.load_model(out)), expected)
    assert (
        caveat in said if caveat else "Warning" not in said and transformers_error(out) < UNPACKED
    )


def test_a_shared_expert_that_transformers_joins_gets_the_caveat(tmp_path, moekit_command):
    model = shrunk.multimodal_model("minimax_m3_vl", {}, {}, projector_hidden_size=64)
    source, out = tiny.saved(model, tmp_path / "in"), tmp_path / "out"
    said = moekit_command("quantize", source, out, "--format", "int8")[1]
    assert "may fail to convert" in said and "shared_experts" in said


def test_fp8_is_weight_only_unless_asked(tmp_path, quantized, moekit_command, refused):
    writers.wide_qwen(source := tmp_path / "in")
    out = quantized("--format", "fp8-block", "--fp8-activations")
    settings = QuantizationConfig.model_validate(
        tiny.read_checkpoint(out)[0]["quantization_config"]
    )
    inputs = settings.config_groups["group_0"].input_activations
    assert (inputs.strategy, inputs.group_size, inputs.dynamic) == ("group", 128, True)
    assert moekit.load_layer(out, 1).experts.options.input_format == "auto"
    assert "vLLM" in moekit_command("quantize", source, tmp_path / "a", "--format", "fp8-block")[1]
    flags = ("--format", "int4", "--fp8-activations")
    assert "needs an fp8 format" in refused("quantize", source, tmp_path / "b", *flags)


@pytest.mark.parametrize("case", ["granite nvfp4", "gpt-oss mxfp4", "qwen3 int4"])
def test_a_checkpoint_that_release_0_1_wrote_loads_whole(case):
    folder = (
        Path(__file__).parents[1] / "checkpoints" / "data" / "release_0_1" / case.replace(" ", "-")
    )
    expected = load_file(folder.parent / "logits.safetensors")[case]
    found = tiny.logits(moekit.load_model(folder, dtype=torch.float32))
    assert relative_error(found[:, -2:], expected) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_equals_quantizing_at_load(family, tmp_path, quantized, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 60_000)
    source = tiny.saved(tiny.tiny_model(family), tmp_path / "in")
    out = quantized("--format", "mxfp4")
    assert len(list(out.glob("*.safetensors"))) > 1
    expected = tiny.logits(moekit.load_model(source, quantize="mxfp4"))
    assert torch.equal(tiny.logits(moekit.load_model(out)), expected)


def test_a_quantized_checkpoint_can_be_converted(tmp_path, quantized):
    source = tmp_path / "in"
    tiny.write_checkpoint(source, *writers.compressed_qwen(source, "FP8_BLOCK")[:2])
    out = quantized("--format", "int4")
    expected = tiny.logits(moekit.load_model(source, quantize="int4"))
    assert torch.equal(tiny.logits(moekit.load_model(out)), expected)


def test_int4_takes_the_largest_group_that_fits(tmp_path, quantized, refused):
    source = tiny.saved(tiny.tiny_model("gpt-oss"), tmp_path / "in")
    flags = ("--format", "int4", "--group", 128)
    assert "multiple of 128" in refused("quantize", source, tmp_path / "out", *flags)
    assert writers.format_of(moekit.load_layer(quantized("--format", "int4"), 0)).group == (1, 64)
