"""The grouped GEMM for packed weights and 16-bit activations.

A tile's weight rows are two halves: gate and up, or two runs of rows of one matrix.

The source's columns are in `moekit.kernels.shuffle`'s order. The up projection writes that order
too, by the choice of its weight rows.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moekit.kernels.decoders import scale_after
from moekit.kernels.eviction import is_read_once
from moekit.kernels.hopper.epilogue import row_terms, write
from moekit.kernels.hopper.handover import await_rows, early_rows, hand_over
from moekit.kernels.hopper.pieces import fetch_tokens, open_pieces
from moekit.kernels.hopper.pipeline import Pipeline, pipeline_of
from moekit.kernels.hopper.products import await_products, multiply, zeros
from moekit.kernels.hopper.stream import (
    Groups,
    Half,
    fetch,
    groups_of,
    keep_rings,
    open_rings,
    read,
)
from moekit.kernels.launching import Launcher
from moekit.kernels.overlap import await_previous
from moekit.kernels.plan import Plan, locate
from moekit.kernels.projection import Projection
from moekit.kernels.tile import Tile


@gluon.jit
def _multiply(
    totals: gl.tuple,
    runs: gl.tuple,
    x: gl.tuple,
    layout: gl.constexpr,
    pipeline: gl.constexpr,
) -> gl.tuple:
    pending: gl.constexpr = pipeline.pending
    for index in gl.static_range(2 * len(runs) // pipeline.batch):
        totals = multiply(totals, runs, x, layout, index, pipeline.batch)
        totals = await_products(totals, pending if pending else 1)
    if not pending:
        totals = await_products(totals, 0)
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
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    pipeline: gl.constexpr,
) -> gl.tuple:
    """Some `blocks` of the fetch that began at column `start`."""
    slot, skipped, start = at
    layout: gl.constexpr = halves[0].matrix.layout
    runs = read(halves, slot, start, blocks, x[0].dtype)
    if layout.scaled_after and layout.group_columns:
        start += 64 * blocks.start
        scales = (_block_scale(halves[0], skipped, start), _block_scale(halves[1], skipped, start))
        total = totals[0]
        row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
        products = _multiply((gl.full_like(total, 0.0),), runs, x, layout, pipeline)
        totals = (total + products[0] * gl.where(row & 8 == 0, scales[0], scales[1]),)
    else:
        totals = _multiply(totals, runs, x, layout, pipeline)
    return totals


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
    fetch(halves[0], slot, skipped, index * (tile.depth * tile.reach), pipeline.read_once)
    fetch(halves[1], slot, skipped, index * (tile.depth * tile.reach), pipeline.read_once)


@gluon.jit
def _next(index: gl.tensor, count: gl.constexpr) -> gl.tensor:
    return gl.where(index == count - 1, 0, index + 1)


@gluon.constexpr_function
def _blocks(step: int, depth: int, columns: int) -> range:
    """A step's blocks of 64, in a fetch that has `columns`. The scales of others may be NaN."""
    return range(step * depth // 64, min(step * depth + depth, columns) // 64)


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
    first, count, early = place
    tile: gl.constexpr = pipeline.tile
    columns: gl.constexpr = projection.weights.layout.columns
    steps: gl.constexpr = pipeline.steps
    reach: gl.constexpr = tile.reach
    ahead: gl.constexpr = pipeline.ahead
    stages: gl.constexpr = pipeline.stages
    slots: gl.constexpr = pipeline.slots

    runs = 1
    if tile.blocks > 1:
        left = projection.weights.layout.rows - halves[0].first
        runs = gl.minimum(gl.cdiv(left, pipeline.outputs), tile.blocks)
    for index in gl.static_range(slots):
        _fetch_weights(halves, index, gl.to_tensor(index), runs, pipeline)
    if projection.activation is None:
        await_rows(plan, early, first, columns)  # the weights above have started to move
    pieces = open_pieces(source, projection, plan, (first, count), width, pipeline)
    for index in gl.static_range(ahead):
        if index < steps:
            fetch_tokens(pieces, index, index * tile.depth, columns)
        async_copy.commit_group()

    span: gl.constexpr = reach * tile.depth
    whole: gl.constexpr = columns // span
    fetches: gl.constexpr = triton.cdiv(steps, reach)
    stage, free, slot = 0, ahead % stages, 0
    for run in range(runs):
        skipped = run * pipeline.outputs
        terms = (row_terms(halves[0], skipped), row_terms(halves[1], skipped))
        totals = [zeros(tile.rows, piece[0].shape[1]) for piece in pieces]
        # The whole fetches, then the blocks that are left over.
        for last in gl.static_range(2):
            for turn in range(whole * last, whole + last):
                for part in gl.static_range(steps - whole * reach if last else reach):
                    async_copy.wait_group(ahead - 1)
                    x = [piece[0].index(stage) for piece in pieces]
                    totals = _step(
                        *(totals, halves, x, (slot, skipped, turn * span)),
                        *(_blocks(part, tile.depth, columns % span if last else span), pipeline),
                    )
                    if ahead < steps:
                        start = turn * reach + part + ahead
                        if tile.blocks > 1:
                            wraps = (start >= steps) & (run + 1 < runs)
                            start = gl.where(wraps, start - steps, start)
                        fetch_tokens(pieces, free, start * tile.depth, columns)
                    if part == reach - 1:
                        if slots < tile.blocks * fetches:
                            later = run * fetches + turn + slots
                            _fetch_weights(halves, slot, later, runs, pipeline)
                        slot = _next(slot, slots)
                    async_copy.commit_group()
                    stage, free = _next(stage, stages), _next(free, stages)
        totals = await_products(totals, 0)
        if tile.blocks == 1:
            _release(halves, pieces)
        for index in gl.static_range(len(pieces)):
            rows = pieces[index][2:] + (skipped,)
            write(totals[index], projection, plan, halves, terms, out, rows)
    if tile.blocks > 1:
        _release(halves, pieces)
    if projection.activation is not None:
        left = projection.weights.layout.rows - halves[0].first
        hand_over(plan, early, first, gl.minimum(left, tile.blocks * pipeline.outputs))


@gluon.jit
def _release(halves: gl.tuple, pieces: gl.tuple) -> None:
    """Stores reuse this memory, which must stay reserved until the last copies land."""
    async_copy.wait_group(0)
    for index in gl.static_range(len(pieces)):
        pieces[index][0]._keep_alive()
    keep_rings(halves[0])
    keep_rings(halves[1])


@gluon.jit(do_not_specialize=["early"])
def _packed_gemm(
    source: gl.tensor,
    projection: Projection,
    plan: Plan,
    out: gl.tensor,
    early: gl.tensor | None,
    tokens: gl.constexpr,
    pipeline: gl.constexpr,
    groups: gl.constexpr,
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
            above = open_rings(layout, tile, slots, groups)
            below = open_rings(layout, tile, slots, groups)
            _run_tile(
                *(source, projection, plan, out),
                (
                    Half(projection.gate, expert, start, up, groups, above),
                    Half(projection.weights, expert, second, up, groups, below),
                ),
                *((first, count, early), widths[index], pipeline),
            )


def _constants(projection: Projection, tokens: int, tile: Tile) -> tuple[Pipeline, Groups]:
    layout = projection.weights.layout.value
    stepwise = layout.scaled_after and layout.group_columns > 0
    gates, once = projection.gated.value, is_read_once(projection.weights, tokens)
    pipeline = pipeline_of(
        tile, tokens, layout.columns, gated=gates, stepwise=stepwise, read_once=once
    )
    return pipeline, groups_of((projection.gate, projection.weights), tile.depth * tile.reach)


def packed_gemm(
    launcher: Launcher,
    source: torch.Tensor,
    projection: Projection,
    plan: Plan,
    out: torch.Tensor,
    tokens: int,
    tile: Tile,
) -> None:
    """A gated tile takes half of `tile.rows` from the gate."""
    pipeline, groups = launcher.keep(lambda: _constants(projection, tokens, tile))
    columns = -(-out.shape[1] // (pipeline.outputs * tile.blocks))
    launcher.start(
        *(_packed_gemm, plan.tiles.numel() // 4 * columns),
        *(source, projection, plan, out, early_rows(plan, tokens)),
        *(tokens, pipeline, groups, columns),
        num_warps=tile.warps,
        maxnreg=tile.registers or pipeline.registers,
        launch_pdl=True,
    )
