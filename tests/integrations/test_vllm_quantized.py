"""What `moekit quantize` writes, through vLLM's own config and loader of experts."""

import pytest
import torch

import moekit
from moekit import cli
from moekit.formats.format import WEIGHT_FORMATS
from tests.checkpoints import tiny
from tests.support import random_routing, relative_error

BLOCK = "model.layers.0.mlp.experts."


@pytest.fixture(autouse=True)
def marlin(vllm, monkeypatch):
    """vLLM's choice on an NVIDIA GPU, and its only kernel for INT8 weights by channel."""
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as integers,
    )

    chosen = (integers.WNA16MoEBackend.MARLIN, None)
    monkeypatch.setattr(integers, "select_wna16_moe_backend", lambda **_: chosen)


@pytest.mark.parametrize("flags", [*WEIGHT_FORMATS, "int8 --group 128", "int4 --zero-points"])
def test_vllm_reads_the_experts_that_quantize_wrote(flags, vllm, tmp_path, capsys):
    sizes = {"hidden_size": vllm.HIDDEN, "intermediate_size": vllm.INTERMEDIATE}
    model = tiny.tiny_model("olmoe", num_hidden_layers=1, num_experts=vllm.EXPERTS, **sizes)
    source, out = tiny.saved(model.bfloat16(), tmp_path / "in"), tmp_path / "out"
    flags += " --fp8-activations" * flags.startswith("fp8")
    assert cli.run(["quantize", str(source), str(out), "--format", *flags.split()]) == 0
    assert "vLLM" not in capsys.readouterr().out

    config, tensors = tiny.read_checkpoint(out)
    settings = vllm.compressed_tensors.CompressedTensorsConfig.from_config(
        config["quantization_config"]
    )
    layer = vllm.Layer("bf16", quant_config=settings)
    written = [(name.removeprefix(BLOCK), one) for name, one in tensors.items() if BLOCK in name]
    with layer.context():
        assert list(layer.runner.load_weights(written))
        layer.experts.quant_method.process_weights_after_loading(layer.experts)
    x, routing = vllm.inputs(16)[0], random_routing(16, vllm.EXPERTS, vllm.TOP_K)
    with torch.no_grad():
        found = layer.experts.forward_modular(x, routing.weights, routing.ids)
    assert relative_error(found, moekit.load_layer(out, 0).experts(x, routing)) < 1e-2
