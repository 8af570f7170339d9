"""Writes modelopt.safetensors: tiny MoE blocks as ModelOpt exports and dequantizes them.

ModelOpt is too heavy to install for the tests. To write the file again, install
`nvidia-modelopt[hf]` and run `python -m tests.checkpoints.data.write_modelopt`.
"""

import json
import tempfile
from pathlib import Path

import modelopt
import modelopt.torch.quantization as quantization
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

from tests.checkpoints import tiny

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "num_experts_per_tok": 1}
MODELS = {
    "qwen3": {**SMALL, "num_experts": 2, "mlp_only_layers": []},
    "llama-4": {
        **SMALL,
        "num_local_experts": 2,
        "intermediate_size": 16,
        "interleave_moe_layer_step": 1,
    },
}
CASES = [
    ("qwen3", "FP8_DEFAULT_CFG"),
    ("qwen3", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ("qwen3", "MXFP8_DEFAULT_CFG"),
    ("qwen3", "NVFP4_DEFAULT_CFG"),
    ("qwen3", "W4A16_NVFP4_CFG"),
    ("llama-4", "FP8_DEFAULT_CFG"),
    ("llama-4", "NVFP4_DEFAULT_CFG"),
]


def dequantized(data, scale, overall):
    if overall is not None:
        weight = NVFP4QTensor((len(data), 2 * data.shape[1]), torch.float32, data.contiguous())
        return weight.dequantize(
            scale=scale.contiguous(), double_scale=overall, block_sizes={-1: 16}
        )
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(data.shape, torch.float32, data).dequantize(scale=scale)
    return FP8QTensor(data.shape, torch.float32, data).dequantize(scale=scale.reshape(-1, 1))


def expected_weights(family, tensors):
    if family == "llama-4":
        prefix = "model.layers.0.feed_forward.experts."

        def stacked(name):
            scale = tensors[f"{prefix}{name}_weight_scale"]
            overall = tensors.get(f"{prefix}{name}_weight_scale_2")
            return torch.stack(
                [
                    dequantized(data.T, scale[expert].T if scale.dim() else scale, overall)
                    for expert, data in enumerate(tensors[prefix + name])
                ]
            )

        return stacked("gate_up_proj"), stacked("down_proj")

    def separate(name):
        modules = (f"model.layers.0.mlp.experts.{expert}.{name}.weight" for expert in range(2))
        parts = ("", "_scale", "_scale_2")
        return torch.stack([dequantized(*(tensors.get(m + p) for p in parts)) for m in modules])

    return torch.cat([separate("gate_proj"), separate("up_proj")], 1), separate("down_proj")


def main():
    fixture, metadata = {}, {"modelopt": modelopt.__version__}
    for family, preset in CASES:
        model = tiny.tiny_model(family, **MODELS[family]).bfloat16()
        model.config.architectures = [type(model).__name__]
        experts = tiny.blocks(model)[0].experts
        originals = [one.detach().float() for one in (experts.gate_up_proj, experts.down_proj)]
        text = torch.randint(tiny.VOCABULARY, (8, 32))
        quantization.quantize(model, getattr(quantization, preset), lambda m, text=text: m(text))
        case = f"{family} {preset.removesuffix('_CFG').removesuffix('_DEFAULT')}"
        with tempfile.TemporaryDirectory() as name:
            export_hf_checkpoint(model, export_dir=name)
            config, tensors = tiny.read_checkpoint(Path(name))
            side = json.loads(Path(name, "hf_quant_config.json").read_text())
        metadata[case] = json.dumps([config, side])
        for name, tensor in tensors.items():
            if ".mlp." in name or ".feed_forward." in name:
                fixture[f"{case}/stored/{name}"] = tensor
        values = expected_weights(family, tensors)
        for name, value, original in zip(("gate_up", "down"), values, originals, strict=True):
            # This shows that the bytes were handed to ModelOpt the right way round.
            original = original.mT if family == "llama-4" else original
            assert (value - original).norm() < 0.15 * original.norm()
            fixture[f"{case}/expected/{name}"] = value.contiguous()
    save_file(fixture, Path(__file__).with_name("modelopt.safetensors"), metadata)


if __name__ == "__main__":
    main()
