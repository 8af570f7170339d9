"""The grouped GEMM for packed weights and 16-bit activations.

Weights are WGMMA's left operand, the only one that may come from registers, where they are decoded.
Tokens are the right one, so a tile can be as narrow as 8. A thread's two rows of an operand come
from two halves of the tile: gate and up, or two runs of rows of one matrix.

The source's columns are in `moekit.kernels.shuffle`'s order. The up projection writes that order
too, by the choice of its weight rows.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moekit.kernels.decoders import scale_after
from moekit.kernels.hopper.compatibility import async_load
from moekit.kernels.hopper.epilogue import write
from moekit.kernels.hopper.pipeline import pipeline_of
from moekit.kernels.hopper.registers import decode_register
from moekit.kernels.hopper.stream import (
    Half,
    copy_layout,
    fetch,
    keep_rings,
    open_rings,
    read,
)
from moekit.kernels.overlap import await_previous
from moekit.kernels.plan import Plan, locate
from moekit.kernels.projection import Projection, source_rows
from moekit.kernels.tile import Tile


@gluon.jit
def _unpack(
    run: gl.tuple, index: gl.constexpr, layout: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    pair = decode_register(run[0], index, run[1], run[2], layout, dtype)
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16,) * 2, True, 1
    )
    return gl.join(low, high).to(dtype, bitcast=True)


@gluon.jit
def _decode(
    runs: gl.tuple, index: gl.constexpr, layout: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    return gl.join(_unpack(runs[0], index, layout, dtype), _unpack(runs[1], index, layout, dtype))


@gluon.jit
def _zeros(rows: gl.constexpr, width: gl.constexpr) -> gl.tuple:
    """Sums for `width` tokens, in pieces whose sizes are powers of two."""
    if width == 0:
        totals = ()
    else:
        size: gl.constexpr = triton.next_power_of_2(width + 1) // 2
        mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, size, 16])
        totals = (gl.full([rows, size], 0.0, gl.float32, mma),) + _zeros(rows, width - size)
    return totals


@gluon.jit
def _await_products(totals: gl.tuple, pending: gl.constexpr) -> gl.tuple:
    """Until only the last `pending` operands' are in flight."""
    waited = hopper.warpgroup_mma_wait(pending * len(totals), totals)
    return (waited,) if len(totals) == 1 else waited


@gluon.jit
def _multiply(
    totals: gl.tuple,
    runs: gl.tuple,
    x: gl.shared_memory_descriptor,
    layout: gl.constexpr,
    pending: gl.constexpr,
) -> gl.tuple:
    rows: gl.constexpr = totals[0].shape[0]
    for step in gl.static_range(2 * len(runs)):
        halves = (runs[step // 4 * 2], runs[step // 4 * 2 + 1])
        left = _decode(halves, step % 4 * 2, layout, x.dtype)
        right = _decode(halves, step % 4 * 2 + 1, layout, x.dtype)
        # This only names the registers as an operand; no data moves.
        weights = gl.join(left, right).reshape(rows // 16, 8, 4, 2, 2, 2)
        weights = weights.permute(0, 4, 1, 5, 2, 3).reshape(rows, 16)
        started = ()
        for piece in gl.static_range(len(totals)):
            total = totals[piece]
            operand = gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2), True)
            tokens = x.slice(piece * totals[0].shape[1], total.shape[1]).permute((1, 0))
            started += (
                hopper.warpgroup_mma(operand, tokens.slice(step * 16, 16), total, is_async=True),
            )
        totals = _await_products(started, pending if pending else 1)
    if not pending:
        totals = _await_products(totals, 0)
    return totals


@gluon.jit
def _block_scale(half: Half, skipped: gl.tensor, start: gl.tensor) -> gl.tensor:
    """A half lies within one block of rows, and a step within one block of columns."""
    row = gl.minimum(half.first + skipped, half.matrix.layout.rows - 1)
    return scale_after(half.matrix, half.expert, row, True, start)


@gluon.jit
def _step(
    totals: gl.tuple,
    halves: gl.tuple,
    x: gl.shared_memory_descriptor,
    at: gl.tuple,
    part: gl.constexpr,
    pending: gl.constexpr,
) -> gl.tuple:
    """The `part`th step of the fetch that began at column `start`."""
    slot, skipped, start = at
    layout: gl.constexpr = halves[0].matrix.layout
    runs = read(halves, slot, start, part, x.shape[1], x.dtype)
    if layout.scaled_after and layout.group_columns:
        start += part * x.shape[1]
        scales = (_block_scale(halves[0], skipped, start), _block_scale(halves[1], skipped, start))
        total = totals[0]
        row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
        products = _multiply((gl.full_like(total, 0.0),), runs, x, layout, pending)
        totals = (total + products[0] * gl.where(row & 8 == 0, scales[0], scales[1]),)
    else:
        totals = _multiply(totals, runs, x, layout, pending)
    return totals


@gluon.jit
def _fetch_tokens(
    stage: gl.shared_memory_descriptor,
    source: gl.tensor,
    count: gl.tensor,
    start: gl.tensor,
    columns: gl.constexpr,
) -> None:
    token = gl.arange(0, stage.shape[0], gl.SliceLayout(1, source.type.layout))[:, None]
    within = gl.arange(0, stage.shape[1], gl.SliceLayout(0, source.type.layout))[None, :]
    live = token < gl.where(start < columns, count, 0)
    if columns % stage.shape[1]:
        live &= start + within < columns
    async_load(stage, source + start, live)


@gluon.jit
def _fetch_weights(
    halves: gl.tuple, slot: gl.tensor, index: gl.tensor, runs: gl.tensor, pipeline: gl.constexpr
) -> None:
    """The `index`th fetch. They go through one run's columns, then the next run's."""
    tile: gl.constexpr = pipeline.tile
    skipped = 0
    if tile.blocks > 1:
        fetches: gl.constexpr = pipeline.steps // tile.reach
        skipped = index // fetches * pipeline.outputs
        index = gl.where(index < runs * fetches, index % fetches, fetches)
    fetch(halves[0], slot, skipped, index * (tile.depth * tile.reach))
    fetch(halves[1], slot, skipped, index * (tile.depth * tile.reach))


@gluon.jit
def _next(index: gl.tensor, count: gl.constexpr) -> gl.tensor:
    return gl.where(index == count - 1, 0, index + 1)


@gluon.jit
def _run_tile(
    source: gl.tensor,
    projection: Projection,
    plan: Plan,
    out: gl.tensor,
    halves: gl.tuple,
    place: gl.tuple,
    width: gl.constexpr,
    pipeline: gl.constexpr,
) -> None:
    first, count = place
    tokens: gl.constexpr = triton.next_power_of_2(width)
    tile: gl.constexpr = pipeline.tile
    columns: gl.constexpr = projection.weights.layout.columns
    steps: gl.constexpr = pipeline.steps
    reach: gl.constexpr = tile.reach
    ahead: gl.constexpr = pipeline.ahead
    stages: gl.constexpr = pipeline.stages
    slots: gl.constexpr = pipeline.slots
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    x = gl.allocate_shared_memory(source.dtype.element_ty, [stages, tokens, tile.depth], swizzled)

    runs = 1
    if tile.blocks > 1:
        left = projection.weights.layout.rows - halves[0].first
        runs = gl.minimum(gl.cdiv(left, pipeline.outputs), tile.blocks)
    for index in gl.static_range(slots):
        _fetch_weights(halves, index, gl.to_tensor(index), runs, pipeline)
    if projection.activation is None:
        await_previous()  # the weights above started to move while the up projection drained
    copy: gl.constexpr = copy_layout(tile.depth, 8, tile.warps)
    token = gl.arange(0, tokens, gl.SliceLayout(1, copy))[:, None]
    within = gl.arange(0, tile.depth, gl.SliceLayout(0, copy))[None, :]
    source += source_rows(projection, plan, first + token, token < count) * columns + within
    for index in gl.static_range(ahead):
        if index < steps:
            _fetch_tokens(x.index(index), source, count, index * tile.depth, columns)
        async_copy.commit_group()

    whole: gl.constexpr = steps // reach
    stage, free, slot = 0, ahead % stages, 0
    for run in range(runs):
        skipped = run * pipeline.outputs
        totals = _zeros(tile.rows, width)
        # The whole fetches, then the steps that are left over.
        for last in gl.static_range(2):
            for turn in range(whole * last, whole + last):
                for part in gl.static_range(steps % reach if last else reach):
                    async_copy.wait_group(ahead - 1)
                    at = (slot, skipped, turn * reach * tile.depth)
                    totals = _step(totals, halves, x.index(stage), at, part, pipeline.pending)
                    if ahead < steps:
                        start = turn * reach + part + ahead
                        if tile.blocks > 1:
                            wraps = (start >= steps) & (run + 1 < runs)
                            start = gl.where(wraps, start - steps, start)
                        _fetch_tokens(x.index(free), source, count, start * tile.depth, columns)
                    if part == reach - 1:
                        if slots < tile.blocks * triton.cdiv(steps, reach):
                            _fetch_weights(halves, slot, run * whole + turn + slots, runs, pipeline)
                        slot = _next(slot, slots)
                    async_copy.commit_group()
                    stage, free = _next(stage, stages), _next(free, stages)
        totals = _await_products(totals, 0)
        if tile.blocks == 1:
            _release(halves, x)
        for piece in gl.static_range(len(totals)):
            before = piece * totals[0].shape[1]
            rows = (first + before, count - before, skipped)
            write(totals[piece], projection, plan, halves, out, rows)
    if tile.blocks > 1:
        _release(halves, x)


@gluon.jit
def _release(halves: gl.tuple, x: gl.shared_memory_descriptor) -> None:
    """Stores reuse this memory, which must stay reserved until the last copies land."""
    async_copy.wait_group(0)
    x._keep_alive()
    keep_rings(halves[0])
    keep_rings(halves[1])


@gluon.jit
def _packed_gemm(
    source: gl.tensor,
    projection: Projection,
    plan: Plan,
    out: gl.tensor,
    tokens: gl.constexpr,
    pipeline: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    tile: gl.constexpr = pipeline.tile
    layout: gl.constexpr = projection.weights.layout
    up: gl.constexpr = projection.activation is not None
    if up:
        await_previous()
    expert, column, first, count = locate(plan, gl.program_id(0), column_tiles, tokens)
    if not up and count == 0:
        await_previous()
    start = column * (pipeline.outputs * tile.blocks)
    second = start + (pipeline.outputs - tile.rows // 2)
    slots: gl.constexpr = pipeline.slots
    widths: gl.constexpr = pipeline.widths
    for index in gl.static_range(1, len(widths)):
        if (count > widths[index - 1]) & (count <= widths[index]):
            _run_tile(
                source,
                projection,
                plan,
                out,
                (
                    Half(projection.gate, expert, start, up, open_rings(layout, tile, slots)),
                    Half(projection.weights, expert, second, up, open_rings(layout, tile, slots)),
                ),
                (first, count),
                widths[index],
                pipeline,
            )


def packed_gemm(
    source: torch.Tensor,
    projection: Projection,
    plan: Plan,
    out: torch.Tensor,
    tokens: int,
    tile: Tile,
) -> None:
    """A gated tile takes half of `tile.rows` from the gate."""
    layout = projection.weights.layout.value
    stepwise = layout.scaled_after and layout.group_columns > 0
    gates = projection.gated.value
    pipeline = pipeline_of(tile, tokens, layout.columns, gated=gates, stepwise=stepwise)
    columns = triton.cdiv(out.shape[1], pipeline.outputs * tile.blocks)
    _packed_gemm[(len(plan.tiles) // 4 * columns,)](
        *(source, projection, plan, out, tokens, pipeline, columns),
        num_warps=tile.warps,
        maxnreg=tile.registers or pipeline.registers,
        launch_pdl=True,
    )
