"""The grouped GEMM in plain Triton: any shape, strides and pair of formats, on any card.

Weights are the left operand, so that a tile can be as narrow as 8 tokens.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, global_scale, load_tile, scale_after
from moekit.kernels.eviction import evict, is_read_once
from moekit.kernels.launching import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.overlap import await_previous, overlaps
from moekit.kernels.plan import Plan, locate
from moekit.kernels.projection import Projection, input_weight, source_rows
from moekit.kernels.tile import Tile

_FLOATS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Product:
    """How two tiles are multiplied."""

    dtype: tl.dtype
    precision: str
    span: int  # columns at a time, which share their `scale_after`
    whole: bool  # whether the columns fill their last stage
    read_once: bool


@triton.jit
def _multiply(
    total: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    plain: tl.constexpr,
    product: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(
        weights, expert, channel, live, start, product.span, product.whole, product.dtype
    )
    if plain:
        total = tl.dot(tile, x, total, input_precision=product.precision)
    else:
        part = tl.dot(tile, x, input_precision=product.precision).to(tl.float32)
        total += part * (scale_after(weights, expert, channel, live, start) * x_scale)
    return total


@triton.jit
def _finish(
    up: tl.tensor,
    gate: tl.tensor,
    projection: Projection,
    expert: tl.tensor,
    channel: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
) -> None:
    inside = channel < projection.weights.layout.rows
    up *= factor * global_scale(projection.weights, expert)
    up = add_bias(up, projection.weights, expert, channel, inside)
    if projection.gated:
        gate *= factor * global_scale(projection.gate, expert)
        gate = add_bias(gate, projection.gate, expert, channel, inside)
        up = gated(gate, up, projection.activation)
    elif projection.activation is not None:
        up = curve(up, projection.activation)
    tl.store(out + channel, up, live & inside)


@triton.jit
def _portable_gemm(
    source: Matrix,
    projection: Projection,
    plan: Plan,
    out: tl.tensor,
    tokens: tl.constexpr,
    tile: tl.constexpr,
    product: tl.constexpr,
) -> None:
    width: tl.constexpr = projection.weights.layout.rows
    steps: tl.constexpr = triton.cdiv(projection.weights.layout.columns, tile.depth)
    span: tl.constexpr = product.span
    depth: tl.constexpr = tile.depth
    covered: tl.constexpr = tile.rows * tile.blocks
    plain: tl.constexpr = (
        projection.weights.layout.element == "float" and source.layout.element == "float"
    )
    evict("first", product.read_once)
    if projection.activation is not None:
        await_previous()
    expert, column, first, count = locate(
        plan, tl.program_id(0), triton.cdiv(width, covered), tokens
    )
    if projection.activation is None:
        await_previous()
    if count == 0:
        return
    lane = tl.arange(0, tokens)
    row, live = first + lane, lane < count
    token = source_rows(projection, plan, row, live)
    factor = input_weight(projection, plan, row[None, :], live[None, :]) * global_scale(source, 0)
    out += row[None, :].to(tl.int64) * width
    channels = column * covered + tl.arange(0, tile.rows)[:, None]
    # Scaling each product, if only by this 1, makes Triton wait for it. Otherwise ptxas may decode
    # the next weights into registers that a pending WGMMA still reads.
    one = (count > 0).to(tl.float32)

    up = tl.full([tile.rows, tokens], 0.0, tl.float32)
    gate = up
    # One flat loop keeps the pipeline full across the blocks of a thin expert.
    for step in tl.range(0, tile.blocks * steps, num_stages=tile.stages):
        channel = channels + step // steps * tile.rows if tile.blocks > 1 else channels
        inside = channel < width if width % covered else tl.full(channel.shape, True, tl.int1)
        for offset in tl.static_range(0, depth, span):
            start = (step % steps if tile.blocks > 1 else step) * depth + offset
            x = load_tile(
                source, 0, token[:, None], live[:, None], start, span, product.whole, product.dtype
            ).T
            scale = scale_after(source, 0, token[None, :], live[None, :], start) * one
            up = _multiply(
                up, projection.weights, expert, channel, inside, start, x, scale, plain, product
            )
            if projection.gated:
                gate = _multiply(
                    gate, projection.gate, expert, channel, inside, start, x, scale, plain, product
                )
        if tile.blocks > 1:
            if step % steps == steps - 1:
                _finish(up, gate, projection, expert, channel, factor, out, live[None, :])
                up = tl.full([tile.rows, tokens], 0.0, tl.float32)
                gate = up
    if tile.blocks == 1:
        _finish(up, gate, projection, expert, channels, factor, out, live[None, :])


def _product(
    source: Matrix, weights: Matrix, dtype: torch.dtype, depth: int, tokens: int
) -> Product:
    layouts = (source.layout.value, weights.layout.value)
    after = [layout for layout in layouts if layout.scaled_after]
    span = min(layout.group_columns or depth for layout in after) if after else depth
    operand, precision = _FLOATS[dtype], "ieee"
    if len(after) == 2 and source.data.dtype == weights.data.dtype != torch.uint8:
        operand = tl.int8 if source.data.dtype == torch.int8 else tl.float8e4nv
    elif dtype == torch.float16 and any(layout.scale_type == "ue8m0" for layout in layouts):
        # TF32 has the range of these scales and the precision of fp16.
        operand, precision = tl.float32, "tf32"
    whole = layouts[1].columns % depth == 0
    return Product(operand, precision, min(span, depth), whole, is_read_once(weights, tokens))


def portable_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    plan: Plan,
    out: torch.Tensor,
    tokens: int,
    tile: Tile,
    dtype: torch.dtype,
) -> None:
    """`dtype` is the layer's. A gated tile takes `tile.rows` of the gate and of up."""
    columns = -(-out.shape[1] // (tile.rows * tile.blocks))
    product = launcher.keep(lambda: _product(source, projection.weights, dtype, tile.depth, tokens))
    launcher.start(
        *(_portable_gemm, plan.tiles.numel() // 4 * columns),
        *(source, projection, plan, out, tokens, tile, product),
        num_warps=tile.warps,
        launch_pdl=overlaps(out.device),
    )
