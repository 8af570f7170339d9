"""The grouped GEMM on block-scaled tensor cores: codes and scales go to the MMA as they are stored.

Weights are the left operand, as sm_100's instruction needs 128 rows on that side. Where a GPU has
no such instruction, Triton gives the same values through bf16.
"""

import torch
import triton
import triton.language as tl

from moekit.kernels.decoders import address, global_scale
from moekit.kernels.gemm.epilogue import epilogue
from moekit.kernels.gemm.projection import Projection, input_weight, source_rows
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.kernels.permutation import Permutation, locate


@triton.jit
def _load(
    matrix: Matrix,
    part: tl.constexpr,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    block_k: tl.constexpr,
) -> tl.tensor:
    """The "data" or "scale" of `block_k` columns of `[rows, 1]` rows. Zeros pad it."""
    layout: tl.constexpr = matrix.layout
    columns: tl.constexpr = layout.group_columns if part == "scale" else 1 + layout.nibbles
    place = step * (block_k // columns) + tl.arange(0, block_k // columns)[None, :]
    inside = live & (place < layout.columns // columns) if layout.columns % block_k else live
    values = tl.load(address(matrix, part, expert, row, place), inside, 0.0)
    if part == "scale" and layout.scale_type == "e4m3":  # as bytes, they would be exponents
        values = values.to(tl.float8e4nv, bitcast=True)
    return values


@triton.jit
def _multiply(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    channel: tl.tensor,
    step: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    x_element: tl.constexpr,
    block_k: tl.constexpr,
) -> tl.tensor:
    inside = channel < weights.layout.rows
    data = _load(weights, "data", expert, channel, inside, step, block_k)
    scale = _load(weights, "scale", expert, channel, inside, step, block_k)
    return tl.dot_scaled(data, scale, weights.layout.element, x, x_scale, x_element, acc)


@triton.jit
def _block_scaled_gemm(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: tl.tensor,
    block_m: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    width: tl.constexpr = projection.weights.layout.rows
    block_k: tl.constexpr = tile.block_k
    element: tl.constexpr = source.layout.element
    pdl_wait()
    expert, column, first, count = locate(
        permutation, tl.program_id(0), triton.cdiv(width, tile.block_n), block_m
    )
    if count == 0:
        return
    lane = tl.arange(0, block_m)
    row, live = first + lane, lane < count
    token = source_rows(projection, permutation, row, live)[:, None]
    channel = column * tile.block_n + tl.arange(0, tile.block_n)[:, None]

    up = tl.full([tile.block_n, block_m], 0.0, tl.float32)
    gate = up
    for step in range(triton.cdiv(projection.weights.layout.columns, block_k)):
        x = _load(source, "data", 0, token, live[:, None], step, block_k).T
        scale = _load(source, "scale", 0, token, live[:, None], step, block_k)
        up = _multiply(up, projection.weights, expert, channel, step, x, scale, element, block_k)
        if projection.gated:
            gate = _multiply(
                gate, projection.gate, expert, channel, step, x, scale, element, block_k
            )
    factor = input_weight(projection, permutation, row[None, :], live[None, :])
    factor *= global_scale(source, 0)
    out += row[None, :].to(tl.int64) * width
    epilogue(up, gate, projection, expert, channel, factor, out, live[None, :])


def block_scaled_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: torch.Tensor,
    block_m: int,
    tile: Tile,
) -> None:
    """A gated tile takes `tile.block_n` of the gate and of up."""
    columns = -(-out.shape[1] // tile.block_n)
    launcher.start(
        *(_block_scaled_gemm, permutation.tiles.numel() // 4 * columns),
        *(source, projection, permutation, out, block_m, tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=supports_pdl(out.device),
    )
