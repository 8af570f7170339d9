"""The grouped GEMM for quantized weights and 16-bit activations.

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
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.tile_dependency import signal_rows, wait_for_rows
from moekit.kernels.gemm.sm90.weight_only.activations import fetch_tokens, open_pieces
from moekit.kernels.gemm.sm90.weight_only.epilogue import row_terms, write
from moekit.kernels.gemm.sm90.weight_only.mainloop import Mainloop
from moekit.kernels.gemm.sm90.weight_only.mma import multiply, wait_mma, zeros
from moekit.kernels.gemm.sm90.weight_only.weights import (
    Half,
    fetch,
    keep_rings,
    open_rings,
    read,
    scale_loads_of,
)
from moekit.kernels.launcher import Launcher
from moekit.kernels.pdl import pdl_wait
from moekit.kernels.permutation import Permutation, locate
from moekit.kernels.triton_compat import keep_alive


@gluon.jit
def _multiply(
    accs: gl.tuple,
    runs: gl.tuple,
    x: gl.tuple,
    layout: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    pending: gl.constexpr = mainloop.pending
    for index in gl.static_range(2 * len(runs) // mainloop.batch):
        accs = multiply(accs, runs, x, layout, index, mainloop.batch)
        accs = wait_mma(accs, pending if pending else 1)
    if not pending:
        accs = wait_mma(accs, 0)
    return accs


@gluon.jit
def _block_scale(half: Half, skipped: gl.tensor, start: gl.tensor) -> gl.tensor:
    """A half lies within one block of rows, and a step within one block of columns."""
    row = gl.minimum(half.first + skipped, half.matrix.layout.rows - 1)
    return scale_after(half.matrix, half.expert, row, True, start)


@gluon.jit
def _step(
    accs: gl.tuple,
    halves: gl.tuple,
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """Some `blocks` of the fetch that began at column `start`."""
    slot, skipped, start = at
    layout: gl.constexpr = halves[0].matrix.layout
    runs = read(halves, slot, start, blocks, x[0].dtype)
    if layout.scaled_after and layout.group_columns:
        start += 64 * blocks.start
        scales = (_block_scale(halves[0], skipped, start), _block_scale(halves[1], skipped, start))
        acc = accs[0]
        row = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None]
        partial = _multiply((gl.full_like(acc, 0.0),), runs, x, layout, mainloop)
        accs = (acc + partial[0] * gl.where(row & 8 == 0, scales[0], scales[1]),)
    else:
        accs = _multiply(accs, runs, x, layout, mainloop)
    return accs


@gluon.jit
def _fetch_weights(
    halves: gl.tuple, slot: gl.tensor, index: gl.tensor, runs: gl.tensor, mainloop: gl.constexpr
) -> None:
    """The `index`th fetch. They go through one run's columns, then the next run's."""
    tile: gl.constexpr = mainloop.tile
    skipped = 0
    if tile.blocks_per_program > 1:
        fetches: gl.constexpr = mainloop.steps // tile.stages_per_fetch
        skipped = index // fetches * mainloop.outputs
        index = gl.where(index < runs * fetches, index % fetches, fetches)
    fetch(
        halves[0], slot, skipped, index * (tile.block_k * tile.stages_per_fetch), mainloop.read_once
    )
    fetch(
        halves[1], slot, skipped, index * (tile.block_k * tile.stages_per_fetch), mainloop.read_once
    )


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
    permutation: Permutation,
    out: gl.tensor,
    halves: gl.tuple,
    place: gl.tuple,
    width: gl.constexpr,
    mainloop: gl.constexpr,
) -> None:
    first, count, early = place
    tile: gl.constexpr = mainloop.tile
    columns: gl.constexpr = projection.weights.layout.columns
    steps: gl.constexpr = mainloop.steps
    per_fetch: gl.constexpr = tile.stages_per_fetch
    ahead: gl.constexpr = mainloop.ahead
    stages: gl.constexpr = mainloop.stages
    slots: gl.constexpr = mainloop.slots

    runs = 1
    if tile.blocks_per_program > 1:
        left = projection.weights.layout.rows - halves[0].first
        runs = gl.minimum(gl.cdiv(left, mainloop.outputs), tile.blocks_per_program)
    for index in gl.static_range(slots):
        _fetch_weights(halves, index, gl.to_tensor(index), runs, mainloop)
    if projection.activation is None:
        wait_for_rows(permutation, early, first, columns)  # the weights above have started to move
    pieces = open_pieces(source, projection, permutation, (first, count), width, mainloop)
    for index in gl.static_range(ahead):
        if index < steps:
            fetch_tokens(pieces, index, index * tile.block_k, columns)
        async_copy.commit_group()

    span: gl.constexpr = per_fetch * tile.block_k
    whole: gl.constexpr = columns // span
    fetches: gl.constexpr = triton.cdiv(steps, per_fetch)
    stage, free, slot = 0, ahead % stages, 0
    for run in range(runs):
        skipped = run * mainloop.outputs
        terms = (row_terms(halves[0], skipped), row_terms(halves[1], skipped))
        accs = [zeros(tile.block_n, piece[0].shape[1]) for piece in pieces]
        # The whole fetches, then the blocks that are left over.
        for last in gl.static_range(2):
            for turn in range(whole * last, whole + last):
                for part in gl.static_range(steps - whole * per_fetch if last else per_fetch):
                    async_copy.wait_group(ahead - 1)
                    x = [piece[0].index(stage) for piece in pieces]
                    accs = _step(
                        *(accs, halves, x, (slot, skipped, turn * span)),
                        *(_blocks(part, tile.block_k, columns % span if last else span), mainloop),
                    )
                    if ahead < steps:
                        start = turn * per_fetch + part + ahead
                        if tile.blocks_per_program > 1:
                            wraps = (start >= steps) & (run + 1 < runs)
                            start = gl.where(wraps, start - steps, start)
                        fetch_tokens(pieces, free, start * tile.block_k, columns)
                    if part == per_fetch - 1:
                        if slots < tile.blocks_per_program * fetches:
                            later = run * fetches + turn + slots
                            _fetch_weights(halves, slot, later, runs, mainloop)
                        slot = _next(slot, slots)
                    async_copy.commit_group()
                    stage, free = _next(stage, stages), _next(free, stages)
        accs = wait_mma(accs, 0)
        if tile.blocks_per_program == 1:
            _release(halves, pieces)
        for index in gl.static_range(len(pieces)):
            rows = pieces[index][2:] + (skipped,)
            write(accs[index], projection, permutation, halves, terms, out, rows)
    if tile.blocks_per_program > 1:
        _release(halves, pieces)
    if projection.activation is not None:
        left = projection.weights.layout.rows - halves[0].first
        signal_rows(
            permutation, early, first, gl.minimum(left, tile.blocks_per_program * mainloop.outputs)
        )


@gluon.jit
def _release(halves: gl.tuple, pieces: gl.tuple) -> None:
    """Stores reuse this memory, which must stay reserved until the last copies land."""
    async_copy.wait_group(0)
    for index in gl.static_range(len(pieces)):
        keep_alive(pieces[index][0])
    keep_rings(halves[0])
    keep_rings(halves[1])


@gluon.jit(do_not_specialize=["early"])
def _weight_only_gemm(
    source: gl.tensor,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    early: gl.tensor | None,
    block_m: gl.constexpr,
    mainloop: gl.constexpr,
    groups: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    tile: gl.constexpr = mainloop.tile
    layout: gl.constexpr = projection.weights.layout
    up: gl.constexpr = projection.activation is not None
    if up:
        pdl_wait()
    expert, column, first, count = locate(permutation, gl.program_id(0), column_tiles, block_m)
    if not up and count == 0:
        pdl_wait()
    start = column * (mainloop.outputs * tile.blocks_per_program)
    second = start + (mainloop.outputs - tile.block_n // 2)
    slots: gl.constexpr = mainloop.slots
    widths: gl.constexpr = mainloop.widths
    for index in gl.static_range(1, len(widths)):
        if (count > widths[index - 1]) & (count <= widths[index]):
            above = open_rings(layout, tile, slots, groups)
            below = open_rings(layout, tile, slots, groups)
            _run_tile(
                *(source, projection, permutation, out),
                (
                    Half(projection.gate, expert, start, up, groups, above),
                    Half(projection.weights, expert, second, up, groups, below),
                ),
                *((first, count, early), widths[index], mainloop),
            )


def weight_only_gemm(
    launcher: Launcher,
    source: torch.Tensor,
    projection: Projection,
    permutation: Permutation,
    out: torch.Tensor,
    mainloop: Mainloop,
    early: int | None,
) -> None:
    """A gated tile takes half of its `block_n` from the gate. For `early`, see `signal_rows`."""
    tile, halves = mainloop.tile, (projection.gate, projection.weights)
    groups = launcher.keep(lambda: scale_loads_of(halves, tile.block_k * tile.stages_per_fetch))
    columns = -(-out.shape[1] // (mainloop.outputs * tile.blocks_per_program))
    launcher.start(
        *(_weight_only_gemm, permutation.tiles.numel() // 4 * columns),
        *(source, projection, permutation, out, early, mainloop.block_m, mainloop, groups, columns),
        num_warps=tile.num_warps,
        maxnreg=mainloop.max_registers,
        launch_pdl=True,
    )
