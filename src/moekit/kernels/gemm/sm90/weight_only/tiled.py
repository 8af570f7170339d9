"""A tile in the kernel's plain form, where a program's warps both copy and multiply."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moekit.kernels.decoders import address
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.gluon_names import barrier
from moekit.kernels.gemm.sm90.tile_dependency import wait_for_rows
from moekit.kernels.gemm.sm90.weight_only.activations import (
    aim_pieces,
    fetch_row_scales,
    fetch_tokens,
    open_pieces,
    stage_of,
)
from moekit.kernels.gemm.sm90.weight_only.epilogue import row_terms
from moekit.kernels.gemm.sm90.weight_only.mma import wait_mma
from moekit.kernels.gemm.sm90.weight_only.step import (
    blocks_of,
    end_tile,
    next_of,
    run_step,
    start_tile,
)
from moekit.kernels.gemm.sm90.weight_only.weights import (
    Half,
    fetch_groups,
    fetch_words,
    keep_rings,
    lanes,
    open_rings,
    padded,
    weight_rows,
)
from moekit.kernels.operands import Matrix
from moekit.kernels.permutation import Permutation
from moekit.kernels.triton_compat import keep_alive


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
    start = index * (tile.block_k * tile.stages_per_fetch)
    for side in gl.static_range(2):
        fetch_words(halves[side], slot, skipped, start, mainloop.read_once)
        fetch_groups(halves[side], slot, skipped, start)


@gluon.jit
def _first_scales(half: Half, skipped: gl.tensor) -> gl.tensor:
    row = weight_rows(half, skipped, lanes(1, gl.num_warps()))
    return gl.load(address(half.matrix, "scale", half.expert, row, 0)).to(gl.int32)


@gluon.jit
def _run_halves(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    halves: gl.tuple,
    place: gl.tuple,
    width: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tensor:
    first, count, early = place
    tile: gl.constexpr = mainloop.tile
    columns: gl.constexpr = source.layout.columns
    steps: gl.constexpr = mainloop.steps
    per_fetch: gl.constexpr = tile.stages_per_fetch
    ahead: gl.constexpr = mainloop.ahead
    stages: gl.constexpr = mainloop.stages
    slots: gl.constexpr = mainloop.slots

    runs = 1
    if tile.blocks_per_program > 1:
        left = padded(projection.weights.layout.rows) - halves[0].first
        runs = gl.minimum(gl.cdiv(left, mainloop.outputs), tile.blocks_per_program)
    for index in gl.static_range(slots):
        _fetch_weights(halves, index, gl.to_tensor(index), runs, mainloop)
    if projection.activation is None:
        wait_for_rows(permutation, early, first, columns)  # the weights above have started to move
    rings = open_pieces(source, width, 1, mainloop)
    pieces = aim_pieces(source, projection, permutation, rings, (first, count), mainloop)
    fetch_row_scales(pieces, 0, mainloop)
    for index in gl.static_range(ahead):
        if index < steps:
            fetch_tokens(source, pieces, gl.to_tensor(index), gl.to_tensor(index), mainloop)
        async_copy.commit_group()

    span: gl.constexpr = per_fetch * tile.block_k
    whole: gl.constexpr = columns // span
    fetches: gl.constexpr = triton.cdiv(steps, per_fetch)
    refills: gl.constexpr = slots < tile.blocks_per_program * fetches
    stage, free, slot, out_of_range = 0, ahead % stages, 0, False
    for run in range(runs):
        skipped = run * mainloop.outputs
        terms = (row_terms(halves[0], skipped), row_terms(halves[1], skipped))
        firsts = (0, 0)
        if mainloop.folded:
            firsts = (_first_scales(halves[0], skipped), _first_scales(halves[1], skipped))
        state = start_tile(stage_of(rings, stage, 0, width, mainloop), firsts, mainloop)
        # The whole fetches, then the blocks that are left over.
        for last in gl.static_range(2):
            for turn in range(whole * last, whole + last):
                for part in gl.static_range(steps - whole * per_fetch if last else per_fetch):
                    async_copy.wait_group(ahead - 1)
                    state = run_step(
                        *(state, halves, stage_of(rings, stage, 0, width, mainloop)),
                        (slot, skipped, turn * span),
                        *(
                            blocks_of(part, tile.block_k, columns % span if last else span),
                            mainloop,
                        ),
                    )
                    if ahead < steps or (part == per_fetch - 1 and refills):
                        barrier()  # every warp is done with what is refilled
                    if ahead < steps:
                        later = turn * per_fetch + part + ahead
                        if tile.blocks_per_program > 1:
                            wraps = (later >= steps) & (run + 1 < runs)
                            later = gl.where(wraps, later - steps, later)
                        fetch_tokens(source, pieces, free, later, mainloop)
                    if part == per_fetch - 1:
                        if refills:
                            later = run * fetches + turn + slots
                            _fetch_weights(halves, slot, later, runs, mainloop)
                        slot = next_of(slot, slots)
                    async_copy.commit_group()
                    stage, free = next_of(stage, stages), next_of(free, stages)
        state = (wait_mma(state[0], 0, False),) + state[1:]
        if tile.blocks_per_program == 1:
            _release(halves, rings, mainloop)
        rows = (stage_of(rings, stage, 0, width, mainloop), first, count, skipped)
        out_of_range |= end_tile(state, projection, permutation, halves, terms, out, rows, mainloop)
    if tile.blocks_per_program > 1:
        _release(halves, rings, mainloop)
    return out_of_range


@gluon.jit
def _release(halves: gl.tuple, rings: gl.tuple, mainloop: gl.constexpr) -> None:
    """Stores reuse this memory, which must stay reserved until the last copies land."""
    async_copy.wait_group(0)
    for index in gl.static_range(len(rings)):
        keep_alive(rings[index][0])
        if mainloop.token_groups:
            keep_alive(rings[index][1])
    keep_rings(halves[0])
    keep_rings(halves[1])


@gluon.jit
def run_tile(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    place: gl.tuple,
    width: gl.constexpr,
    plan: gl.constexpr,
) -> gl.tensor:
    """It says whether a scale was out of range for folding, so that it wrote wrong values."""
    expert, column, first, count, early = place
    mainloop: gl.constexpr = plan.mainloop
    groups: gl.constexpr = plan.groups
    layout: gl.constexpr = projection.weights.layout
    shuffled: gl.constexpr = projection.activation is not None and not mainloop.in_fp8
    above, below = open_rings(layout, mainloop, groups), open_rings(layout, mainloop, groups)
    second = column + (mainloop.outputs - mainloop.tile.block_n // 2)
    return _run_halves(
        *(source, projection, permutation, out),
        (
            Half(projection.gate, expert, column, shuffled, groups, above),
            Half(projection.weights, expert, second, shuffled, groups, below),
        ),
        *((first, count, early), width, mainloop),
    )


@gluon.jit
def run_unfolded(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    place: gl.tuple,
    outputs: gl.constexpr,
    unfolded: gl.constexpr,
) -> None:
    """A tile again, in pieces so small that they need little code and shared memory."""
    expert, column, first, count = place
    width: gl.constexpr = unfolded.mainloop.block_m
    stop = gl.minimum(column + outputs, projection.weights.layout.rows)
    for start in range(column, stop, unfolded.mainloop.outputs):
        for done in range(0, count, width):
            run_tile(
                *(source, projection, permutation, out),
                (expert, start, first + done, gl.minimum(count - done, width), None),
                *(width, unfolded),
            )
