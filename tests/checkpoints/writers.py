"""Quantized checkpoints, written without moekit."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from moekit.experts import description_of
from tests.checkpoints import tiny

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# compressed-tensors' presets: the compressor that writes each, and moekit's name for it.
PRESETS = {
    "FP8": ("float-quantized", "fp8-tensor"),
    "FP8_DYNAMIC": ("float-quantized", "fp8-channel"),
    "FP8_BLOCK": ("float-quantized", "fp8-block"),
    "MXFP8A16": ("mxfp8-quantized", "mxfp8"),
    "MXFP4A16": ("mxfp4-pack-quantized", "mxfp4"),
    "NVFP4A16": ("nvfp4-pack-quantized", "nvfp4"),
    "NVFP4": ("nvfp4-pack-quantized", "nvfp4"),
    "W8A8": ("int-quantized", "int8"),
    "W8A16": ("pack-quantized", "int8"),
    "W4A16": ("pack-quantized", "int4"),
    "W4A16_ASYM": ("pack-quantized", "int4"),
}


def scheme_of(preset, targets=("Linear",)):
    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.format = PRESETS[preset][0]
    if preset == "W8A16":
        scheme.weights.strategy, scheme.weights.group_size = "channel", None
    return scheme


def compress(weight, preset):
    """A module's tensors by part, and the values that compressed-tensors reads from them.

    `preset` is a name, or a scheme.
    """
    scheme = scheme_of(preset) if isinstance(preset, str) else preset
    arguments, (rows, columns) = scheme.weights, weight.shape
    height = {"tensor": rows, "block": 128}.get(arguments.strategy, 1)
    width = 128 if arguments.strategy == "block" else arguments.group_size or columns
    groups = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin((1, 3)), groups.amax((1, 3)), arguments, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    parts = compressor.compress(state, scheme)
    values = compressor.decompress(dict(parts), scheme)["weight"]
    if preset == "FP8":
        parts["input_scale"] = 0.1 + torch.rand(1)
    if preset == "NVFP4":
        parts["input_global_scale"] = 10 + 10 * torch.rand(1)
    return parts, values


def compressed_settings(*schemes, ignore=("lm_head",)):
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    return QuantizationConfig(
        config_groups=groups,
        format=schemes[0].format if len(schemes) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=list(ignore),
    ).model_dump(mode="json")


def rewrite(tensors, encode):
    """Stored tensors, and the plain ones that they stand for.

    `encode(module, weight)` gives a matrix's parts and values, or None to leave it alone.
    """
    stored, plain = {}, {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        is_matrix = module != name and tensor.dim() == 2
        parts, values = (is_matrix and encode(module, tensor)) or (None, tensor)
        stored |= (
            {f"{module}.{part}": one for part, one in parts.items()} if parts else {name: tensor}
        )
        plain[name] = values
    return stored, plain


def wide_qwen(folder, **changes):
    """The config and tensors of a model whose sizes suit every format."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "intermediate_size": 128}
    model = tiny.tiny_model("qwen3", **{**sizes, "num_experts": 4, **changes})
    return tiny.read_checkpoint(tiny.saved(model, folder))


def compressed_qwen(folder, preset, **changes):
    """A checkpoint with every projection quantized, and its values as plain tensors."""
    config, tensors = wide_qwen(folder, **changes)
    stored, plain = rewrite(
        tensors, lambda module, weight: module.endswith("_proj") and compress(weight, preset)
    )
    settings = compressed_settings(scheme_of(preset), ignore=["lm_head", "re:.*mlp.gate$"])
    return {**config, "quantization_config": settings}, stored, plain


def fp8_blocks(weight, side=128, *, powers_of_two=False):
    """Codes, scales and values, of one matrix or a stack of them."""
    rows, columns = weight.shape[-2:]
    shape = (*weight.shape[:-2], -(-rows // side), -(-columns // side))
    scale = weight.abs().max() / 448 * (1 + 3 * torch.rand(shape))
    scale = scale.log2().ceil().exp2() if powers_of_two else scale
    each = scale.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., :rows, :columns]
    codes = (weight / each).to(E4M3)
    return codes, scale, codes.float() * each


def random_mxfp4(*shape):
    """Bytes, exponents and values."""
    codes = torch.randint(16, shape)
    exponents = torch.randint(120, 124, (*shape[:-1], shape[-1] // 32))
    values = E2M1[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), exponents.byte(), values


def expert_values(layer):
    """The routed experts' weights in fp32, by projection."""
    held = description_of(layer.experts)
    weights = {name: getattr(held, name) for name in ("gate", "up", "down")}
    return {
        name: weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()
        for name, weight in weights.items()
        if weight is not None
    }


def format_of(layer, projection="up"):
    weight = getattr(description_of(layer.experts), projection)
    return None if isinstance(weight, torch.Tensor) else weight.format
