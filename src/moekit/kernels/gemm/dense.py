"""The dense projections around the experts for a few tokens, as two launches of GEMVs.

    x ─ `_before`: logits, shared gate, shared up ─ the routed experts ─ `_after`: shared down, add

A program holds some whole rows of a weight for one token, so all its loads are in flight at once.
`_after` depends on the routed experts only for its add, and under PDL does the rest beside them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels.activation import curve, gated, sigmoid
from moekit.kernels.decoders import add_bias, global_scale, load_tile, scale_after, scale_groups
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait, prefetch, supports_pdl

ABSENT = Matrix(None, None, None, None, None, None)


@dataclass(frozen=True)
class DenseTile:
    block_n: int  # weight rows a program; gate and up have half of them each
    block_k: int  # at least K
    num_warps: int


class DenseMatrices(NamedTuple):
    """Each is a stack of one, or `ABSENT`."""

    router: Any
    shared_gate: Any
    gate: Any
    up: Any
    down: Any
    activation: Any  # constexpr


@triton.jit
def _prefetch_part(matrix: Matrix, part: tl.tensor, parts: tl.constexpr) -> None:
    """An address in each cache line of some rows."""
    layout: tl.constexpr = matrix.layout
    line: tl.constexpr = 1024 // matrix.data.dtype.element_ty.primitive_bitwidth
    last: tl.constexpr = (layout.columns - 1) // (2 if layout.nibbles else 1)
    rows: tl.constexpr = triton.next_power_of_2(triton.cdiv(layout.rows, parts))
    row = tl.minimum(part * rows + tl.arange(0, rows), layout.rows - 1)[:, None].to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(last // line + 1))[None, :].to(tl.int64) * line
    prefetch(matrix.data + row * layout.strides[1] + tl.minimum(column, last) * layout.strides[2])


@triton.jit
def _load_row(
    x: tl.tensor, size: tl.constexpr, block_k: tl.constexpr, cache: tl.constexpr
) -> tl.tensor:
    """This program's token, as `[1, block_k]`."""
    k = tl.arange(0, block_k)[None, :]
    return tl.load(x + tl.program_id(1) * size + k, k < size, 0.0, cache_modifier=cache)


@triton.jit
def _products(matrix: Matrix, row: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`matrix[row] * x` in fp32, with the scales that change along K."""
    layout: tl.constexpr = matrix.layout
    block_k: tl.constexpr = x.shape[1]
    zero, row = tl.full([], 0, tl.int32), row[:, None]
    whole: tl.constexpr = layout.columns == block_k
    live = row < layout.rows
    products = load_tile(matrix, zero, row, live, zero, block_k, whole, tl.float32) * x.to(
        tl.float32
    )
    return scale_groups(products, matrix, row, zero)


@triton.jit
def _epilogue(acc: tl.tensor, matrix: Matrix, row: tl.tensor) -> tl.tensor:
    zero, live = tl.full([], 0, tl.int32), row < matrix.layout.rows
    if not matrix.layout.group_columns:
        acc *= scale_after(matrix, zero, row, live, 0)
    return add_bias(acc * global_scale(matrix, zero), matrix, zero, row, live)


@triton.jit
def _gemv(matrix: Matrix, row: tl.tensor, x: tl.tensor) -> tl.tensor:
    return _epilogue(tl.sum(_products(matrix, row, x), 1), matrix, row)


@triton.jit
def _project(
    x: tl.tensor, matrix: Matrix, out: tl.tensor, block: tl.tensor, tile: tl.constexpr
) -> None:
    """As `torch.nn.Linear` does it, in the weight's dtype."""
    size_n: tl.constexpr = matrix.layout.rows
    pdl_wait()
    row = block * tile.block_n + tl.arange(0, tile.block_n)
    token = _load_row(x, matrix.layout.columns, tile.block_k, "").to(matrix.data.dtype.element_ty)
    tl.store(out + tl.program_id(1) * size_n + row, _gemv(matrix, row, token), row < size_n)


@triton.jit
def _shared_up(
    x: tl.tensor, dense: DenseMatrices, hidden: tl.tensor, block: tl.tensor, tile: tl.constexpr
) -> None:
    size_n: tl.constexpr = dense.up.layout.rows
    block_n: tl.constexpr = tile.block_n if dense.gate.data is None else tile.block_n // 2
    pdl_wait()
    row = block * block_n + tl.arange(0, block_n)
    token = _load_row(x, dense.up.layout.columns, tile.block_k, "")
    if dense.gate.data is None:
        up = curve(_gemv(dense.up, row, token), dense.activation)
    else:
        # One reduction for both, or the loads of the second would wait behind the first's barrier.
        both = tl.join(_products(dense.gate, row, token), _products(dense.up, row, token))
        gate, up = tl.sum(both, 1).split()
        gate, up = _epilogue(gate, dense.gate, row), _epilogue(up, dense.up, row)
        up = gated(gate, up, dense.activation)
    tl.store(hidden + tl.program_id(1) * size_n + row, up, row < size_n)


@triton.jit
def _before(
    x: tl.tensor,
    dense: DenseMatrices,
    logits: tl.tensor | None,
    hidden: tl.tensor | None,
    gate_logit: tl.tensor | None,
    router_blocks: tl.constexpr,
    shared_blocks: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if block < router_blocks:
        if logits is not None:
            _project(x, dense.router, logits, block, tile)
    elif block < router_blocks + shared_blocks:
        if hidden is not None:
            _shared_up(x, dense, hidden, block - router_blocks, tile)
            # Memory is idle while the next kernel works out the routing.
            if tl.program_id(1) == 0:
                _prefetch_part(dense.down, block - router_blocks, shared_blocks)
    elif gate_logit is not None:
        _project(x, dense.shared_gate, gate_logit, block * 0, tile)


@triton.jit
def _after(
    hidden: tl.tensor,
    gate_logit: tl.tensor | None,
    down: Matrix,
    routed: tl.tensor,
    tile: tl.constexpr,
) -> None:
    size_n: tl.constexpr = down.layout.rows
    row = tl.program_id(0) * tile.block_n + tl.arange(0, tile.block_n)
    shared = _gemv(down, row, _load_row(hidden, down.layout.columns, tile.block_k, ".cg"))
    if gate_logit is not None:
        shared *= sigmoid(tl.load(gate_logit + tl.program_id(1), cache_modifier=".cg"))
    pdl_wait()
    out = routed + tl.program_id(1) * size_n + row
    tl.store(out, tl.load(out, row < size_n).to(tl.float32) + shared, row < size_n)


class SharedHidden(NamedTuple):
    """What passes from the first launch to the second."""

    hidden: torch.Tensor
    gate_logit: torch.Tensor | None


class DenseLaunches:
    """One layer's two launches, for activations of one dtype."""

    def __init__(
        self, launcher: Launcher, dense: DenseMatrices, before: DenseTile, after: DenseTile | None
    ) -> None:
        self._dense, self._before, self._after = dense, before, after
        self._launcher = launcher
        self._experts, self._intermediate, gates, self._hidden = (
            0 if one.data is None else one.layout.value.rows
            for one in (dense.router, dense.up, dense.shared_gate, dense.down)
        )
        outputs = before.block_n if dense.gate.data is None else before.block_n // 2
        self._blocks = (-(-self._experts // before.block_n), -(-self._intermediate // outputs))
        self._programs = sum(self._blocks) + gates

    def before(self, x: torch.Tensor) -> tuple[torch.Tensor | None, SharedHidden | None]:
        """The logits, and the shared expert's first half. `x` is `dense`."""
        dense, tokens = self._dense, x.shape[0]
        logits = dense.router.data.new_empty(tokens, self._experts) if self._experts else None
        hidden = x.new_empty(tokens, self._intermediate) if self._intermediate else None
        gate_logit = None
        if dense.shared_gate.data is not None:
            gate_logit = x.new_empty(tokens, dtype=torch.float32)
        self._launcher.start(
            *(_before, (self._programs, tokens)),
            *(x, dense, logits, hidden, gate_logit, *self._blocks, self._before),
            num_warps=self._before.num_warps,
            launch_pdl=supports_pdl(x.device),
        )
        return logits, None if hidden is None else SharedHidden(hidden, gate_logit)

    def after(self, shared: SharedHidden, routed: torch.Tensor) -> None:
        """Add the shared expert to `routed`, which is `dense`.

        Some kernel that waits before it lets the next one start must have run since `before`.
        """
        assert self._after is not None
        self._launcher.start(
            *(_after, (-(-self._hidden // self._after.block_n), routed.shape[0])),
            *(*shared, self._dense.down, routed, self._after),
            num_warps=self._after.num_warps,
            launch_pdl=supports_pdl(routed.device),
        )
