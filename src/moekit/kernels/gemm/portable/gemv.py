"""The experts for a token or a few, in plain Triton: two launches, and no permutation.

An MMA has at least eight columns of activations, and a route needs one. So the columns are lanes
that split the work: in the up GEMV they take chunks of K in turn, and in the down GEMV the token's
routes too. Each row of the weights' tile belongs to one lane, and only that lane's sum is kept.
"""

import dataclasses
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moekit.kernels.decoders import add_bias, global_scale, scale_after
from moekit.kernels.eviction import evict
from moekit.kernels.gemm.epilogue import activate
from moekit.kernels.gemm.portable.dequantize import missing_factor
from moekit.kernels.gemm.portable.mma import Mma, load_activations, mma_of, multiply, scale_at_end
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix, as_matrix
from moekit.kernels.pdl import pdl_wait, pdl_wait_and_hold, supports_pdl
from moekit.kernels.permutation import Routes, local_expert
from moekit.kernels.planes import column_in_planes

_LANES = 8  # or the power of two that holds a token's routes


@dataclass(frozen=True)
class GemvPlan:
    mma: Mma
    lanes: int
    splits: int  # the lanes that share a route's K
    out_planes: int
    read_once: bool  # whether the weights leave L2 first


@triton.jit
def _accumulate(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    chunk: tl.tensor,
    x: tl.tuple,
    mma: tl.constexpr,
) -> tl.tensor:
    scale = scale_after(weights, expert, row, live, chunk * mma.span) if mma.promotes else 1.0
    return multiply(acc, weights, expert, row, live, chunk, x, scale, False, mma)


@triton.jit
def _own_lanes(acc: tl.tensor) -> tl.tensor:
    """`[rows, lanes]` to `[rows, 1]`. The other lanes' sums mean nothing, and may be NaN."""
    lanes: tl.constexpr = acc.shape[1]
    own = tl.arange(0, acc.shape[0])[:, None] % lanes == tl.arange(0, lanes)[None, :]
    return tl.sum(tl.where(own, acc, 0.0), 1, keep_dims=True)


@triton.jit
def _sum_lanes(values: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    return tl.sum(values.reshape(values.shape[0] // lanes, lanes), 1)


@triton.jit
def _portable_gemv_up(
    source: Matrix,
    projection: Projection,
    routes: Routes,
    out: tl.tensor,
    weight_on_input: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """One route's `block_n` activations. Routes vary fastest, to share their reads in L2."""
    mma: tl.constexpr = plan.mma
    width: tl.constexpr = projection.weights.layout.rows
    steps: tl.constexpr = triton.cdiv(source.layout.columns, plan.lanes * mma.span)
    route, first = tl.program_id(0), tl.program_id(1) * tile.block_n
    evict("first", plan.read_once)
    # The down GEMV has few programs. Let in early, they crowd onto the first SMs that have room.
    pdl_wait_and_hold()
    chosen, weight = tl.load(routes.ids + route), tl.load(routes.weights + route)
    expert = local_expert(routes, chosen, route >= 0)
    if expert < 0:
        return
    index = tl.arange(0, tile.block_n * plan.lanes)[:, None]
    place, lane = first + index // plan.lanes, tl.arange(0, plan.lanes)[:, None]
    row, live = column_in_planes(place, width, plan.out_planes), place < width
    token = route // routes.sizes.top_k + lane * 0

    up = tl.full([tile.block_n * plan.lanes, plan.lanes], 0.0, tl.float32)
    gate = up
    for step in tl.range(0, steps, num_stages=tile.num_stages):
        x = load_activations(source, token, lane >= 0, step * plan.lanes + lane, False, mma)
        chunk = step * plan.lanes + index % plan.lanes
        up = _accumulate(up, projection.weights, expert, row, live, chunk, x, mma)
        if projection.gated:
            gate = _accumulate(gate, projection.gate, expert, row, live, chunk, x, mma)

    place = first + tl.arange(0, tile.block_n)
    row, live = column_in_planes(place, width, plan.out_planes), place < width
    up, gate = _sum_lanes(_own_lanes(up), plan.lanes), _sum_lanes(_own_lanes(gate), plan.lanes)
    up = scale_at_end(up, projection.weights, expert, row, live, mma)
    if projection.gated:
        gate = scale_at_end(gate, projection.gate, expert, row, live, mma)
    factor = missing_factor(projection.weights, mma)
    if weight_on_input:
        factor *= weight.to(tl.float32)
    values = activate(up, gate, projection, expert, row, live, factor)
    tl.store(out + route * width + place, values, live)


@triton.jit
def _portable_gemv_down(
    source: Matrix,
    weights: Matrix,
    routes: Routes,
    out: tl.tensor,
    weight_on_input: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """One token's `block_n` outputs, summed over its routes."""
    mma: tl.constexpr = plan.mma
    top_k: tl.constexpr = routes.sizes.top_k
    width: tl.constexpr = weights.layout.rows
    steps: tl.constexpr = triton.cdiv(source.layout.columns, plan.splits * mma.span)
    token, first = tl.program_id(0), tl.program_id(1) * tile.block_n
    evict("first", plan.read_once)
    pdl_wait()
    lane = tl.arange(0, plan.lanes)[:, None]
    route, real = token * top_k + lane // plan.splits, lane // plan.splits < top_k
    routed = local_expert(routes, tl.load(routes.ids + route, real, -1), real) >= 0
    index = tl.arange(0, tile.block_n * plan.lanes)[:, None]
    row = first + index // plan.lanes
    slot, split = index % plan.lanes // plan.splits, index % plan.splits
    ids = tl.load(routes.ids + token * top_k + slot, slot < top_k, -1)
    expert = local_expert(routes, ids, slot < top_k)
    live = (expert >= 0) & (row < width)
    expert = tl.maximum(expert, 0)

    acc = tl.full([tile.block_n * plan.lanes, plan.lanes], 0.0, tl.float32)
    for step in tl.range(0, steps, num_stages=tile.num_stages):
        chunk = step * plan.splits
        x = load_activations(source, route, routed, chunk + lane % plan.splits, True, mma)
        acc = _accumulate(acc, weights, expert, row, live, chunk + split, x, mma)

    values = scale_at_end(_own_lanes(acc), weights, expert, row, live, mma)
    values *= missing_factor(weights, mma) * global_scale(weights, expert)
    values = add_bias(values, weights, expert, row, live & (split == 0))
    if not weight_on_input:
        values *= tl.load(routes.weights + token * top_k + slot, live, 0.0).to(tl.float32)
    place = first + tl.arange(0, tile.block_n)
    total = _sum_lanes(tl.where(live, values, 0.0), plan.lanes)
    tl.store(out + token * width + place, total, place < width)


def _plan_of(
    source: Matrix,
    weights: Matrix,
    tile: Tile,
    slots: int,
    planes: tuple[int, int],
    read_once: bool,
) -> GemvPlan:
    lanes = max(_LANES, slots)
    splits = lanes // slots
    mma = mma_of(source, weights, source.data.dtype, tile.block_k, planes[0])
    mma = dataclasses.replace(mma, whole=weights.layout.value.columns % (splits * mma.span) == 0)
    return GemvPlan(mma, lanes, splits, planes[1], read_once)


def portable_gemv(
    launcher: Launcher,
    x: torch.Tensor,
    up: Projection,
    down: Matrix,
    routes: Routes,
    tiles: tuple[Tile, Tile],
    *,
    planes: tuple[int, int],
    read_once: tuple[bool, bool],
    weight_on_input: bool,
) -> torch.Tensor:
    """Pairs are for up and for down."""
    tokens, top_k = x.shape[0], routes.sizes.value.top_k
    hidden, out = x.new_empty(tokens * top_k, down.layout.value.columns), torch.empty_like(x)
    sources, slots = (as_matrix(x), as_matrix(hidden)), 1 << (top_k - 1).bit_length()
    plans = launcher.keep(
        lambda: (
            _plan_of(sources[0], up.weights, tiles[0], 1, planes, read_once[0]),
            _plan_of(sources[1], down, tiles[1], slots, (planes[1], 1), read_once[1]),
        )
    )
    pdl = supports_pdl(x.device)
    launcher.start(
        *(_portable_gemv_up, (tokens * top_k, -(-hidden.shape[1] // tiles[0].block_n))),
        *(sources[0], up, routes, hidden, weight_on_input, tiles[0], plans[0]),
        num_warps=tiles[0].num_warps,
        launch_pdl=pdl,
    )
    launcher.start(
        *(_portable_gemv_down, (tokens, -(-x.shape[1] // tiles[1].block_n))),
        *(sources[1], down, routes, out, weight_on_input, tiles[1], plans[1]),
        num_warps=tiles[1].num_warps,
        launch_pdl=pdl,
    )
    return out
