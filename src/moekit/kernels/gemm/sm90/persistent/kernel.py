"""The grouped GEMM for many tokens, where both operands are 16-bit or both are FP8.

It is persistent and warp-specialized. One program on each SM computes tiles with a `block_m` of 128
or 192 and a `block_n` of 256. A producer warpgroup fills a ring of stages, and consumer warpgroups
take 64 rows each. No barrier joins those, so one scales its accumulators while another uses the
tensor cores. The 256 weight rows are two halves: gate and up, or two neighbouring runs of one
matrix. TMA reads zeros past a matrix's edges. docs/persistent-gemm.md walks through it.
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
from moekit.kernels.gemm.projection import Projection, input_weight, source_rows
from moekit.kernels.gemm.sm90.gluon_names import (
    async_load,
    barrier,
    tma_load,
    tma_store,
)
from moekit.kernels.gemm.sm90.persistent.mma import (
    mma_block_scaled,
    mma_half_tiles,
    mma_layout,
    mma_whole_tile,
)
from moekit.kernels.gemm.sm90.ring import (
    Ring,
    announce,
    open_ring,
    receive,
    release,
    swizzled,
    view,
    wait_empty,
    wait_full,
)
from moekit.kernels.gemm.sm90.tile_dependency import report, wait_for_all_rows, wait_for_reports
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_launch_dependents, pdl_wait
from moekit.kernels.permutation import DOWN_CLAIMS, UP_CLAIMS, Permutation, locate
from moekit.kernels.quantize import LARGEST_E4M3, SMALLEST_MAXIMUM, largest_magnitude


class _Arguments(NamedTuple):
    source: Matrix
    projection: Projection
    permutation: Permutation
    out: Matrix
    consumers: Any  # constexpr
    scales_along_k: Any  # constexpr: whether a scale changes from one stage to the next
    copies: Any  # constexpr: whether a stage waits for cp.async, from each producer thread
    paired: Any  # constexpr: whether stages start in twos, which asks memory for longer runs
    hints: Any  # constexpr: `Tile.l2_hints`
    early: Any  # constexpr: the down tiles of experts below this start early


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
    block_k: gl.constexpr = ring.x.shape[2]
    target = view(ring.weights.index(slot), [1, 128, block_k], 3)
    evict("first", hints > 0)
    tma_load(weight_map, [expert, first, k * block_k], ring.full.index(slot // 2), target)
    evict("as usual", hints > 0)
    if matrix.layout.group_columns:
        block = gl.minimum(first, matrix.layout.rows - 1) // 128
        block += gl.arange(0, 1, gl.BlockedLayout([1], [32], [4], [0]))
        scale = address(matrix, "scale", expert, block, k)
        async_load(ring.weight_scales.index(slot), scale)


@gluon.jit
def _load_tile(
    ring: Ring, step: gl.tensor, args: _Arguments, maps: gl.tuple, place: gl.tuple
) -> None:
    """TMA cannot gather on Hopper, so tokens come by cp.async, as do scales."""
    expert, column, row, rows = place
    columns: gl.constexpr = args.source.layout.columns
    block_k: gl.constexpr = ring.x.shape[2]
    up: gl.constexpr = args.projection.activation is not None
    vector: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gather: gl.constexpr = gl.BlockedLayout([1, block_k // 8], [4, 8], [4, 1], [1, 0])
    if up:
        lane = gl.arange(0, 64, gl.SliceLayout(1, gather))[:, None]
        within = gl.arange(0, block_k, gl.SliceLayout(0, gather))[None, :]
        gathered = ()
        for first in gl.static_range(0, 64 * args.consumers, 64):
            token = source_rows(
                args.projection, args.permutation, row + first + lane, lane < rows - first
            )
            gathered += (token * columns + within,)
    if args.source.layout.group_columns:
        # Padding repeats the last row's scale: it needs no mask and is never stored.
        scaled = row + gl.minimum(gl.arange(0, 128, vector), rows - 1)
        scaled = (
            source_rows(args.projection, args.permutation, scaled, scaled >= 0)
            * args.source.layout.scale_strides[1]
        )
    announce(ring, step, place)
    for k in range(triton.cdiv(columns, block_k)):
        if args.paired:
            wait_empty(ring, step + (k | 1))
        stage = wait_empty(ring, step + k)
        full = ring.full.index(stage)
        mbarrier.expect(full, 128 * (256 if up else 256 + 64 * args.consumers))
        left, right = _first_row(args.projection, column, 0), _first_row(args.projection, column, 1)
        _load_half(ring, 2 * stage, args.projection.gate, maps[0], (expert, left, k), args.hints)
        _load_half(
            ring, 2 * stage + 1, args.projection.weights, maps[1], (expert, right, k), args.hints
        )
        # Hidden from LLVM, which would keep each row's offset in 64 bits and so spill registers.
        start = (
            gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [k], gl.int32, True, 1) * block_k
        )
        evict("last", up and args.hints > 1)
        for who in gl.static_range(args.consumers):
            target = ring.x.index(args.consumers * stage + who)
            if up:
                live = lane < rows - 64 * who
                if columns % block_k:
                    live &= start + within < columns
                async_load(target, args.source.data + (gathered[who] + start), live)
            else:
                at = _clipped(row + 64 * who, gl.maximum(rows - 64 * who, 0), k * block_k)
                tma_load(maps[2], at, full, view(target, [1, 64, block_k], 3))
        evict("as usual", up and args.hints > 1)
        if args.source.layout.group_columns:
            async_load(ring.x_scales.index(stage), args.source.scale + k + scaled)
        if args.copies:
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _produce(ring: Ring, args: _Arguments, maps: gl.tuple, column_tiles: gl.constexpr) -> None:
    permutation = args.permutation
    block_m: gl.constexpr = 64 * args.consumers
    steps: gl.constexpr = triton.cdiv(args.source.layout.columns, ring.x.shape[2])
    down: gl.constexpr = args.projection.activation is None
    counter = permutation.counters + (DOWN_CLAIMS if down else UP_CLAIMS)
    total = gl.load(permutation.counters, cache_modifier=".cg") * column_tiles
    step, work = 0, gl.program_id(0)
    place = locate(permutation, gl.maximum(gl.minimum(work, total - 1), 0), column_tiles, block_m)
    if down:
        wait_for_reports(permutation, args.consumers)
    latest = -1
    while work < total:
        if down and (latest < args.early) & (place[0] >= args.early):
            wait_for_all_rows()
        latest = place[0]
        if steps > 1:
            _load_tile(ring, step, args, maps, place)
            # Claiming at the last moment starts tiles that share operands together, for L2.
            work = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
            place = locate(permutation, gl.minimum(work, total - 1), column_tiles, block_m)
        else:
            # One stage cannot hide the latency of a claim.
            work += gl.num_programs(0)
            following = locate(permutation, gl.minimum(work, total - 1), column_tiles, block_m)
            _load_tile(ring, step, args, maps, place)
            place = following
        step += steps
    if down:
        pdl_wait()  # so that this kernel cannot end before the other
    # A tile of no rows stops the consumers.
    full = ring.full.index(announce(ring, step, (0, 0, 0, 0)))
    mbarrier.arrive(full)
    if args.copies:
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
    kept: gl.constexpr,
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
    evict("last", kept)
    tma_store(out_map, _clipped(row, rows, column), view(buffer, [1, 64, 128], 3))
    evict("as usual", kept)


@gluon.jit
def _consume(
    ring: Ring,
    args: _Arguments,
    out_map: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    who: gl.constexpr,
) -> None:
    steps: gl.constexpr = triton.cdiv(args.source.layout.columns, ring.x.shape[2])
    lane = gl.arange(0, 64, gl.SliceLayout(1, mma_layout(128, ring.x.dtype)))[:, None]
    up: gl.constexpr = args.projection.activation is not None
    kept: gl.constexpr = args.projection.eviction == "evict_last"
    step, latest = 0, -1
    place = receive(ring, step)
    while place[3] > 0:
        if up and (latest < args.early) & (place[0] >= args.early):
            report(args.permutation)
        latest = place[0]
        column, row, rows = place[1], place[2] + 64 * who, gl.minimum(place[3] - 64 * who, 64)
        if rows <= 0:
            # An idle consumer still follows the ring: a parity wait cannot skip laps.
            for k in range(steps):
                wait_full(ring, step + k)
                release(ring, step + k)
        else:
            factor = input_weight(args.projection, args.permutation, row + lane, lane < rows)
            if args.source.scale is not None and not args.source.layout.group_columns:
                token = source_rows(args.projection, args.permutation, row + lane, lane < rows)
                factor *= scale_after(args.source, 0, token, lane < rows, 0)
            first = _first_row(args.projection, column, 0)
            second = _first_row(args.projection, column, 1)
            layout: gl.constexpr = args.projection.weights.layout
            both = args.projection.gated or (layout.rows - 1) % 256 >= 128 or second < layout.rows
            if args.scales_along_k:
                grouped: gl.constexpr = args.source.layout.group_columns
                left, right = mma_block_scaled(
                    ring, step, steps, who, grouped, layout.group_columns
                )
            elif args.consumers == 3:
                left, right = mma_half_tiles(ring, step, steps, who, both)
            else:
                left, right = mma_whole_tile(ring, step, steps, who)
            left = _finish(left, args.projection.gate, place[0], first, factor)
            right = _finish(right, args.projection.weights, place[0], second, factor)
            if args.projection.gated:
                hidden = gated(left, right, args.projection.activation)
                _store(args.out, out_map, staging, 0, hidden, row, rows, first, kept)
            else:
                for half in gl.static_range(2):
                    values = (left, right)[half]
                    if args.projection.activation is not None:
                        values = curve(values, args.projection.activation)
                    start = first + half * 128
                    _store(args.out, out_map, staging, half, values, row, rows, start, kept)
        step += steps
        place = receive(ring, step)
    if up and latest < args.early:
        report(args.permutation)
    tma.store_wait(0)


@gluon.jit
def _persistent_gemm(
    args: _Arguments,
    left_map: tma.tensor_descriptor,
    right_map: tma.tensor_descriptor,
    source_map: tma.tensor_descriptor | None,
    out_map: tma.tensor_descriptor,
    column_tiles: gl.constexpr,
    stages: gl.constexpr,
) -> None:
    ring = open_ring(left_map.dtype, stages, args.consumers, 129 if args.copies else 1)
    # Two consumers and a shallow ring leave room to stage a second half while the first is stored.
    roomy: gl.constexpr = stages * args.consumers < 8 and not args.projection.gated
    shape: gl.constexpr = [2 if roomy else 1, 64, 128]
    first = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
    second = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
    if args.projection.activation is None:
        pdl_launch_dependents()  # the producer waits, for as much as each tile needs
    else:
        pdl_wait()
    # The warpgroups launch with equal shares of the registers, and the producer gives most away.
    if args.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, args, out_map, first, gl.constexpr(0))),
                (_consume, (ring, args, out_map, second, gl.constexpr(1))),
                (_produce, (ring, args, (left_map, right_map, source_map), column_tiles)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        third = gl.allocate_shared_memory(out_map.dtype, shape, swizzled(out_map.dtype))
        gl.warp_specialize(
            [
                (_consume, (ring, args, out_map, first, gl.constexpr(0))),
                (_consume, (ring, args, out_map, second, gl.constexpr(1))),
                (_consume, (ring, args, out_map, third, gl.constexpr(2))),
                (_produce, (ring, args, (left_map, right_map, source_map), column_tiles)),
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
    """Row i + j is addressed as [i, j], so starting at j = 64 - n makes TMA clip to n rows.

    The permutation leaves 64 rows unused in front, which keeps i from going negative.
    """
    height, width = matrix.shape
    return _map(matrix, (height, 64, width), (width, width, 1), 64, columns)


def _constants(
    source: Matrix, projection: Projection, block_m: int, tile: Tile, early: int
) -> tuple[Any, Any]:
    """`_Arguments`'s, and the weights' maps."""
    scales_along_k = any(
        matrix.layout.value.group_columns for matrix in (source, projection.weights)
    )
    copies = scales_along_k or projection.activation is not None
    constants = (
        block_m // 64,
        scales_along_k,
        copies,
        tile.stages_per_fetch > 1,
        tile.l2_hints,
        early,
    )
    halves = (projection.gate.data, projection.weights.data)
    maps = [_map(half, half.shape, half.stride(), 128, 128 // half.itemsize) for half in halves]
    return [*map(tl.constexpr, constants)], maps


def persistent_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: Matrix,
    block_m: int,
    tile: Tile,
    num_sms: int,
    early: int,
) -> None:
    """Only `tile`'s stages, fetches and hints vary. An FP8 `out` has one scale, or one for 128.

    The down tiles of the experts below `early` start before the up GEMM has ended.
    """
    constants, maps = launcher.keep(lambda: _constants(source, projection, block_m, tile, early))
    down = projection.activation is None
    launcher.start(
        *(_persistent_gemm, num_sms),
        *(_Arguments(source, projection, permutation, out, *constants), *maps),
        _ragged(source.data, 128 // source.data.itemsize) if down else None,
        _ragged(out.data, 128),
        -(-out.data.shape[1] // (128 if projection.gated else 256)),
        tile.num_stages,
        num_warps=4,
        maxnreg=168 if block_m == 128 else 128,
        launch_pdl=True,
    )
