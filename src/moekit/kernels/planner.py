"""The kernels that write a plan.

Integer atomics stand in for a sort, so the order inside an expert varies between runs, but rows do
not interact and no output bit depends on it. One program plans a small batch. A large one takes
three launches: to clear each expert's cursor, to route and draw ranks, and to place the pairs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels.cargo import NO_CARGO, Cargo, carry
from moekit.kernels.launching import Launcher
from moekit.kernels.overlap import await_previous, overlaps, start_next
from moekit.kernels.plan import Plan, Routes, local_expert
from moekit.kernels.router import Logits, route_tokens

# An expert's tiles run in bands of this many, whose rows stay in L2 while the weights pass once.
_BAND = tl.constexpr(16)
_ROUTED = tl.constexpr(8)  # tokens a program, one for each warp
# A thread each. With more, Triton takes shared memory, and a processor that is still ranking cannot
# make room for it: the programs then crowd onto a few.
_PLACED = tl.constexpr(256)  # pairs a program
# Atomics on one cache line wait for each other, so every expert's cursor has its own.
_CURSOR_STRIDE = tl.constexpr(32)


class _Cut(NamedTuple):
    pairs: Any
    tokens: Any  # of a tile
    first_row: Any
    most_tiles: Any


@triton.jit
def _experts_of(routes: Routes, pair: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return local_expert(routes, tl.load(routes.ids + pair, pair < stop, -1), pair < stop)


@triton.jit
def _zero(cursors: tl.tensor, bins: tl.constexpr) -> None:
    # A whole sector each, or the first atomic would wait for memory to supply the rest.
    tl.store(cursors + tl.arange(0, bins)[:, None] * _CURSOR_STRIDE + tl.arange(0, 8)[None, :], 0)


@triton.jit
def _draw(cursors: tl.tensor, expert: tl.tensor, scope: tl.constexpr) -> tl.tensor:
    """Each pair's rank among its expert's."""
    return tl.atomic_add(cursors + expert * _CURSOR_STRIDE, 1, expert >= 0, "relaxed", scope)


@triton.jit
def _write(
    plan: Plan, pair: tl.tensor, expert: tl.tensor, rank: tl.tensor, rows: tl.tensor, cut: _Cut
) -> None:
    """Some pairs' part of the plan, from every expert's `rows`."""
    tokens = cut.tokens
    spans = tl.cdiv(rows, tokens)
    total = tl.sum(spans)
    counter = tl.arange(0, 4)
    tl.store(plan.counters + counter, tl.where(counter == 0, total, 0), tl.program_id(0) == 0)
    live = expert >= 0
    expert = tl.maximum(expert, 0)
    row_start = tl.gather(cut.first_row + tl.cumsum(rows, 0) - rows, expert, 0)
    tile_start = tl.gather(tl.cumsum(spans, 0) - spans, expert, 0)
    count = tl.gather(rows, expert, 0)
    tl.store(plan.row_of_pair + pair, tl.where(live, row_start + rank, -1), pair < cut.pairs)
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
        tl.store(plan.tiles + pair * 4 + field, 0, (pair >= total) & (pair < cut.most_tiles))


@triton.jit(do_not_specialize=[*_Cut._fields, "settled"])
def _plan_alone(
    logits: Logits,
    routes: Routes,
    cursors: tl.tensor,
    plan: Plan,
    cargo: Cargo,
    settled: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    most_tiles: tl.tensor,
    block: tl.constexpr,
) -> None:
    """The first program plans, and the others carry."""
    if tl.program_id(0) > 0:
        if settled == 0:
            await_previous()
        start_next()
        carry(cargo, tl.program_id(0) - 1, pairs // routes.sizes.top_k)
        return
    await_previous()
    _zero(cursors, routes.sizes.bins)
    if logits.raw is not None:
        route_tokens(logits, routes.ids, routes.weights, 0, pairs // routes.sizes.top_k, _ROUTED)
    tl.debug_barrier()
    pair = tl.arange(0, block)
    expert = _experts_of(routes, pair, pairs)
    rank = _draw(cursors, expert, "cta")
    rows = tl.histogram(expert, routes.sizes.bins, mask=expert >= 0)
    _write(plan, pair, expert, rank, rows, _Cut(pairs, tokens, first_row, most_tiles))


@triton.jit
def _clear(cursors: tl.tensor, bins: tl.constexpr) -> None:
    await_previous()
    _zero(cursors, bins)


@triton.jit(do_not_specialize=["pairs"])
def _rank(
    logits: Logits,
    routes: Routes,
    cursors: tl.tensor,
    ranks: tl.tensor,
    cargo: Cargo,
    pairs: tl.tensor,
    share: tl.constexpr,
) -> None:
    """Programs that rank lie evenly among those that carry, as only these keep memory busy."""
    tokens, rankers = pairs // routes.sizes.top_k, tl.cdiv(pairs, share).to(tl.int64)
    program, programs = tl.program_id(0), tl.num_programs(0)
    before = ((program * rankers + programs - 1) // programs).to(tl.int32)
    carries = before.to(tl.int64) * programs >= (program + 1) * rankers
    await_previous()
    if carries:
        carry(cargo, program - before, tokens)
        return
    if logits.raw is not None:
        route_tokens(logits, routes.ids, routes.weights, before * _ROUTED, tokens, _ROUTED)
        tl.debug_barrier()
    pair = before * share + tl.arange(0, triton.next_power_of_2(share))
    expert = _experts_of(routes, pair, tl.minimum(pairs, (before + 1) * share))
    tl.store(ranks + pair, _draw(cursors, expert, "gpu"), expert >= 0)


@triton.jit(do_not_specialize=_Cut._fields)
def _place(
    routes: Routes,
    cursors: tl.tensor,
    ranks: tl.tensor,
    plan: Plan,
    pairs: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    most_tiles: tl.tensor,
) -> None:
    """Each program redoes the prefix sums, to save a launch."""
    await_previous()
    pair = tl.program_id(0) * _PLACED + tl.arange(0, _PLACED)
    rows = tl.load(cursors + tl.arange(0, routes.sizes.bins) * _CURSOR_STRIDE)
    rank = tl.load(ranks + pair, pair < pairs, 0)
    expert = _experts_of(routes, pair, pairs)
    _write(plan, pair, expert, rank, rows, _Cut(pairs, tokens, first_row, most_tiles))


def variant(tokens: int, top_k: int, experts: int) -> tuple[int, bool]:
    """The room for pairs of a program that plans alone, or 0, and whether planning can route."""
    pairs = tokens * top_k
    block = 128 if pairs <= 128 else 512 if pairs <= 512 else 1024 if pairs <= 1024 else 0
    # One processor would route alone. For more, a launch of its own is faster.
    return block, not block or (tokens <= _ROUTED.value and block <= 512 and experts <= 512)


def make_plan(
    launcher: Launcher,
    logits: Logits,
    routes: Routes,
    tokens: int,
    *,
    first_row: int = 0,
    cargo: Cargo = NO_CARGO,
    settled: bool = False,
) -> Plan:
    """Tiles of up to `tokens` rows, from `first_row` on.

    With `logits`, where `variant` allows it, this fills `routes` first.
    `settled` says that the last launch was the router's, which waited for all before it and does
    not touch the cargo. That can then start at once.
    """
    sizes, pairs = routes.sizes.value, routes.ids.numel()
    block = variant(routes.ids.shape[0], sizes.top_k, sizes.experts)[0]
    used = min(pairs, sizes.local_experts)
    cut = _Cut(pairs, tokens, first_row, used + (pairs - used) // tokens)

    # One allocation, in pieces that all start on 16 bytes.
    rows = first_row + pairs
    lengths = [sizes.bins * _CURSOR_STRIDE.value, pairs, rows, pairs, 4 * cut.most_tiles, 4, rows]
    lengths = [length + -length % 4 for length in lengths]
    cursors, ranks, *pieces = routes.ids.new_empty(
        sum(lengths), dtype=torch.int32
    ).split_with_sizes(lengths)
    plan, overlap = Plan(*pieces), overlaps(cursors.device)
    if block:
        # Each warp adds a whole histogram to shared memory, which many experts make slow.
        few = logits.raw is None and (block == 128 or (sizes.bins > 256 and block == 512))
        launcher.start(
            *(_plan_alone, 1 + cargo.programs()),
            *(logits, routes, cursors, plan, cargo, int(settled), *cut, block),
            num_warps=4 if few else _ROUTED.value,
            launch_pdl=overlap,
        )
        return plan
    share = _PLACED.value if logits.raw is None else _ROUTED.value * sizes.top_k
    options = {"num_warps": _ROUTED.value, "launch_pdl": overlap}
    programs = -(-pairs // share) + cargo.programs()
    launcher.start(_clear, 1, cursors, sizes.bins, **options)
    launcher.start(_rank, programs, logits, routes, cursors, ranks, cargo, pairs, share, **options)
    programs = -(-pairs // _PLACED.value)
    launcher.start(_place, programs, routes, cursors, ranks, plan, *cut, **options)
    return plan
