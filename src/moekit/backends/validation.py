"""The checks that make a `Description` something that every backend can trust."""

import torch

from moekit.backends.interface import Description
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_shape, require_tensor
from moekit.formats.tensors import QuantizedWeight, has_tensor_scale
from moekit.formats.weights import check_values, format_name, format_of


def check_structure(layer: Description) -> None:
    """Shapes, dtypes, devices and options: all that can be checked without a host sync."""
    _check_weights(layer)
    _check_biases(layer)
    _check_rounding(layer)
    if layer.expert_map is not None:
        require_tensor("expert_map", layer.expert_map, ID_DTYPES, ("global experts",), layer.device)
        if not len(layer.expert_map):
            raise MoEError("expert_map is empty; expected an entry for each global expert")


def check_description(layer: Description) -> None:
    """The structure, and then the values of scales, codes and ids."""
    check_structure(layer)
    if (ids := layer.expert_map) is not None and not ids.is_meta:
        if len(outside := ids[(ids < -1) | (ids >= layer.local_experts)]):
            last = layer.local_experts - 1
            raise MoEError(f"expert_map holds {outside[0]}; expected -1 to {last}")
    for name in ("gate", "up", "down"):
        if (weight := getattr(layer, name)) is not None:
            check_values(name, weight)


def _check_weights(layer: Description) -> None:
    weights = {"up": layer.up, "down": layer.down}
    if layer.gate is not None:
        weights["gate"] = layer.gate
    for name, weight in weights.items():
        if not isinstance(weight, QuantizedWeight):
            require_tensor(name, weight, FLOAT_DTYPES)
        if weight.device != layer.device:
            raise MoEError(f"{name} is on {weight.device}; expected it with up, on {layer.device}")
    require_shape("up", layer.up.shape, ("experts", "intermediate", "hidden"))
    experts, intermediate, hidden = layer.up.shape
    if not hidden:
        raise MoEError(f"up has shape {list(layer.up.shape)}; expected a hidden size above 0")
    if not experts or not intermediate:
        raise MoEError(f"up has shape {list(layer.up.shape)}; expected at least one expert and row")
    require_shape("down", layer.down.shape, (experts, hidden, intermediate))
    if layer.gate is not None:
        require_shape("gate", layer.gate.shape, layer.up.shape)
        if format_of(layer.gate) != format_of(layer.up):
            raise MoEError(
                f"gate is {format_name(layer.gate)}; expected up's format, {format_name(layer.up)}"
            )
    plain = {name: weight for name, weight in weights.items() if isinstance(weight, torch.Tensor)}
    if len({weight.dtype for weight in plain.values()}) > 1:
        found = ", ".join(f"{name} is {format_name(weight)}" for name, weight in plain.items())
        raise MoEError(f"{found}; expected one dtype")


def _check_biases(layer: Description) -> None:
    if layer.gate is None and layer.gate_bias is not None:
        raise MoEError("gate_bias was given, but gate is None")
    for name, bias, width in (
        ("gate_bias", layer.gate_bias, layer.intermediate_size),
        ("up_bias", layer.up_bias, layer.intermediate_size),
        ("down_bias", layer.down_bias, layer.hidden_size),
    ):
        if bias is not None:
            require_tensor(name, bias, FLOAT_DTYPES, (layer.local_experts, width), layer.device)


def _check_rounding(layer: Description) -> None:
    format = layer.named_input_format
    if format is None:
        return
    for name in ("input_scale", "down_input_scale"):
        is_static = getattr(layer, name) is not None
        if is_static and not has_tensor_scale(format):
            raise MoEError(
                f"{name} was given, but input_format {format.name!r} has no static scale; "
                "expected fp8-tensor or nvfp4"
            )
        if not is_static and has_tensor_scale(format) and layer.options.batch_invariant:
            raise MoEError(
                f"input_format {format.name!r} without {name} takes its scale from the whole "
                f"batch, which batch_invariant forbids; give {name} or a per-token format"
            )
