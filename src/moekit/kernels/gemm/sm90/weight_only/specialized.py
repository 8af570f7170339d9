"""The kernel's persistent, warp-specialized form, for W4A8's large batches.

One program stays on each SM. A producer warpgroup claims tiles and copies their operands, so the
next tile's are on their way while two consumer warpgroups store this one. The consumers meet at no
barrier that both wait at before a tile's end, so one decodes and scales while the other multiplies.

Tokens pass through a ring of stages, which have the mbarriers. Weights come by TMA and pass through
slots, each of which arrives with the first stage that uses it.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.barriers import automatic_barriers, end_turns, start_turns
from moekit.kernels.gemm.sm90.gluon_names import barrier, tma_load
from moekit.kernels.gemm.sm90.ring import announce, receive, view, wait_empty, wait_full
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
from moekit.kernels.gemm.sm90.weight_only.tiled import run_unfolded
from moekit.kernels.gemm.sm90.weight_only.weights import (
    Half,
    fetch_groups,
    first_row,
    open_rings,
    scale_at,
)
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait
from moekit.kernels.permutation import DOWN_CLAIMS, UP_CLAIMS, Permutation, locate


class _Signals(NamedTuple):
    """The part of a `Ring` that its functions for waiting and announcing use."""

    notes: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _open_signals(stages: gl.constexpr) -> _Signals:
    signals = _Signals(
        gl.allocate_shared_memory(gl.int32, [stages, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(stages):
        mbarrier.init(signals.full.index(stage), 129)  # each producer thread, and one for TMA
        mbarrier.init(signals.empty.index(stage), 32 * gl.num_warps())
    hopper.fence_async_shared()
    return signals


@gluon.jit
def _arrive(mbarriers: gl.shared_memory_descriptor, stage: gl.tensor) -> None:
    """Each thread for itself, once its copies have landed. Other arrivals need a barrier first."""
    automatic_barriers(False)
    async_copy.mbarrier_arrive(mbarriers.index(stage), increment_count=False)
    automatic_barriers(True)


@gluon.jit
def _load_tile(
    source: Matrix,
    signals: _Signals,
    halves: gl.tuple,
    maps: gl.tuple,
    pieces: gl.tuple,
    progress: gl.tuple,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """`progress` is the next step and slot, and the last step to read each slot from there on."""
    step, slot, ends = progress
    tile: gl.constexpr = mainloop.tile
    words: gl.constexpr = halves[0].rings.words.shape[2]
    for k in range(mainloop.steps):
        stage = wait_empty(signals, step + k)
        full = signals.full.index(stage)
        if k % tile.stages_per_fetch == 0:
            wait_empty(signals, gl.maximum(step + k, ends[0] + mainloop.stages))
            mbarrier.expect(full, 4 * words * tile.block_n)
            for side in gl.static_range(2):
                target = view(
                    halves[side].rings.words.index(slot), [1, tile.block_n // 2, words], 3
                )
                at = [halves[side].expert, first_row(halves[side], 0), k * (tile.block_k // 8)]
                tma_load(maps[side], at, full, target)
                fetch_groups(halves[side], slot, 0, k * tile.block_k)
            slot = next_of(slot, mainloop.slots)
            ends = ends[1:] + (step + gl.minimum(k + tile.stages_per_fetch, mainloop.steps) - 1,)
        else:
            mbarrier.arrive(full)
        fetch_tokens(source, pieces, stage, k, mainloop)
        _arrive(signals.full, stage)
    return step + mainloop.steps, slot, ends


@gluon.jit
def _produce(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    maps: gl.tuple,
    signals: _Signals,
    rings: gl.tuple,
    plan: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    mainloop: gl.constexpr = plan.mainloop
    groups: gl.constexpr = plan.groups
    slots: gl.constexpr = mainloop.slots
    up: gl.constexpr = projection.activation is not None
    counter = permutation.counters + (UP_CLAIMS if up else DOWN_CLAIMS)
    total = gl.load(permutation.counters, cache_modifier=".cg") * column_tiles
    work, step, slot, turn = gl.program_id(0), 0, 0, 0
    ends = ()
    for _ in gl.static_range(slots):
        ends += (gl.to_tensor(-mainloop.stages),)
    first_work = gl.maximum(gl.minimum(work, total - 1), 0)
    place = locate(permutation, first_work, column_tiles, mainloop.block_m)
    while work < total:
        expert, column, first, count = place
        pieces = aim_pieces(source, projection, permutation, rings[0], (first, count), mainloop)
        # The next tile is claimed first, as the ring is too short to hide that later.
        work = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        announce(signals, step, place)
        fetch_row_scales(pieces, turn, mainloop)
        place = locate(permutation, gl.minimum(work, total - 1), column_tiles, mainloop.block_m)
        column *= mainloop.outputs
        second = column + (mainloop.outputs - mainloop.tile.block_n // 2)
        step, slot, ends = _load_tile(
            *(source, signals),
            (
                Half(projection.gate, expert, column, False, groups, rings[1]),
                Half(projection.weights, expert, second, False, groups, rings[2]),
            ),
            *(maps, pieces, (step, slot, ends), mainloop),
        )
        turn = next_of(turn, mainloop.stages + 1)
    # A tile of no rows stops the consumers.
    stage = announce(signals, step, (0, 0, 0, 0))
    mbarrier.arrive(signals.full.index(stage))
    _arrive(signals.full, stage)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _multiply_tile(
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    signals: _Signals,
    rings: gl.tuple,
    halves: gl.tuple,
    at: gl.tuple,
    width: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tensor:
    """It says whether a scale was out of range for folding."""
    step, slot, turn, first, count = at
    tile: gl.constexpr = mainloop.tile
    columns: gl.constexpr = projection.weights.layout.columns
    per_fetch: gl.constexpr = tile.stages_per_fetch
    span: gl.constexpr = per_fetch * tile.block_k
    whole: gl.constexpr = columns // span

    terms = (row_terms(halves[0], 0), row_terms(halves[1], 0))
    firsts = (0, 0)
    if mainloop.folded:
        start = (slot, gl.to_tensor(0))
        firsts = (
            scale_at(halves[0], start, 0, 0)[0] & 0xFF,
            scale_at(halves[1], start, 0, 0)[0] & 0xFF,
        )
    stage = gl.to_tensor(0)
    state = start_tile(stage_of(rings, stage, turn, width, mainloop), firsts, mainloop)
    # The whole fetches, then the blocks that are left over.
    for last in gl.static_range(2):
        for fetch in range(whole * last, whole + last):
            for part in gl.static_range(mainloop.steps - whole * per_fetch if last else per_fetch):
                automatic_barriers(False)
                before, stage = stage, wait_full(signals, step)
                automatic_barriers(True)
                state = run_step(
                    *(state, halves, stage_of(rings, stage, turn, width, mainloop)),
                    (slot, 0, fetch * span),
                    *(blocks_of(part, tile.block_k, columns % span if last else span), mainloop),
                )
                # With MMAs pending, only the stage before is free.
                if not mainloop.pending:
                    _arrive(signals.empty, stage)
                elif fetch + part > 0:
                    _arrive(signals.empty, before)
                step += 1
            slot = next_of(slot, mainloop.slots)
    if mainloop.pending:
        state = (wait_mma(state[0], 0),) + state[1:]
        _arrive(signals.empty, stage)
    rows = (stage_of(rings, stage, turn, width, mainloop), first, count, 0)
    return end_tile(state, projection, permutation, halves, terms, out, rows, mainloop)


@gluon.jit
def _consume(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    signals: _Signals,
    rings: gl.tuple,
    plan: gl.constexpr,
    unfolded: gl.constexpr,
) -> None:
    mainloop: gl.constexpr = plan.mainloop
    groups: gl.constexpr = plan.groups
    widths: gl.constexpr = mainloop.widths
    fetches: gl.constexpr = triton.cdiv(mainloop.steps, mainloop.tile.stages_per_fetch)
    step, slot, turn = 0, 0, 0
    if mainloop.promotes:
        start_turns()
    place = receive(signals, step)
    while place[3] > 0:
        expert, column, first, count = place
        column *= mainloop.outputs
        second = column + (mainloop.outputs - mainloop.tile.block_n // 2)
        out_of_range = False
        for index in gl.static_range(1, len(widths)):
            if (count > widths[index - 1]) & (count <= widths[index]):
                out_of_range = _multiply_tile(
                    *(projection, permutation, out, signals, rings[0]),
                    (
                        Half(projection.gate, expert, column, False, groups, rings[1]),
                        Half(projection.weights, expert, second, False, groups, rings[2]),
                    ),
                    *((step, slot, turn, first, count), widths[index], mainloop),
                )
        if mainloop.folded:
            if out_of_range:
                again = (expert, column, first, count)
                run_unfolded(
                    source, projection, permutation, out, again, mainloop.outputs, unfolded
                )
        step += mainloop.steps
        slot = (slot + fetches) % mainloop.slots
        turn = next_of(turn, mainloop.stages + 1)
        barrier()  # before the next store reuses this one's memory
        place = receive(signals, step)
    if mainloop.promotes:
        end_turns()


@gluon.jit
def specialized_weight_only_gemm(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    gate_map: tma.tensor_descriptor,
    weight_map: tma.tensor_descriptor,
    plan: gl.constexpr,
    unfolded: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    mainloop: gl.constexpr = plan.mainloop
    groups: gl.constexpr = plan.groups
    layout: gl.constexpr = projection.weights.layout
    signals = _open_signals(mainloop.stages)
    # The producer can be a tile for each stage ahead of one that is being stored.
    rings = (
        open_pieces(source, mainloop.block_m, mainloop.stages + 1, mainloop),
        open_rings(layout, mainloop, groups),
        open_rings(layout, mainloop, groups),
    )
    maps = (gate_map, weight_map)
    pdl_wait()
    gl.warp_specialize(
        [
            (_consume, (source, projection, permutation, out, signals, rings, plan, unfolded)),
            (_produce, (source, projection, permutation, maps, signals, rings, plan, column_tiles)),
        ],
        [4],
        [40],
    )
