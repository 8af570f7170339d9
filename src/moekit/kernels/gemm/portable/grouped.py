"""The grouped GEMM in plain Triton: any shape, strides and pair of formats, on any GPU.

Weights are the left operand, so that they stay in registers once decoded, and a tile can be as
narrow as 8 rows of activations. Large tiles that decode nothing mostly have the tokens on the left,
where a thread meets few of their scales and the output needs no transposing.
"""

import dataclasses
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moekit.kernels.decoders import global_scale, scale_after
from moekit.kernels.eviction import evict
from moekit.kernels.gemm.epilogue import activate
from moekit.kernels.gemm.portable.dequantize import missing_factor
from moekit.kernels.gemm.portable.mma import Mma, load_activations, mma_of, multiply, scale_at_end
from moekit.kernels.gemm.projection import Projection, input_weight, source_rows
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.kernels.permutation import Permutation, locate
from moekit.kernels.planes import column_in_planes
from moekit.kernels.quantize import quantize_groups

_MMA_K = 16  # the fewest columns of a `tl.dot`
_MOST_PROMOTED = 128  # rows of weights in an accumulator that needs a second one for its chunks


@dataclass(frozen=True)
class GemmPlan:
    mma: Mma
    tokens_left: bool
    rows: int  # of weights in an accumulator: the tile's `block_n`, or half of it
    out_planes: int  # that the next GEMM reads
    halves: bool  # whether a short tile runs with half the `block_m`
    read_once: bool  # whether the weights leave L2 first

    @property
    def token_axis(self) -> int:
        """Of the accumulators."""
        return 0 if self.tokens_left else 1


@triton.jit
def _along(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 1 - axis)


@triton.jit
def _channels(
    first: tl.tensor,
    width: tl.constexpr,
    axis: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An accumulator's places in a row of the output, their rows of weights, and which exist."""
    place = first + _along(tl.arange(0, plan.rows), axis)
    ragged: tl.constexpr = width % (tile.block_n * tile.blocks_per_program) != 0
    inside = place < width if ragged else tl.full(place.shape, True, tl.int1)
    return place, column_in_planes(place, width, plan.out_planes), inside


@triton.jit
def _accumulate(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    first: tl.tensor,
    chunk: tl.tensor,
    x: tl.tuple,
    scale: tl.tensor,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    layout: tl.constexpr = weights.layout
    mma: tl.constexpr = plan.mma
    if mma.promotes:
        _, row, inside = _channels(first, layout.rows, 1 - plan.token_axis, tile, plan)
        if plan.rows <= layout.group_rows and plan.out_planes == 1:
            row = first + tl.zeros([1, 1], tl.int32)  # one scale serves the block
            inside = row < layout.rows
        scale *= scale_after(weights, expert, row, inside, chunk * mma.span)
    _, row, inside = _channels(first, layout.rows, 0, tile, plan)
    return multiply(acc, weights, expert, row, inside, chunk, x, scale, plan.tokens_left, mma)


@triton.jit
def _write_block(
    up: tl.tensor,
    gate: tl.tensor,
    projection: Projection,
    out: Matrix,
    expert: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    mma: tl.constexpr = plan.mma
    width: tl.constexpr = projection.weights.layout.rows
    place, channel, inside = _channels(first, width, 1 - plan.token_axis, tile, plan)
    up = scale_at_end(up, projection.weights, expert, channel, inside, mma)
    if projection.gated:
        gate = scale_at_end(gate, projection.gate, expert, channel, inside, mma)
    values = activate(up, gate, projection, expert, channel, inside, factor)
    row = row.to(tl.int64)
    if out.layout.group_columns:
        values, scale = quantize_groups(tl.where(inside, values, 0.0))
        target = out.scale + row * out.layout.scale_strides[1] + first // plan.rows
        tl.store(target, scale, live & (first < width))
    tl.store(
        out.data + row * width + place, values, live & inside, eviction_policy=projection.eviction
    )


@triton.jit
def _write(
    up: tl.tensor,
    other: tl.tensor,
    projection: Projection,
    out: Matrix,
    expert: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    _write_block(up, other, projection, out, expert, first, row, live, factor, tile, plan)
    if plan.rows < tile.block_n:
        first += plan.rows
        _write_block(other, other, projection, out, expert, first, row, live, factor, tile, plan)


@triton.jit
def _run_tile(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: Matrix,
    where: tl.tuple,
    block_m: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    mma: tl.constexpr = plan.mma
    blocks: tl.constexpr = tile.blocks_per_program
    chunks: tl.constexpr = tile.block_k // mma.span
    steps: tl.constexpr = triton.cdiv(projection.weights.layout.columns, tile.block_k)
    expert, column, first_row, count = where
    lane = tl.arange(0, block_m)
    token = source_rows(projection, permutation, first_row + lane, lane < count)
    row, live = _along(first_row + lane, plan.token_axis), _along(lane < count, plan.token_axis)
    factor = input_weight(projection, permutation, row, live) * global_scale(source, 0)
    factor *= missing_factor(projection.weights, mma)
    if not mma.promotes:
        factor *= scale_after(source, 0, _along(token, plan.token_axis), live, 0)

    shape: tl.constexpr = (block_m, plan.rows) if plan.tokens_left else (plan.rows, block_m)
    up = tl.full(shape, 0.0, tl.float32)
    other = up  # the gate's accumulator, or that of the block's second half
    # One flat loop keeps the pipeline full across the blocks of a thin expert.
    for step in tl.range(0, blocks * steps, num_stages=tile.num_stages):
        first = (column * blocks + step // steps if blocks > 1 else column) * tile.block_n
        for offset in tl.static_range(chunks):
            chunk = (step % steps if blocks > 1 else step) * chunks + offset
            x = load_activations(source, token[:, None], lane[:, None] < count, chunk, True, mma)
            scale = 1.0
            if mma.promotes:
                scale = scale_after(
                    source, 0, _along(token, plan.token_axis), live, chunk * mma.span
                )
            up = _accumulate(up, projection.weights, expert, first, chunk, x, scale, tile, plan)
            if projection.gated or plan.rows < tile.block_n:
                start = first + tile.block_n - plan.rows
                other = _accumulate(
                    other, projection.gate, expert, start, chunk, x, scale, tile, plan
                )
        if blocks > 1:
            if step % steps == steps - 1:
                _write(up, other, projection, out, expert, first, row, live, factor, tile, plan)
                up = tl.full(shape, 0.0, tl.float32)
                other = up
    if blocks == 1:
        first = column * tile.block_n
        _write(up, other, projection, out, expert, first, row, live, factor, tile, plan)


@triton.jit
def _portable_gemm(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: Matrix,
    block_m: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    covered: tl.constexpr = tile.block_n * tile.blocks_per_program
    programs: tl.constexpr = triton.cdiv(projection.weights.layout.rows, covered)
    evict("first", plan.read_once)
    if projection.activation is not None:
        pdl_wait()
    where = locate(permutation, tl.program_id(0), programs, block_m)
    if projection.activation is None:
        pdl_wait()
    count = where[3]
    if count > (block_m // 2 if plan.halves else 0):
        _run_tile(source, projection, permutation, out, where, block_m, tile, plan)
    elif plan.halves:
        if count > 0:
            _run_tile(source, projection, permutation, out, where, block_m // 2, tile, plan)


def portable_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: Matrix,
    block_m: int,
    tile: Tile,
    dtype: torch.dtype,
    *,
    planes: tuple[int, int],
    read_once: bool,
) -> None:
    """`dtype` is the layer's. A gated tile takes `tile.block_n` of the gate and of up.

    `source` and `out` are stored in that many `planes`.
    """
    if tile.block_k < _MMA_K * planes[0]:
        tile = dataclasses.replace(tile, block_k=_MMA_K * planes[0])

    def plan() -> GemmPlan:
        mma = mma_of(source, projection.weights, dtype, tile.block_k, planes[0])
        gated = projection.gated.value
        # Gate and up share the right operand's loads, so that is better left to the tokens.
        suits = mma.dtype.primitive_bitwidth == 8 or not (mma.decodes or gated)
        # An epilogue that quantizes finds each token's scale along the second axis.
        tokens_left = (suits and block_m >= 64) or out.scale is not None
        is_split = mma.promotes and not gated and tile.block_n > _MOST_PROMOTED
        rows = tile.block_n // 2 if is_split else tile.block_n
        # Halving doubles the code, and only large tiles of 4-bit weights gain enough.
        halves = block_m >= 128 and planes[0] == 4
        return GemmPlan(mma, tokens_left, rows, planes[1], halves, read_once)

    columns = -(-out.data.shape[1] // (tile.block_n * tile.blocks_per_program))
    launcher.start(
        *(_portable_gemm, permutation.tiles.numel() // 4 * columns),
        *(source, projection, permutation, out, block_m, tile, launcher.keep(plan)),
        num_warps=tile.num_warps,
        launch_pdl=supports_pdl(out.data.device),
        # Which products are fused could differ between tiles, and batch invariance forbids that.
        enable_fp_fusion=False,
    )
