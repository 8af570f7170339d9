"""The grouped GEMM for many tokens, where both operands are 16-bit or both are FP8.

One persistent program a processor computes tiles of 128 or 192 tokens by 256 weight rows. A
producer warpgroup fills a ring of stages, and consumer warpgroups take 64 tokens each. No barrier
joins those, so one scales its FP8 sums while another uses the tensor cores. The 256 rows are two
halves: gate and up, or two neighbouring runs of one matrix. TMA reads zeros past a matrix's edges.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, address, scale_after
from moekit.kernels.eviction import evict
from moekit.kernels.hopper.compatibility import (
    async_load,
    barrier,
    tma_load,
    tma_store,
)
from moekit.kernels.hopper.handover import await_all_rows, await_reports, report
from moekit.kernels.hopper.ring import (
    Ring,
    announce,
    await_empty,
    await_full,
    open_ring,
    receive,
    release,
    swizzled,
    view,
)
from moekit.kernels.hopper.sums import mma_layout, sum_halves, sum_stepwise, sum_whole
from moekit.kernels.launching import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.overlap import await_previous, start_next
from moekit.kernels.plan import DOWN_CLAIMS, UP_CLAIMS, Plan, locate
from moekit.kernels.projection import Projection, input_weight, source_rows
from moekit.kernels.quantize import LARGEST_E4M3, SMALLEST_MAXIMUM, largest_magnitude
from moekit.kernels.tile import Tile

# Unused rows in front of the plan's keep `_ragged`'s coordinates from going negative.
FIRST_ROW = 64


class _Job(NamedTuple):
    source: Matrix
    projection: Projection
    plan: Plan
    out: Matrix
    consumers: Any  # constexpr
    stepwise: Any  # constexpr: whether a scale changes from one stage to the next
    copies: Any  # constexpr: whether a stage waits for cp.async, from each producer thread
    paired: Any  # constexpr: whether stages start in twos, which asks memory for longer runs
    hints: Any  # constexpr: as in `Tile`
    early: Any  # constexpr: the experts below this are handed over


@gluon.jit
def _first_row(projection: Projection, column: gl.tensor, half: gl.constexpr) -> gl.tensor:
    return column * 128 if projection.gated else column * 256 + half * 128


@gluon.jit
def _clipped(row: gl.tensor, rows: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of up to 64 `rows` in a `_ragged` map."""
    rows = gl.minimum(rows, 64)
    return row + rows - 64, 64 - rows, column


@gluon.jit
def _load_half(
    ring: Ring,
    slot: gl.tensor,
    matrix: Matrix,
    weight_map: tma.tensor_descriptor,
    at: gl.tuple,
    hints: gl.constexpr,
) -> None:
    expert, first, k = at
    depth: gl.constexpr = ring.x.shape[2]
    target = view(ring.weights.index(slot), [1, 128, depth], 3)
    evict("first", hints > 0)
    tma_load(weight_map, [expert, first, k * depth], ring.full.index(slot // 2), target)
    evict("as usual", hints > 0)
    if matrix.layout.group_columns:
        block = gl.minimum(first, matrix.layout.rows - 1) // 128
        block += gl.arange(0, 1, gl.BlockedLayout([1], [32], [4], [0]))
        scale = address(matrix, "scale", expert, block, k)
        async_load(ring.weight_scales.index(slot), scale)


@gluon.jit
def _load_tile(ring: Ring, step: gl.tensor, job: _Job, maps: gl.tuple, place: gl.tuple) -> None:
    """TMA cannot gather on Hopper, so tokens come by cp.async, as do scales."""
    expert, column, row, rows = place
    columns: gl.constexpr = job.source.layout.columns
    depth: gl.constexpr = ring.x.shape[2]
    up: gl.constexpr = job.projection.activation is not None
    vector: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gather: gl.constexpr = gl.BlockedLayout([1, depth // 8], [4, 8], [4, 1], [1, 0])
    if up:
        lane = gl.arange(0, 64, gl.SliceLayout(1, gather))[:, None]
        within = gl.arange(0, depth, gl.SliceLayout(0, gather))[None, :]
        gathered = ()
        for first in gl.static_range(0, 64 * job.consumers, 64):
            token = source_rows(job.projection, job.plan, row + first + lane, lane < rows - first)
            gathered += (token * columns + within,)
    if job.source.layout.group_columns:
        # Padding repeats the last row's scale: it needs no mask and is never stored.
        scaled = row + gl.minimum(gl.arange(0, 128, vector), rows - 1)
        scaled = (
            source_rows(job.projection, job.plan, scaled, scaled >= 0)
            * job.source.layout.scale_strides[1]
        )
    announce(ring, step, place)
    for k in range(triton.cdiv(columns, depth)):
        if job.paired:
            await_empty(ring, step + (k | 1))
        stage = await_empty(ring, step + k)
        full = ring.full.index(stage)
        mbarrier.expect(full, 128 * (256 if up else 256 + 64 * job.consumers))
        left, right = _first_row(job.projection, column, 0), _first_row(job.projection, column, 1)
        _load_half(ring, 2 * stage, job.projection.gate, maps[0], (expert, left, k), job.hints)
        _load_half(
            ring, 2 * stage + 1, job.projection.weights, maps[1], (expert, right, k), job.hints
        )
        # Hidden from LLVM, which would keep each row's offset in 64 bits and so spill registers.
        start = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [k], gl.int32, True, 1) * depth
        evict("last", up and job.hints > 1)
        for who in gl.static_range(job.consumers):
            target = ring.x.index(job.consumers * stage + who)
            if up:
                live = lane < rows - 64 * who
                if columns % depth:
                    live &= start + within < columns
                async_load(target, job.source.data + (gathered[who] + start), live)
            else:
                at = _clipped(row + 64 * who, gl.maximum(rows - 64 * who, 0), k * depth)
                tma_load(maps[2], at, full, view(target, [1, 64, depth], 3))
        evict("as usual", up and job.hints > 1)
        if job.source.layout.group_columns:
            async_load(ring.x_scales.index(stage), job.source.scale + k + scaled)
        if job.copies:
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _produce(ring: Ring, job: _Job, maps: gl.tuple, column_tiles: gl.constexpr) -> None:
    plan = job.plan
    tokens: gl.constexpr = 64 * job.consumers
    steps: gl.constexpr = triton.cdiv(job.source.layout.columns, ring.x.shape[2])
    down: gl.constexpr = job.projection.activation is None
    counter = plan.counters + (DOWN_CLAIMS if down else UP_CLAIMS)
    total = gl.load(plan.counters, cache_modifier=".cg") * column_tiles
    step, work = 0, gl.program_id(0)
    place = locate(plan, gl.maximum(gl.minimum(work, total - 1), 0), column_tiles, tokens)
    if down:
        await_reports(plan, job.consumers)
    latest = -1
    while work < total:
        if down and (latest < job.early) & (place[0] >= job.early):
            await_all_rows()
        latest = place[0]
        if steps > 1:
            _load_tile(ring, step, job, maps, place)
            # Claiming at the last moment starts tiles that share operands together, for L2.
            work = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
            place = locate(plan, gl.minimum(work, total - 1), column_tiles, tokens)
        else:
            # One stage cannot hide the latency of a claim.
            work += gl.num_programs(0)
            following = locate(plan, gl.minimum(work, total - 1), column_tiles, tokens)
            _load_tile(ring, step, job, maps, place)
            place = following
        step += steps
    if down:
        await_previous()  # so that this kernel cannot end before the other
    # A tile of no rows stops the consumers.
    full = ring.full.index(announce(ring, step, (0, 0, 0, 0)))
    mbarrier.arrive(full)
    if job.copies:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _finish(
    values: gl.tensor, matrix: Matrix, expert: gl.tensor, first: gl.tensor, factor: gl.tensor
) -> gl.tensor:
    """The scales that no stage applied, and the bias."""
    channel = first + gl.arange(0, 128, gl.SliceLayout(0, values.type.layout))[None, :]
    live = channel < matrix.layout.rows
    if not matrix.layout.group_columns:
        factor *= scale_after(matrix, expert, channel, live, 0)
    return add_bias(values * factor, matrix, expert, channel, live)


@gluon.jit
def _store(
    out: Matrix,
    out_map: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    turn: gl.constexpr,
    values: gl.tensor,
    row: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> None:
    if out.layout.group_columns:
        largest = largest_magnitude(values)
        scale = gl.where(largest < SMALLEST_MAXIMUM, SMALLEST_MAXIMUM, largest) / LARGEST_E4M3
        values *= (1.0 / scale)[:, None]
        lane = gl.arange(0, 64, scale.type.layout)
        target = out.scale + (row + lane) * out.layout.scale_strides[1] + column // 128
        gl.store(target, scale, (lane < rows) & (column < out.layout.columns))
    elif out.scale is not None:
        values *= 1.0 / gl.load(out.scale)
        values = gl.fma(values, gl.full_like(values, 0.0), values)  # infinity must not saturate
    buffer = staging.index(turn % staging.shape[0])
    values = values.to(buffer.dtype)
    tma.store_wait(staging.shape[0] - 1)
    barrier()
    buffer.store(values)
    hopper.fence_async_shared()
    barrier()
    tma_store(out_map, _clipped(row, rows, column), view(buffer, [1, 64, 128], 3))


@gluon.jit
def _consume(
    ring: Ring,
    job: _Job,
    out_map: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    who: gl.constexpr,
) -> None:
    steps: gl.constexpr = triton.cdiv(job.source.layout.columns, ring.x.shape[2])
    lane = gl.arange(0, 64, gl.SliceLayout(1, mma_layout(128, ring.x.dtype)))[:, None]
    up: gl.constexpr = job.projection.activation is not None
    step, latest = 0, -1
    place = receive(ring, step)
    while place[3] > 0:
        if up and (latest < job.early) & (place[0] >= job.early):
            report(job.plan)
        latest = place[0]
        column, row, rows = place[1], place[2] + 64 * who, gl.minimum(place[3] - 64 * who, 64)
        if rows <= 0:
            # An idle consumer still follows the ring: a parity wait cannot skip laps.
            for k in range(steps):
                await_full(ring, step + k)
                release(ring, step + k)
        else:
            factor = input_weight(job.projection, job.plan, row + lane, lane < rows)
            if job.source.scale is not None and not job.source.layout.group_columns:
                token = source_rows(job.projection, job.plan, row + lane, lane < rows)
                factor *= scale_after(job.source, 0, token, lane < rows, 0)
            first = _first_row(job.projection, column, 0)
            second = _first_row(job.projection, column, 1)
            layout: gl.constexpr = job.projection.weights.layout
            both = job.projection.gated or (layout.rows - 1) % 256 >= 128 or second < layout.rows
            if job.stepwise:
                grouped: gl.constexpr = job.source.layout.group_columns
                left, right = sum_stepwise(ring, step, steps, who, grouped, layout.group_columns)
            elif job.consumers == 3:
                left, right = sum_halves(ring, step, steps, who, both)
            else:
                left, right = sum_whole(ring, step, steps, who)
            left = _finish(left, job.projection.gate, place[0], first, factor)
            right = _finish(right, job.projection.weights, place[0], second, factor)
            if job.projection.gated:
                hidden = gated(left, right, job.projection.activation)
                _store(job.out, out_map, staging, 0, hidden, row, rows, first)
            else:
                for half in gl.static_range(2):
                    values = (left, right)[half]
                    if job.projection.activation is not None:
                        values = curve(values, job.projection.activation)
                    _store(job.out, out_map, staging, half, values, row, rows, first + half * 128)
        step += steps
        place = receive(ring, step)
    if up and latest < job.early:
        report(job.plan)
    tma.store_wait(0)


@gluon.jit
def _wide_gemm(
    job: _Job,
    left_map: tma.tensor_descriptor,
    right_map: tma.tensor_descriptor,
    source_map: tma.tensor_descriptor | None,
    out_map: tma.tensor_descriptor,
    column_tiles: gl.constexpr,
    stages: gl.constexpr,
) -> None:
    ring = open_ring(left_map.dtype, stages, job.consumers, 129 if job.copies else 1)
    # Two consumers and a shallow ring leave room to stage a second half while the first is stored.
    roomy: gl.constexpr = stages * job.consumers < 8 and not job.projection.gated
    shape: gl.constexpr = [2 if roomy else 1, 64, 128]
    first = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
    second = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
    if job.projection.activation is None:
        start_next()  # the producer waits, for as much as each tile needs
    else:
        await_previous()
    # The warpgroups launch with equal shares of the registers, and the producer gives most away.
    if job.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, job, out_map, first, gl.constexpr(0))),
                (_consume, (ring, job, out_map, second, gl.constexpr(1))),
                (_produce, (ring, job, (left_map, right_map, source_map), column_tiles)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        third = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
        gl.warp_specialize(
            [
                (_consume, (ring, job, out_map, first, gl.constexpr(0))),
                (_consume, (ring, job, out_map, second, gl.constexpr(1))),
                (_consume, (ring, job, out_map, third, gl.constexpr(2))),
                (_produce, (ring, job, (left_map, right_map, source_map), column_tiles)),
            ],
            [4, 4, 4],
            [160, 160, 32],
        )


@functools.cache
def _box_layout(bits: int) -> gl.NVMMASharedLayout:
    """Kept, as making one takes microseconds of every call."""
    return gl.NVMMASharedLayout(128, bits, 3)


def _map(
    tensor: torch.Tensor, shape: Any, strides: Any, rows: int, columns: int
) -> TensorDescriptor:
    layout = _box_layout(8 * tensor.element_size())
    return TensorDescriptor(tensor, list(shape), list(strides), [1, rows, columns], layout)


def _ragged(matrix: torch.Tensor, columns: int) -> TensorDescriptor:
    """Row i + j is addressed as [i, j], so starting at j = 64 - n makes TMA clip to n rows."""
    height, width = matrix.shape
    return _map(matrix, (height, 64, width), (width, width, 1), 64, columns)


def _constants(source: Matrix, projection: Projection, tokens: int, tile: Tile) -> tuple[Any, Any]:
    """`_Job`'s, and the weights' maps."""
    stepwise = any(matrix.layout.value.group_columns for matrix in (source, projection.weights))
    copies = stepwise or projection.activation is not None
    early = len(projection.weights.data) // 2
    constants = (tokens // 64, stepwise, copies, tile.reach > 1, tile.hints, early)
    halves = (projection.gate.data, projection.weights.data)
    maps = [_map(half, half.shape, half.stride(), 128, 128 // half.itemsize) for half in halves]
    return [*map(tl.constexpr, constants)], maps


def wide_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    plan: Plan,
    out: Matrix,
    tokens: int,
    tile: Tile,
    processors: int,
) -> None:
    """`tile`'s rows, depth and warps are fixed. An FP8 `out` has one scale, or one for 128."""
    constants, maps = launcher.keep(lambda: _constants(source, projection, tokens, tile))
    down = projection.activation is None
    launcher.start(
        *(_wide_gemm, processors),
        *(_Job(source, projection, plan, out, *constants), *maps),
        _ragged(source.data, 128 // source.data.itemsize) if down else None,
        _ragged(out.data, 128),
        -(-out.data.shape[1] // (128 if projection.gated else 256)),
        tile.stages,
        num_warps=4,
        maxnreg=168 if tokens == 128 else 128,
        launch_pdl=True,
    )
