"""The checkpoint dialects that the servers' plug-ins take: their configs and their tensors."""

import torch

from moekit import Format

_ASYMMETRIC = Format("int4", zero_points=True)
FORMATS = {
    "bf16": None,
    "fp8": "fp8-block",
    "fp8-tensor": "fp8-tensor",
    "modelopt-fp8": "fp8-tensor",
    "modelopt-mxfp8": "mxfp8",
    "modelopt-nvfp4": "nvfp4",
    "compressed-fp8": "fp8-block",
    "compressed-fp8-tensor": "fp8-tensor",
    "compressed-fp8-channel": "fp8-channel",
    "compressed-mxfp8": "mxfp8",
    "compressed-mxfp4": "mxfp4",
    "compressed-nvfp4": "nvfp4",
    "compressed-int8": "int8",
    "compressed-w8a16": Format("int8", group=128),
    "compressed-int4": "int4",
    "compressed-int4-asymmetric": Format("int4", group=32, zero_points=True),
    "gptq": "int4",
    "gptq-int8": Format("int8", group=128),
    "awq": _ASYMMETRIC,
    "mxfp4": "mxfp4",
    "gpt-oss": "mxfp4",
    "gpt-oss-bf16": None,
}
# A static scale under which no activation of the tests saturates.
_INPUT_SCALE = 0.125


def compressed_config(dialect):
    """The `quantization_config` of a checkpoint that compressed-tensors wrote."""

    def numbers(kind, bits, strategy, **more):
        return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **more}

    def eight(kind, weights, inputs, **more):
        dynamic = {"dynamic": inputs != "tensor", "group_size": 128 if inputs == "group" else None}
        schemes = numbers(kind, 8, weights, **more), numbers(kind, 8, inputs, **dynamic)
        return f"{kind}-quantized", *schemes

    def packed(bits, group, **more):
        return "pack-quantized", numbers("int", bits, "group", group_size=group, **more), None

    microscaling = {"group_size": 32, "scale_dtype": torch.uint8}
    layout, weights, inputs = {
        "fp8": eight("float", "block", "group", block_structure=[128, 128]),
        "fp8-tensor": eight("float", "tensor", "tensor"),
        "fp8-channel": eight("float", "channel", "token"),
        "mxfp8": ("mxfp8-quantized", numbers("float", 8, "group", **microscaling), None),
        "mxfp4": ("mxfp4-pack-quantized", numbers("float", 4, "group", **microscaling), None),
        "nvfp4": ("nvfp4-pack-quantized", numbers("float", 4, "tensor_group", group_size=16), None),
        "int8": eight("int", "channel", "token"),
        "w8a16": packed(8, 128),
        "int4": packed(4, 128),
        "int4-asymmetric": packed(4, 32, symmetric=False),
        "int4-256": packed(4, 256),  # which the plug-ins do not take
    }[dialect.removeprefix("compressed-")]
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"format": layout, "config_groups": {"all": scheme}}


def gptq_config(bits):
    return {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": False, "sym": True}


def checkpoint(dialect, weights):
    """The names and tensors that a checkpoint of this dialect has for `Experts`' arguments."""
    for name in ("gate", "up", "down"):
        parts = _parts(dialect, weights[name])
        if f"{name}_bias" in weights:
            parts["bias"] = weights[f"{name}_bias"]
        for suffix, stack in parts.items():
            for expert, tensor in enumerate(stack):
                yield f"{expert}.{name}_proj.{suffix}", tensor


def gpt_oss_checkpoint(weights):
    """Stacked and interleaved, under the names that the model's mapper gives."""

    def stacked(suffix, part=lambda whole: whole):
        gate, up, down = (part(weights[name + suffix]) for name in ("gate", "up", "down"))
        return {"w13": torch.stack([gate, up], 2).flatten(1, 2), "w2": down}

    parts = {"bias": stacked("_bias", torch.clone)}
    if isinstance(weights["up"], torch.Tensor):
        parts["weight"] = {name: whole.mT for name, whole in stacked("").items()}
    else:
        parts["weight"] = stacked("", lambda weight: weight.data.unflatten(2, (-1, 16)))
        parts["weight_scale"] = stacked("", lambda weight: weight.scale)
    for suffix, projections in parts.items():
        for prefix, tensor in projections.items():
            yield f"layers.0.mlp.experts.{prefix}_{suffix}", tensor


def _parts(dialect, weight):
    if dialect == "bf16":
        return {"weight": weight}
    data, scale = weight.data, weight.scale
    inputs = torch.full((len(data),), _INPUT_SCALE, device=data.device)
    match dialect:
        case "fp8":
            return {"weight": data, "weight_scale_inv": scale}
        case "fp8-tensor":
            return {"weight": data, "weight_scale": scale.flatten()}
        case "modelopt-fp8" | "compressed-fp8-tensor":
            return {"weight": data, "weight_scale": scale.flatten(), "input_scale": inputs}
        case "modelopt-nvfp4":
            overall = {"weight_scale_2": weight.global_scale, "input_scale": inputs}
            return {"weight": data, "weight_scale": scale, **overall}
        case "compressed-nvfp4":
            overall = {"weight_global_scale": 1 / weight.global_scale[:, None]}
            return {"weight_packed": data, "weight_scale": scale, **overall}
        case "compressed-mxfp4":
            return {"weight_packed": data, "weight_scale": scale}
        case "compressed-w8a16" | "compressed-int4" | "compressed-int4-asymmetric":
            parts = {"weight_packed": _words(*_codes(weight)), "weight_scale": scale}
            if weight.zero_point is not None:
                parts["weight_zero_point"] = _words(weight.zero_point.mT, 4).mT
            return parts
        case "gptq" | "gptq-int8":
            codes, bits = _codes(weight)
            zeros = torch.full_like(scale.mT, 2 ** (bits - 1) - 1, dtype=torch.int32)
            words = {"qweight": _words(codes, bits).mT, "qzeros": _words(zeros, bits)}
            return {**words, "scales": scale.mT}
        case "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            words = {"qweight": _codes(weight)[0], "qzeros": weight.zero_point}
            words = {name: _words(codes.mT, 4, order) for name, codes in words.items()}
            return {**words, "scales": scale.mT}
    return {"weight": data, "weight_scale": scale}


def _codes(weight):
    """Unsigned, and their bits."""
    if weight.format.element == "int8":
        return weight.data.int() + 128, 8
    return torch.stack([weight.data & 15, weight.data >> 4], -1).flatten(-2), 4


def _words(codes, bits, order=None):
    """int32 words along the last dimension. `order` names the code at each place in a word."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    places = enumerate(order or range(32 // bits))
    return sum(runs[..., code] << bits * place for place, code in places).int()
