"""One rank's share of a layer's experts, and cutting it out of whole weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from moekit.attachments import overrides, share_hooks
from moekit.backends.interface import PROJECTIONS
from moekit.errors import MoEError
from moekit.experts import (
    Experts,
    description_of,
    held_description,
    own_weights,
    per_expert_buffers,
)
from moekit.formats.codec import Parts
from moekit.formats.tensors import QuantizedWeight, codec_of, parts_of, present, weight_from_parts
from moekit.formats.weights import COLUMNS, ROWS, Weight, alignment, shard

# The dimension of each projection that runs over the intermediate size.
_CUT = {"gate": ROWS, "up": ROWS, "down": COLUMNS}


@dataclass(frozen=True, kw_only=True)
class Share:
    """Neither `experts` nor `intermediate` is ever empty, so it always makes valid `Experts`.

    Static activation scales are not cut: each is the largest over all the layer's experts.

    Attributes:
        experts: the logical id in each local slot. Ids may repeat, and come in any order.
        intermediate: the rows of gate and up, and the columns of down.
        down_bias: whether this rank adds it. The layer drops one that it should not add.
        idle: there was nothing left for this rank, and what it holds is never run.
    """

    experts: tuple[int, ...]
    intermediate: slice
    whole_experts: int
    whole_intermediate: int
    down_bias: bool = True
    idle: bool = False


def cut_alignment(experts: Experts) -> int:
    """What a cut must start on to split no scale group, of the weights or of the activations."""
    layer = held_description(experts)
    inputs = layer.named_input_format
    group = 1 if inputs is None else inputs.group[1] or 1
    return math.lcm(alignment(layer.up, ROWS), alignment(layer.down, COLUMNS), group)


def cut_experts(
    experts: Experts,
    share: Share,
    device: torch.device,
    kind: type[Experts] = Experts,
    **changes: Any,
) -> Experts:
    """Copies, so that the whole weights can be freed. `changes` are arguments of `Experts`."""
    for method in ("forward", "routes"):
        if overrides(experts, Experts, method):
            raise MoEError(
                f"experts is a {type(experts).__name__} with a {method} of its own, which a share "
                "of its weights would lose; parallel and gpu_experts need plain Experts"
            )
    layer = description_of(experts)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return _select(tensor, share.experts, device)

    def cut(weight: Weight, dimension: int) -> Weight:
        weight = shard(weight, dimension, share.intermediate.start, share.intermediate.stop)
        if not isinstance(weight, QuantizedWeight):
            return copy(weight)
        parts = {name: copy(part) for name, part in present(parts_of(weight)).items()}
        return weight_from_parts(weight.format, Parts(**parts), weight.columns)

    arguments: dict[str, Any] = {
        "activation": layer.activation,
        "weight_on_input": layer.weight_on_input,
        "options": layer.options,
    }
    for name in ("input_scale", "down_input_scale"):
        if (scale := getattr(layer, name)) is not None:
            arguments[name] = scale.to(device, copy=True)
    for name in PROJECTIONS:
        if (weight := getattr(layer, name)) is not None:
            arguments[name] = cut(weight, _CUT[name])
        if (bias := getattr(layer, f"{name}_bias")) is not None:
            arguments[f"{name}_bias"] = copy(
                bias if name == "down" else bias[:, share.intermediate]
            )
    part = kind(**arguments | changes)
    share_hooks(experts, part)
    return own_weights(part)


def cut_update(experts: Experts, share: Share, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The part of the whole `tensor` that belongs in buffer `name`."""
    held = per_expert_buffers(experts).get(name)
    if held is None or not isinstance(tensor, torch.Tensor):
        return tensor
    whole, span = [share.whole_experts, *held.shape[1:]], [slice(None)] * held.dim()
    dimension, unit = _cut_of(experts, name)
    if unit is not None:
        whole[dimension] = -(-share.whole_intermediate // unit)
        start = share.intermediate.start // unit
        span[dimension] = slice(start, start + held.shape[dimension])
    if list(tensor.shape) != whole:
        # A share's shape does not say which experts or channels it holds.
        raise MoEError(f"{name} has shape {list(tensor.shape)}; expected the whole {whole}")
    return _select(tensor[tuple(span)], share.experts, tensor.device)


def _cut_of(experts: Experts, name: str) -> tuple[int, int | None]:
    """A buffer's intermediate dimension, and how many channels each entry spans, if it has one."""
    projection, _, part = name.partition("_")
    dimension, format = _CUT[projection], experts._formats[projection]
    if part == "bias":
        return -1, None if projection == "down" else 1
    if format is None:
        return dimension, 1
    if part == "weight":
        return dimension, codec_of(format).codes_per_byte if dimension == COLUMNS else 1
    return dimension, None if part == "global_scale" else format.group[dimension]


def _select(tensor: torch.Tensor, ids: tuple[int, ...], device: torch.device) -> torch.Tensor:
    # An expert at a time, so that no second copy is made on the source's device.
    chosen = torch.empty(len(ids), *tensor.shape[1:], dtype=tensor.dtype, device=device)
    for slot, expert in enumerate(ids):
        chosen[slot].copy_(tensor[expert].detach())
    return chosen
