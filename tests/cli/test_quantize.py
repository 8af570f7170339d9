import json
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig

import moekit
from moekit import Format
from moekit.checkpoints import writer
from moekit.formats.format import WEIGHT_FORMATS
from tests.checkpoints import tiny, writers

VARIANTS = {
    **{name: (Format(name), ["--format", name]) for name in WEIGHT_FORMATS},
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


# It cannot read experts in the other formats, even those that compressed-tensors itself wrote.
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "mxfp4", "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_transformers_reads_what_is_written(family, format, tmp_path, quantized):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
    tiny.saved(tiny.tiny_model(family, **sizes), tmp_path / "in")
    out = quantized("--format", format)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    experts, ours = tiny.blocks(theirs)[1].experts, writers.expert_values(moekit.load_layer(out, 1))
    # It unpacks some formats to bfloat16, whatever the model's dtype.
    dtype = experts.down_proj.dtype
    assert torch.equal(experts.down_proj, ours["down"].to(dtype))
    assert torch.equal(experts.gate_up_proj, torch.cat([ours["gate"], ours["up"]], 1).to(dtype))
    assert tiny.logits(theirs).isfinite().all()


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
    (source / "LICENSE").write_text("Kept.")
    out = quantized("--format", "int4")
    assert (out / "LICENSE").read_text() == "Kept."
    expected = tiny.logits(moekit.load_model(source, quantize="int4"))
    assert torch.equal(tiny.logits(moekit.load_model(out)), expected)


def test_int4_takes_the_largest_group_that_fits(tmp_path, quantized, refused):
    source = tiny.saved(tiny.tiny_model("gpt-oss"), tmp_path / "in")
    flags = ("--format", "int4", "--group", 128)
    assert "multiple of 128" in refused("quantize", source, tmp_path / "out", *flags)
    assert writers.format_of(moekit.load_layer(quantized("--format", "int4"), 0)).group == (1, 64)


def test_nothing_is_overwritten_unasked(folder, tmp_path, moekit_command, refused):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "already exists" in refused("quantize", folder, out, "--format", "int8")
    assert "not a checkpoint" in refused("quantize", folder, out, "--format", "int8", "--overwrite")
    for target in (folder, tmp_path):
        assert "being read" in refused(
            "quantize", folder, target, "--format", "int8", "--overwrite"
        )
    (out / "notes.txt").unlink()
    assert moekit_command("quantize", folder, out, "--format", "int8")[0] == 0
    assert "already exists" in refused("quantize", folder, out, "--format", "nvfp4")
    assert moekit_command("quantize", folder, out, "--format", "nvfp4", "--overwrite")[0] == 0
    assert "nvfp4" in json.loads((out / "config.json").read_text())["quantization_config"]["format"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


def test_a_failed_run_keeps_the_checkpoint_it_was_to_replace(folder, moekit_command, refused):
    out = folder.parent / "out"
    moekit_command("quantize", folder, out, "--format", "int8")
    before = (out / "model.safetensors").read_bytes()
    config, tensors = tiny.read_checkpoint(folder)
    tensors["model.layers.1.mlp.experts.7.down_proj.weight"][0, 0] = torch.nan
    tiny.write_checkpoint(folder, config, tensors)
    message = refused("quantize", folder, out, "--format", "nvfp4", "--overwrite")
    assert "experts.7.down_proj" in message and "NaN" in message
    assert (out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(number, folder, tmp_path):
    program = f"""
import signal
from moekit.__main__ import main
from moekit.checkpoints import writer
writer._copy_small_files = lambda *_: signal.raise_signal({int(number)})
main()
"""
    arguments = ["quantize", folder, tmp_path / "out", "--format", "int8"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode in (128 + number, -number) and "Traceback" not in done.stderr
    assert list(tmp_path.rglob("config.json")) == [folder / "config.json"]
    left = [path.name for path in tmp_path.iterdir() if path != folder]
    assert not left or (number == signal.SIGKILL and left[0].startswith(".out.partial-"))
