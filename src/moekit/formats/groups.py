"""Arithmetic on the groups of a `[..., rows, columns]` matrix. A last group may be short."""

import torch
from torch.nn import functional

from moekit.formats.format import Group


def count_groups(group: Group, rows: int, columns: int) -> tuple[int, int]:
    height, width = group
    return -(-rows // height) if height else 1, -(-columns // width) if width else 1


def group_max(values: torch.Tensor, group: Group) -> torch.Tensor:
    """Each group's largest value, or zero if that is larger."""
    *batch, rows, columns = values.shape
    down, across = count_groups(group, rows, columns)
    height, width = group[0] or max(rows, 1), group[1] or max(columns, 1)
    if (down * height, across * width) != (rows, columns):
        values = functional.pad(values, (0, across * width - columns, 0, down * height - rows))
    return values.reshape(*batch, down, height, across, width).amax((-3, -1)).clamp(min=0)


def spread(per_group: torch.Tensor, group: Group, shape: tuple[int, ...]) -> torch.Tensor:
    """One value a group, repeated so that it broadcasts against a matrix of `shape`."""
    for dimension, size in zip((-2, -1), group, strict=True):
        if size not in (None, 1) and per_group.shape[dimension] > 1:
            repeated = per_group.repeat_interleave(size, dimension)
            per_group = repeated.narrow(dimension, 0, shape[dimension])
    return per_group


def multiply_in_place(values: torch.Tensor, per_group: torch.Tensor, group: Group) -> torch.Tensor:
    height, width = group
    if width and values.shape[-1] % width == 0:
        # Broadcasting along a group avoids a second matrix the size of `values`.
        per_row = spread(per_group, (height, None), values.shape)
        values.unflatten(-1, (values.shape[-1] // width, width)).mul_(per_row[..., None])
        return values
    return values.mul_(spread(per_group, group, values.shape))


def divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """CUDA multiplies by a Python number's reciprocal, which can differ in the last bit."""
    return values / values.new_full((), divisor)
