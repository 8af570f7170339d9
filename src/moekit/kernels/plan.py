"""The plan that every grouped GEMM follows: routes sorted by expert, and cut into tiles.

A pair is one (token, slot), numbered token * top_k + slot. A row is a pair's place once sorted;
holes get none. Integer atomics stand in for a sort, so the order inside an expert varies between
runs, but rows do not interact and no output bit depends on it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels.cargo import NO_CARGO, Cargo, carry
from moekit.kernels.overlap import await_previous, overlaps, start_next
from moekit.kernels.router import Logits, route_tokens

# An expert's tiles run in bands of this many, whose rows stay in L2 while the weights pass once.
_BAND = tl.constexpr(16)
_MOST_PLANNERS = 128
# Atomics on one cache line wait for each other, so every expert's cursor has its own.
_CURSOR_STRIDE = tl.constexpr(32)


@dataclass(frozen=True)
class Sizes:
    top_k: int
    experts: int  # that ids refer to
    local_experts: int

    @property
    def bins(self) -> int:
        return max(32, 1 << (self.local_experts - 1).bit_length())


class Routes(NamedTuple):
    """A contiguous `Routing`, as kernels take it."""

    ids: Any
    weights: Any
    expert_map: Any
    sizes: Any  # a constexpr Sizes


class Plan(NamedTuple):
    pair_of_row: Any
    row_of_pair: Any  # -1 for a hole
    tiles: Any  # [most tiles, 4]: the expert, and its band's first tile, first row and rows
    counters: Any  # the number of tiles, then a zero for each GEMM that claims work from a counter
    finished: Any  # a zero at each tile's first row, for `hopper.handover`


@triton.jit
def local_expert(routes: Routes, ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Indexes into the weights, and -1 for holes and where not `live`."""
    live &= (ids >= 0) & (ids < routes.sizes.experts)
    if routes.expert_map is not None:
        ids = tl.load(routes.expert_map + ids, live, -1, cache_modifier=".cg")
    return tl.where(live, ids, -1).to(tl.int32)


@triton.jit
def locate(
    plan: Plan, work: tl.tensor, column_tiles: tl.constexpr, tokens: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A unit of work's expert, tile of weight rows, first row, and rows: 0 past the plan's end."""
    entry = plan.tiles + work // column_tiles * 4
    expert = tl.load(entry, cache_modifier=".cg")
    first_tile = tl.load(entry + 1, cache_modifier=".cg")
    first_row = tl.load(entry + 2, cache_modifier=".cg")
    rows = tl.load(entry + 3, cache_modifier=".cg")
    span = tl.maximum((rows + tokens - 1) // tokens, 1)
    local = work - first_tile * column_tiles
    column = local // span
    # The rotation stops the same processors from always drawing the short last tile.
    skipped = (local + column + expert) % span * tokens
    return expert, column, first_row + skipped, tl.minimum(rows - skipped, tokens)


@triton.jit
def _experts_of(routes: Routes, pair: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return local_expert(routes, tl.load(routes.ids + pair, pair < stop, -1), pair < stop)


@triton.jit
def _histogram(routes: Routes, start: tl.tensor, stop: tl.tensor, block: tl.constexpr) -> tl.tensor:
    bins: tl.constexpr = routes.sizes.bins
    counts = tl.zeros([bins], tl.int32)
    for first in range(start, stop, block):
        expert = _experts_of(routes, first + tl.arange(0, block), stop)
        counts += tl.histogram(expert, bins, mask=expert >= 0)
    return counts


@triton.jit(do_not_specialize=["pairs", "share", "settled"])
def _count(
    routes: Routes,
    counts: tl.tensor,
    pairs: tl.tensor,
    share: tl.tensor,
    settled: tl.tensor,
    block: tl.constexpr,
) -> None:
    if settled != 0:
        start_next()
    await_previous()
    start = tl.program_id(0) * share
    found = _histogram(routes, start, tl.minimum(start + share, pairs), block)
    tl.store(counts + tl.program_id(0) * routes.sizes.bins + tl.arange(0, routes.sizes.bins), found)


@triton.jit(
    do_not_specialize=["pairs", "share", "tokens", "first_row", "most_tiles", "settled"],
)
def _place(
    logits: Logits,
    routes: Routes,
    counts: tl.tensor | None,
    cursors: tl.tensor,
    plan: Plan,
    cargo: Cargo,
    settled: tl.tensor,
    pairs: tl.tensor,
    share: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    most_tiles: tl.tensor,
    block: tl.constexpr,
    routed: tl.constexpr,
) -> None:
    """Each planner places its share of the pairs, and redoes the prefix sums to save a launch."""
    bins: tl.constexpr = routes.sizes.bins
    planner, planners = tl.program_id(0), tl.cdiv(pairs, share)
    if planner >= planners:
        if settled == 0:
            await_previous()
        start_next()
        carry(cargo, planner - planners, pairs // routes.sizes.top_k)
        return
    await_previous()
    if logits.raw is not None:
        route_tokens(logits, routes.ids, routes.weights, 0, pairs // routes.sizes.top_k, routed)
        tl.debug_barrier()

    start = planner * share
    stop = tl.minimum(start + share, pairs)
    experts = tl.arange(0, bins)
    before = tl.zeros([bins], tl.int32)
    if counts is None:
        rows = _histogram(routes, start, stop, block)
    else:
        rows = before
        # A row at a time: Triton's sum across warps has bank conflicts that cost 5 microseconds.
        for first in range(0, planners, 16):
            for offset in tl.static_range(16):
                other = first + offset
                theirs = tl.load(counts + other * bins + experts, other < planners, 0)
                rows += theirs
                before += tl.where(other < planner, theirs, 0)
    cursors += planner * bins * _CURSOR_STRIDE
    # A whole sector each, or the first atomic would wait for memory to supply the rest.
    sector = experts[:, None] * _CURSOR_STRIDE + tl.arange(0, 8)[None, :]
    tl.store(cursors + sector, before[:, None])
    spans = tl.cdiv(rows, tokens)
    row_starts = first_row + tl.cumsum(rows, 0) - rows
    tile_starts = tl.cumsum(spans, 0) - spans
    total = tl.sum(spans)
    counter = tl.arange(0, 4)
    tl.store(plan.counters + counter, tl.where(counter == 0, total, 0), planner == 0)
    tl.debug_barrier()

    for first in range(start, stop, block):
        pair = first + tl.arange(0, block)
        expert = _experts_of(routes, pair, stop)
        live = expert >= 0
        expert = tl.maximum(expert, 0)
        rank = tl.atomic_add(cursors + expert * _CURSOR_STRIDE, 1, live, sem="relaxed", scope="cta")
        row_start = tl.gather(row_starts, expert, 0)
        tile_start = tl.gather(tile_starts, expert, 0)
        count = tl.gather(rows, expert, 0)
        tl.store(plan.row_of_pair + pair, tl.where(live, row_start + rank, -1), pair < stop)
        tl.store(plan.pair_of_row + row_start + rank, pair, live)
        # The pair that opens a tile describes it.
        tile = rank // tokens
        opens = live & (rank == tile * tokens)
        band = tile // _BAND * _BAND
        entry = plan.tiles + (tile_start + tile) * 4
        tl.store(plan.finished + row_start + rank, 0, opens)
        tl.store(entry, expert, opens)
        tl.store(entry + 1, tile_start + band, opens)
        tl.store(entry + 2, row_start + band * tokens, opens)
        tl.store(entry + 3, tl.minimum(count - band * tokens, _BAND * tokens), opens)
        for field in tl.static_range(4):
            unused = (pair >= total) & (pair < most_tiles)
            tl.store(plan.tiles + pair * 4 + field, 0, unused)


def variant(tokens: int, top_k: int) -> tuple[int, bool, int]:
    """The pairs a step, whether one planner does all, and the tokens that it can route itself."""
    pairs = tokens * top_k
    block = 128 if pairs <= 128 else 1024 if 512 < pairs <= 1024 else 512
    routed = 8 if tokens <= 8 and pairs <= 512 else 0
    return block, pairs <= block, routed


def make_plan(
    logits: Logits,
    routes: Routes,
    tokens: int,
    *,
    first_row: int = 0,
    cargo: Cargo = NO_CARGO,
    settled: bool = False,
) -> Plan:
    """Tiles of up to `tokens` rows, from `first_row` on.

    With `logits`, where `variant` allows it, the same launch fills `routes` first.
    `settled` says that the last launch was the router's, which waited for all before it and does
    not touch the cargo. That can then start at once.
    """
    sizes, pairs = routes.sizes.value, routes.ids.numel()
    block, alone, routed = variant(*routes.ids.shape)
    routed = 0 if logits.raw is None else routed
    share = block * triton.cdiv(pairs, block * _MOST_PLANNERS)
    planners = triton.cdiv(pairs, share)
    used = min(pairs, sizes.local_experts)
    most_tiles = used + (pairs - used) // tokens

    # One allocation, in pieces that all start on 16 bytes.
    counted, rows = planners * sizes.bins, first_row + pairs
    lengths = [rows, pairs, 4 * most_tiles, 4, rows, counted * _CURSOR_STRIDE.value, counted]
    lengths = [length + -length % 4 for length in lengths]
    *pieces, cursors, counts = routes.ids.new_empty(sum(lengths), dtype=torch.int32).split(lengths)
    plan, overlap = Plan(*pieces), overlaps(cursors.device)
    # Each warp adds a whole histogram to shared memory, which many experts make slow.
    warps = 4 if block == 128 or (sizes.bins > 256 and block == 512) else 8
    if not alone:
        _count[(planners,)](
            routes, counts, pairs, share, int(settled), block, num_warps=4, launch_pdl=overlap
        )
    _place[(planners + cargo.programs(),)](
        *(logits, routes, None if alone else counts, cursors, plan, cargo, int(settled)),
        *(pairs, share, tokens, first_row, most_tiles, block, routed),
        num_warps=routed or warps,
        launch_pdl=overlap,
    )
    return plan
