"""Gate and up as views of one fused weight: its two halves, or its alternate rows."""

from typing import TypeVar, cast

import torch

from moekit.errors import MoEError
from moekit.formats.tensors import parts_of, weight_from_parts
from moekit.formats.weights import ROWS, Weight, alignment, shard

Fused = TypeVar("Fused", bound=Weight)


def gate_up_rows(intermediate: int, *, interleaved: bool) -> tuple[slice, slice]:
    """Gate's rows of the fused weight or bias, and up's."""
    if interleaved:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(0, intermediate), slice(intermediate, 2 * intermediate)


def take_rows(fused: Weight, rows: slice) -> Weight:
    """A view of one of `gate_up_rows`. No block of scales may hold rows of both."""
    if isinstance(fused, torch.Tensor):
        return fused[:, rows]
    if rows.step is None:
        return shard(fused, ROWS, rows.start, rows.stop)
    if alignment(fused, ROWS) > 1:
        raise MoEError(f"gate and up are interleaved {fused.format}; expected them as halves")
    parts = parts_of(fused)._replace(data=fused.data[:, rows])
    if fused.format.group[0] == 1:
        zero_point = None if parts.zero_point is None else parts.zero_point[:, rows]
        parts = parts._replace(scale=parts.scale[:, rows], zero_point=zero_point)
    return weight_from_parts(fused.format, parts, fused.columns)


def split_gate_up(fused: Fused, *, interleaved: bool = False) -> tuple[Fused, Fused]:
    """Views of a weight, a bias or an output, whose second dimension holds both."""
    gate, up = gate_up_rows(fused.shape[1] // 2, interleaved=interleaved)
    return cast(tuple[Fused, Fused], (take_rows(fused, gate), take_rows(fused, up)))


def join_gate_up(gate: Weight | None, up: Weight) -> tuple[torch.Tensor, bool] | None:
    """The tensor that both are views of, if there is one, and whether they are interleaved."""
    if not isinstance(gate, torch.Tensor) or not isinstance(up, torch.Tensor):
        return None
    if gate.untyped_storage() is not up.untyped_storage() or gate.stride() != up.stride():
        return None
    experts, rows, columns = gate.shape
    shape, offset = (experts, 2 * rows, columns), up.storage_offset() - gate.storage_offset()
    if offset == rows * gate.stride(1):
        return gate.as_strided(shape, gate.stride()), False
    if 2 * offset == gate.stride(1):
        return gate.as_strided(shape, (gate.stride(0), offset, gate.stride(2))), True
    return None
