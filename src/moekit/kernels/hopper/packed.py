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

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, global_scale, scale_after
from moekit.kernels.hopper.compatibility import async_load
from moekit.kernels.hopper.pipeline import pipeline_of
from moekit.kernels.hopper.registers import decode_register, missing_factor
from moekit.kernels.hopper.stream import (
    Half,
    copy_layout,
    fetch,
    keep_rings,
    lanes,
    open_rings,
    read,
    weight_rows,
)
from moekit.kernels.overlap import await_previous
from moekit.kernels.plan import Plan, locate
from moekit.kernels.projection import Projection, input_weight, source_rows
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
def _multiply(
    total: gl.tensor,
    runs: gl.tuple,
    x: gl.shared_memory_descriptor,
    layout: gl.constexpr,
    pending: gl.constexpr,
) -> gl.tensor:
    rows: gl.constexpr = total.shape[0]
    operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    x = x.permute((1, 0))
    for step in gl.static_range(2 * len(runs)):
        halves = (runs[step // 4 * 2], runs[step // 4 * 2 + 1])
        left = _decode(halves, step % 4 * 2, layout, x.dtype)
        right = _decode(halves, step % 4 * 2 + 1, layout, x.dtype)
        # This only names the registers as an operand; no data moves.
        weights = gl.join(left, right).reshape(rows // 16, 8, 4, 2, 2, 2)
        weights = gl.convert_layout(
            weights.permute(0, 4, 1, 5, 2, 3).reshape(rows, 16), operand, True
        )
        total = hopper.warpgroup_mma(weights, x.slice(step * 16, 16), total, is_async=True)
        total = hopper.warpgroup_mma_wait(pending if pending else 1, [total])
    if not pending:
        total = hopper.warpgroup_mma_wait(0, [total])
    return total


@gluon.jit
def _block_scale(half: Half, skipped: gl.tensor, start: gl.tensor) -> gl.tensor:
    """A half lies within one block of rows, and a step within one block of columns."""
    row = gl.minimum(half.first + skipped, half.matrix.layout.rows - 1)
    return scale_after(half.matrix, half.expert, row, True, start)


@gluon.jit
def _step(
    total: gl.tensor,
    halves: gl.tuple,
    x: gl.shared_memory_descriptor,
    at: gl.tuple,
    part: gl.constexpr,
    pending: gl.constexpr,
) -> gl.tensor:
    """The `part`th step of the fetch that began at column `start`."""
    slot, skipped, start = at
    layout: gl.constexpr = halves[0].matrix.layout
    runs = read(halves, slot, start, part, x.shape[1], x.dtype)
    if layout.scaled_after and layout.group_columns:
        start += part * x.shape[1]
        scales = (_block_scale(halves[0], skipped, start), _block_scale(halves[1], skipped, start))
        row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
        part = _multiply(gl.full_like(total, 0.0), runs, x, layout, pending)
        total += part * gl.where(row & 8 == 0, scales[0], scales[1])
    else:
        total = _multiply(total, runs, x, layout, pending)
    return total


@gluon.jit
def _fetch_tokens(
    stage: gl.shared_memory_descriptor,
    source: gl.tensor,
    count: gl.tensor,
    start: gl.tensor,
    columns: gl.constexpr,
) -> None:
    token = gl.arange(0, stage.shape[0], gl.SliceLayout(1, source.type.layout))[:, None]
    live = token < gl.where(start < columns, count, 0)
    if columns % stage.shape[1]:
        live &= (
            start + gl.arange(0, stage.shape[1], gl.SliceLayout(0, source.type.layout))[None, :]
            < columns
        )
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
def _finish(values: gl.tensor, half: Half, skipped: gl.tensor, factor: gl.tensor) -> gl.tensor:
    row = weight_rows(half, skipped, lanes(2, gl.num_warps()))
    live = row >= 0
    scale = global_scale(half.matrix, half.expert) * missing_factor(half.matrix.layout)
    if not half.matrix.layout.group_columns:
        scale *= scale_after(half.matrix, half.expert, row, live, 0)
    return add_bias(values * scale * factor, half.matrix, half.expert, row, live)


@gluon.jit
def _store(out: gl.tensor, values: gl.tensor, half: Half, at: gl.tuple) -> None:
    skipped, count = at
    width: gl.constexpr = half.matrix.layout.rows
    values = values.to(out.dtype.element_ty).permute(1, 0)
    layout: gl.constexpr = copy_layout(values.shape[1], 8, gl.num_warps())
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    column += gl.multiple_of(half.first + skipped, 32)
    live = (token < count) & (column < width)
    gl.store(out + (token * width + column), gl.convert_layout(values, layout), live)


@gluon.jit
def _write(
    total: gl.tensor,
    projection: Projection,
    plan: Plan,
    halves: gl.tuple,
    out: gl.tensor,
    at: gl.tuple,
) -> None:
    first, count, skipped = at
    rows: gl.constexpr = total.shape[0]
    tokens: gl.constexpr = total.shape[1]
    total = total.reshape(rows // 16, 2, 8, tokens).permute(0, 2, 3, 1)
    above, below = gl.split(total.reshape(rows // 2, tokens, 2))
    above = gl.convert_layout(above, lanes(2, gl.num_warps()), True)
    below = gl.convert_layout(below, lanes(2, gl.num_warps()), True)
    token = gl.arange(0, tokens, gl.SliceLayout(0, above.type.layout))[None, :]
    factor = input_weight(projection, plan, first + token, token < count)
    above = _finish(above, halves[0], skipped, factor)
    below = _finish(below, halves[1], skipped, factor)
    out += first.to(gl.int64) * projection.weights.layout.rows
    if projection.gated:
        below = gated(above, below, projection.activation)
    else:
        if projection.activation is not None:
            above, below = curve(above, projection.activation), curve(below, projection.activation)
        _store(out, above, halves[0], (skipped, count))
    _store(out, below, halves[1], (skipped, count))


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
    tokens: gl.constexpr,
    pipeline: gl.constexpr,
) -> None:
    first, count = place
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

    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tokens, 16])
    whole: gl.constexpr = steps // reach
    stage, free, slot = 0, ahead % stages, 0
    for run in range(runs):
        skipped = run * pipeline.outputs
        total = gl.full([tile.rows, tokens], 0.0, gl.float32, mma)
        # The whole fetches, then the steps that are left over.
        for last in gl.static_range(2):
            for turn in range(whole * last, whole + last):
                for part in gl.static_range(steps % reach if last else reach):
                    async_copy.wait_group(ahead - 1)
                    at = (slot, skipped, turn * reach * tile.depth)
                    total = _step(total, halves, x.index(stage), at, part, pipeline.pending)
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
        total = hopper.warpgroup_mma_wait(0, [total])
        if tile.blocks == 1:
            _release(halves, x)
        _write(total, projection, plan, halves, out, (first, count, skipped))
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
    # An expert's last tile runs at the narrowest width that holds it.
    widths: gl.constexpr = 3 if tokens >= 64 else 2 if tokens >= 16 else 1
    for halvings in gl.static_range(widths):
        if (count <= tokens >> halvings) & (
            count > (tokens >> halvings + 1 if halvings + 1 < widths else 0)
        ):
            _run_tile(
                source,
                projection,
                plan,
                out,
                (
                    Half(
                        projection.gate, expert, start, up, open_rings(layout, tile, pipeline.slots)
                    ),
                    Half(
                        projection.weights,
                        expert,
                        second,
                        up,
                        open_rings(layout, tile, pipeline.slots),
                    ),
                ),
                (first, count),
                tokens >> halvings,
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
        maxnreg=pipeline.registers,
        launch_pdl=True,
    )
