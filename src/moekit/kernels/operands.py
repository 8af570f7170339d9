"""The records that kernels take: tensors, each with the facts that a kernel is compiled for.

Inside a kernel, Triton 3.6 can pass such a record on and read its fields, but cannot assign it to
a name, return it or compare it with None.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from moekit.formats.tensors import QuantizedRows, QuantizedWeight

Strides = tuple[int, ...]


@dataclass(frozen=True)
class MatrixLayout:
    """How a stack of matrices is stored. Strides are in elements, by expert, row and column."""

    rows: int  # 0 for activations, whose count is not compiled in
    columns: int
    strides: Strides
    element: str = "float"
    scale_type: str = ""
    group_rows: int = 0  # that share a scale; 0 is all of them
    group_columns: int = 0
    scale_strides: Strides = ()
    zero_strides: Strides = ()
    bias_strides: Strides = ()
    global_stride: int = 0

    @property
    def nibbles(self) -> bool:
        return self.element in ("e2m1", "int4")

    @property
    def has_zero_points(self) -> bool:
        return bool(self.zero_strides)

    @property
    def scaled_before(self) -> bool:
        """Whether scales multiply the codes, which is exact for all but INT4's."""
        return self.nibbles or self.scale_type == "ue8m0"

    @property
    def scaled_after(self) -> bool:
        """Whether scales multiply the fp32 accumulators, as 16 bits cannot hold them."""
        return self.element != "float" and not self.scaled_before


class Matrix(NamedTuple):
    """Every expert's weights for one projection, or rows of activations as a stack of one."""

    data: Any
    scale: Any
    global_scale: Any
    zero_point: Any
    bias: Any
    layout: Any  # a constexpr MatrixLayout


def as_matrix(
    values: torch.Tensor | QuantizedWeight | QuantizedRows,
    bias: torch.Tensor | None = None,
    *,
    fp8_type: bool = True,
) -> Matrix:
    """Views only. Without `fp8_type`, for GPUs that lack it, E4M3 data goes as bytes."""
    *stack, rows, columns = values.shape
    if not stack and isinstance(values, torch.Tensor):
        return Matrix(values, None, None, None, None, _plain_rows(columns))
    rows = rows if stack else 0
    bias_strides = () if bias is None else bias.stride()
    if isinstance(values, torch.Tensor):
        layout = MatrixLayout(rows, columns, _strides(values), bias_strides=bias_strides)
        return Matrix(values, None, None, None, bias, tl.constexpr(layout))
    format, data, scale = values.format, values.data, values.scale
    overall, zero_point = values.global_scale, getattr(values, "zero_point", None)
    layout = MatrixLayout(
        rows,
        columns,
        _strides(data),
        format.element,
        "float" if format.name.startswith("fp8") else format.scale_type,
        format.group[0] or 0,
        format.group[1] or 0,
        _strides(scale),
        () if zero_point is None else _strides(zero_point),
        bias_strides,
        overall.stride(0) if overall is not None and stack else 0,
    )
    if format.element == "e4m3" and not fp8_type:
        data = data.view(torch.uint8)
    if scale.element_size() == 1:
        scale = scale.view(torch.uint8)
    return Matrix(data, scale, overall, zero_point, bias, tl.constexpr(layout))


@functools.cache
def _plain_rows(columns: int) -> tl.constexpr:
    """Kept, as every call needs it."""
    return tl.constexpr(MatrixLayout(0, columns, (0, columns, 1)))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned, so that no caller's strides or offset compile another kernel."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _strides(tensor: torch.Tensor) -> Strides:
    if tensor.dim() == 3:
        return tensor.stride()
    # Activations are contiguous, but PyTorch reports any stride for a dimension of one.
    return (0, tensor.shape[1], 1)
