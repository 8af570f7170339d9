"""The steps between a shared expert's cuBLAS GEMMs, each as one launch."""

import torch
import triton
import triton.language as tl

from moekit.activation import Activation
from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import global_scale, load_tile, scale_after, scale_groups
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait, supports_pdl

_BLOCK, _BLOCK_N, _BLOCK_K = 1024, 16, 256


@triton.jit(do_not_specialize=["rows"])
def _activate(
    gate: tl.tensor | None,
    up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    rule: tl.constexpr,
    block: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    live = place < rows.to(tl.int64) * width
    pdl_wait()
    values = tl.load(up + place, live).to(tl.float32)
    if gate is None:
        values = curve(values, rule)
    else:
        values = gated(tl.load(gate + place, live).to(tl.float32), values, rule)
    tl.store(out + place, values, live)


def activate(
    launcher: Launcher, rule: Activation, gate: torch.Tensor | None, up: torch.Tensor
) -> torch.Tensor:
    """In fp32, for `dense` tensors of `[rows, width]`. The result has their dtype."""
    out = torch.empty_like(up)
    arguments = (gate, up, out, *up.shape, rule, _BLOCK)
    launcher.start(
        _activate, -(-up.numel() // _BLOCK), *arguments, launch_pdl=supports_pdl(up.device)
    )
    return out


@triton.jit
def _dequantize(
    matrix: Matrix, out: tl.tensor, block_n: tl.constexpr, block_k: tl.constexpr
) -> None:
    layout: tl.constexpr = matrix.layout
    row = tl.program_id(0) * block_n + tl.arange(0, block_n)[:, None]
    zero, live, start = tl.full([], 0, tl.int32), row < layout.rows, tl.program_id(1) * block_k
    pdl_wait()
    whole: tl.constexpr = layout.columns % block_k == 0
    values = load_tile(matrix, zero, row, live, start, block_k, whole, tl.float32)
    values = scale_groups(values, matrix, row, start) * global_scale(matrix, zero)
    if not layout.group_columns:
        values *= scale_after(matrix, zero, row, live, 0)
    column = start + tl.arange(0, block_k)[None, :]
    tl.store(
        out + row.to(tl.int64) * layout.columns + column, values, live & (column < layout.columns)
    )


def dequantize(launcher: Launcher, matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """`[rows, columns]` values of a stack of one."""
    layout = matrix.layout.value
    out = matrix.data.new_empty(layout.rows, layout.columns, dtype=dtype)
    grid = (-(-layout.rows // _BLOCK_N), -(-layout.columns // _BLOCK_K))
    arguments = (matrix, out, _BLOCK_N, _BLOCK_K)
    launcher.start(_dequantize, grid, *arguments, launch_pdl=supports_pdl(out.device))
    return out
