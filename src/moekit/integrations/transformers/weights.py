"""The tensors of transformers' experts modules, as `Experts`' arguments."""

from typing import Any

import torch

from moekit.errors import MoEError, dtype_name
from moekit.formats.format import Format
from moekit.formats.scales import UE8M0_DTYPES
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.integrations.borrowing import block_format, first_projections

Tensors = dict[str, torch.Tensor]


def tensors_of(module: Any) -> Tensors:
    """As "first" and "down", each with its "_bias" and "_scale" where it has them."""
    names = {"first": "gate_up_proj" if module.has_gate else "up_proj", "down": "down_proj"}
    tensors = {role: getattr(module, name) for role, name in names.items()}
    for role, name in names.items():
        if module.has_bias:
            tensors[f"{role}_bias"] = getattr(module, f"{name}_bias")
        if tensors[role].element_size() == 1:
            tensors[f"{role}_scale"] = getattr(module, f"{name}_scale_inv", None)
    return tensors


def scales_to_widen(module: Any, tensors: Tensors) -> Tensors:
    """Those that moekit needs in fp32 and the module holds in another type."""
    return {
        name: scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        for name in ("first_scale", "down_scale")
        if (scale := tensors.get(name)) is not None
        and scale.dtype != torch.float32
        and _format(module, tensors["down"], scale).name.startswith("fp8")
    }


def arguments(module: Any, tensors: Tensors, *, interleaved: bool) -> dict[str, Any]:
    """Views, but for the scales that `scales_to_widen` names."""

    def weight(data: torch.Tensor, scale: torch.Tensor | None) -> Weight:
        if data.element_size() > 1:
            return data.mT if module.is_transposed else data
        if scale is None or module.is_transposed:
            raise MoEError(f"its {dtype_name(data.dtype)} weights are not FP8Experts' layout")
        return QuantizedWeight(_format(module, data, scale), data, scale)

    data, scale, bias = tensors["first"], tensors.get("first_scale"), tensors.get("first_bias")
    if scale is not None and scale.shape[1:] == (2, 1) and module.block_size is None:
        # Gate and up each have a scale for their whole matrix.
        (gate, up), (gate_scale, up_scale) = data.chunk(2, 1), scale.chunk(2, 1)
        first = first_projections(weight(up, up_scale), bias, gated=False)
        first["gate"] = weight(gate, gate_scale)
    else:
        first = first_projections(
            weight(data, scale), bias, gated=module.has_gate, interleaved=interleaved
        )
    down = weight(tensors["down"], tensors.get("down_scale"))
    return {**first, "down": down, "down_bias": tensors.get("down_bias")}


def _format(module: Any, data: torch.Tensor, scale: torch.Tensor) -> Format:
    if data.dtype == torch.int8:
        return Format("mxfp4")
    if module.block_size is None:
        return Format("fp8-tensor")
    if tuple(module.block_size) == (1, 32) and scale.dtype in UE8M0_DTYPES:
        return Format("mxfp8")
    return block_format(module.block_size)
