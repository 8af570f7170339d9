"""The grouped GEMM in plain Triton: any shape, strides and pair of formats, on any GPU.

Weights are the left operand, so that a tile can be as narrow as 8 rows of activations.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moekit.kernels.decoders import global_scale, load_tile, scale_after
from moekit.kernels.eviction import evict
from moekit.kernels.gemm.epilogue import epilogue
from moekit.kernels.gemm.projection import Projection, input_weight, source_rows
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.kernels.permutation import Permutation, locate

_FLOATS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Mma:
    """How two tiles are multiplied on the tensor cores."""

    dtype: tl.dtype
    precision: str
    span: int  # columns at a time, which share their `scale_after`
    whole: bool  # whether the columns fill their last stage
    read_once: bool  # whether the weights leave L2 first


@triton.jit
def _multiply(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    plain: tl.constexpr,
    mma: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(weights, expert, channel, live, start, mma.span, mma.whole, mma.dtype)
    if plain:
        acc = tl.dot(tile, x, acc, input_precision=mma.precision)
    else:
        part = tl.dot(tile, x, input_precision=mma.precision).to(tl.float32)
        acc += part * (scale_after(weights, expert, channel, live, start) * x_scale)
    return acc


@triton.jit
def _portable_gemm(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: tl.tensor,
    block_m: tl.constexpr,
    tile: tl.constexpr,
    mma: tl.constexpr,
) -> None:
    width: tl.constexpr = projection.weights.layout.rows
    steps: tl.constexpr = triton.cdiv(projection.weights.layout.columns, tile.block_k)
    span: tl.constexpr = mma.span
    block_k: tl.constexpr = tile.block_k
    covered: tl.constexpr = tile.block_n * tile.blocks_per_program
    plain: tl.constexpr = (
        projection.weights.layout.element == "float" and source.layout.element == "float"
    )
    evict("first", mma.read_once)
    if projection.activation is not None:
        pdl_wait()
    expert, column, first, count = locate(
        permutation, tl.program_id(0), triton.cdiv(width, covered), block_m
    )
    if projection.activation is None:
        pdl_wait()
    if count == 0:
        return
    lane = tl.arange(0, block_m)
    row, live = first + lane, lane < count
    token = source_rows(projection, permutation, row, live)
    factor = input_weight(projection, permutation, row[None, :], live[None, :]) * global_scale(
        source, 0
    )
    out += row[None, :].to(tl.int64) * width
    channels = column * covered + tl.arange(0, tile.block_n)[:, None]
    # Scaling each MMA's result, if only by this 1, makes Triton wait for it. Otherwise ptxas may
    # decode the next weights into registers that a pending WGMMA still reads.
    one = (count > 0).to(tl.float32)

    up = tl.full([tile.block_n, block_m], 0.0, tl.float32)
    gate = up
    # One flat loop keeps the pipeline full across the blocks of a thin expert.
    for step in tl.range(0, tile.blocks_per_program * steps, num_stages=tile.num_stages):
        channel = (
            channels + step // steps * tile.block_n if tile.blocks_per_program > 1 else channels
        )
        inside = channel < width if width % covered else tl.full(channel.shape, True, tl.int1)
        for offset in tl.static_range(0, block_k, span):
            start = (step % steps if tile.blocks_per_program > 1 else step) * block_k + offset
            x = load_tile(
                source, 0, token[:, None], live[:, None], start, span, mma.whole, mma.dtype
            ).T
            scale = scale_after(source, 0, token[None, :], live[None, :], start) * one
            up = _multiply(
                up, projection.weights, expert, channel, inside, start, x, scale, plain, mma
            )
            if projection.gated:
                gate = _multiply(
                    gate, projection.gate, expert, channel, inside, start, x, scale, plain, mma
                )
        if tile.blocks_per_program > 1:
            if step % steps == steps - 1:
                epilogue(up, gate, projection, expert, channel, factor, out, live[None, :])
                up = tl.full([tile.block_n, block_m], 0.0, tl.float32)
                gate = up
    if tile.blocks_per_program == 1:
        epilogue(up, gate, projection, expert, channels, factor, out, live[None, :])


def _mma_of(
    source: Matrix, weights: Matrix, dtype: torch.dtype, block_k: int, read_once: bool
) -> Mma:
    layouts = (source.layout.value, weights.layout.value)
    after = [layout for layout in layouts if layout.scaled_after]
    span = min(layout.group_columns or block_k for layout in after) if after else block_k
    operand, precision = _FLOATS[dtype], "ieee"
    if len(after) == 2 and source.data.dtype == weights.data.dtype != torch.uint8:
        operand = tl.int8 if source.data.dtype == torch.int8 else tl.float8e4nv
    elif dtype == torch.float16 and any(layout.scale_type == "ue8m0" for layout in layouts):
        # TF32 has the range of these scales and the precision of fp16.
        operand, precision = tl.float32, "tf32"
    whole = layouts[1].columns % block_k == 0
    return Mma(operand, precision, min(span, block_k), whole, read_once)


def portable_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: torch.Tensor,
    block_m: int,
    tile: Tile,
    dtype: torch.dtype,
    *,
    read_once: bool,
) -> None:
    """`dtype` is the layer's. A gated tile takes `tile.block_n` of the gate and of up."""
    columns = -(-out.shape[1] // (tile.block_n * tile.blocks_per_program))
    mma = launcher.keep(lambda: _mma_of(source, projection.weights, dtype, tile.block_k, read_once))
    launcher.start(
        *(_portable_gemm, permutation.tiles.numel() // 4 * columns),
        *(source, projection, permutation, out, block_m, tile, mma),
        num_warps=tile.num_warps,
        launch_pdl=supports_pdl(out.device),
    )
