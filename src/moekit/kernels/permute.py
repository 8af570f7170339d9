"""The kernels that write a `Permutation`.

Integer atomics stand in for a sort, so the order inside an expert varies between runs, but rows do
not interact and no output bit depends on it. One program permutes a small batch. A large one takes
three launches: to clear each expert's cursor, to route and draw ranks, and to place the routes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels.launcher import Launcher
from moekit.kernels.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from moekit.kernels.permutation import Permutation, Routes, local_expert
from moekit.kernels.prologue import NO_PROLOGUE, Prologue, run_prologue
from moekit.kernels.topk import Logits, route_tokens

# An expert's tiles run in bands of this many, whose rows stay in L2 while the weights pass once.
_BAND = tl.constexpr(16)
ROUTED_TOKENS = tl.constexpr(8)  # tokens a program, one for each warp
# A thread each. With more, Triton takes shared memory, and an SM that is still ranking cannot
# make room for it: the programs then crowd onto a few.
_PLACED = tl.constexpr(256)  # routes a program
# Atomics on one cache line wait for each other, so every expert's cursor has its own.
_CURSOR_STRIDE = tl.constexpr(32)


class _Tiling(NamedTuple):
    num_routes: Any
    block_m: Any
    first_row: Any
    most_tiles: Any


@triton.jit
def _experts_of(routes: Routes, route: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return local_expert(routes, tl.load(routes.ids + route, route < stop, -1), route < stop)


@triton.jit
def _zero(cursors: tl.tensor, bins: tl.constexpr) -> None:
    # A whole sector each, or the first atomic would wait for memory to supply the rest.
    tl.store(cursors + tl.arange(0, bins)[:, None] * _CURSOR_STRIDE + tl.arange(0, 8)[None, :], 0)


@triton.jit
def _draw(cursors: tl.tensor, expert: tl.tensor, scope: tl.constexpr) -> tl.tensor:
    """Each route's rank among its expert's."""
    return tl.atomic_add(cursors + expert * _CURSOR_STRIDE, 1, expert >= 0, "relaxed", scope)


@triton.jit
def _write(
    permutation: Permutation,
    route: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    rows: tl.tensor,
    tiling: _Tiling,
) -> None:
    """Some routes' part of the permutation, from every expert's `rows`."""
    block_m = tiling.block_m
    spans = tl.cdiv(rows, block_m)
    total = tl.sum(spans)
    counter = tl.arange(0, 4)
    tl.store(
        permutation.counters + counter, tl.where(counter == 0, total, 0), tl.program_id(0) == 0
    )
    live = expert >= 0
    expert = tl.maximum(expert, 0)
    row_start = tl.gather(tiling.first_row + tl.cumsum(rows, 0) - rows, expert, 0)
    tile_start = tl.gather(tl.cumsum(spans, 0) - spans, expert, 0)
    count = tl.gather(rows, expert, 0)
    tl.store(
        permutation.row_of_route + route,
        tl.where(live, row_start + rank, -1),
        route < tiling.num_routes,
    )
    tl.store(permutation.route_of_row + row_start + rank, route, live)
    # The route that opens a tile describes it.
    tile = rank // block_m
    opens = live & (rank == tile * block_m)
    band = tile // _BAND * _BAND
    entry = permutation.tiles + (tile_start + tile) * 4
    tl.store(permutation.finished + row_start + rank, 0, opens)
    tl.store(entry, expert, opens)
    tl.store(entry + 1, tile_start + band, opens)
    tl.store(entry + 2, row_start + band * block_m, opens)
    tl.store(entry + 3, tl.minimum(count - band * block_m, _BAND * block_m), opens)
    for field in tl.static_range(4):
        tl.store(
            permutation.tiles + route * 4 + field, 0, (route >= total) & (route < tiling.most_tiles)
        )


@triton.jit(do_not_specialize=[*_Tiling._fields, "settled"])
def _permute_in_one_program(
    logits: Logits,
    routes: Routes,
    cursors: tl.tensor,
    permutation: Permutation,
    prologue: Prologue,
    settled: tl.tensor,
    num_routes: tl.tensor,
    block_m: tl.tensor,
    first_row: tl.tensor,
    most_tiles: tl.tensor,
    block: tl.constexpr,
) -> None:
    """The first program permutes, and the others run the prologue."""
    if tl.program_id(0) > 0:
        if settled == 0:
            pdl_wait()
        pdl_launch_dependents()
        run_prologue(prologue, tl.program_id(0) - 1, num_routes // routes.sizes.top_k)
        return
    pdl_wait()
    _zero(cursors, routes.sizes.bins)
    if logits.raw is not None:
        route_tokens(
            logits, routes.ids, routes.weights, 0, num_routes // routes.sizes.top_k, ROUTED_TOKENS
        )
    tl.debug_barrier()
    route = tl.arange(0, block)
    expert = _experts_of(routes, route, num_routes)
    rank = _draw(cursors, expert, "cta")
    rows = tl.histogram(expert, routes.sizes.bins, mask=expert >= 0)
    _write(
        permutation, route, expert, rank, rows, _Tiling(num_routes, block_m, first_row, most_tiles)
    )


@triton.jit
def _clear(cursors: tl.tensor, bins: tl.constexpr) -> None:
    pdl_wait()
    _zero(cursors, bins)


@triton.jit(do_not_specialize=["num_routes"])
def _rank(
    logits: Logits,
    routes: Routes,
    cursors: tl.tensor,
    ranks: tl.tensor,
    prologue: Prologue,
    num_routes: tl.tensor,
    share: tl.constexpr,
) -> None:
    """Programs that rank are spread among those of the prologue, which keep memory busy."""
    tokens, rankers = num_routes // routes.sizes.top_k, tl.cdiv(num_routes, share).to(tl.int64)
    program, programs = tl.program_id(0), tl.num_programs(0)
    before = ((program * rankers + programs - 1) // programs).to(tl.int32)
    in_prologue = before.to(tl.int64) * programs >= (program + 1) * rankers
    pdl_wait()
    if in_prologue:
        run_prologue(prologue, program - before, tokens)
        return
    if logits.raw is not None:
        route_tokens(
            logits, routes.ids, routes.weights, before * ROUTED_TOKENS, tokens, ROUTED_TOKENS
        )
        tl.debug_barrier()
    route = before * share + tl.arange(0, triton.next_power_of_2(share))
    expert = _experts_of(routes, route, tl.minimum(num_routes, (before + 1) * share))
    tl.store(ranks + route, _draw(cursors, expert, "gpu"), expert >= 0)


@triton.jit(do_not_specialize=_Tiling._fields)
def _place(
    routes: Routes,
    cursors: tl.tensor,
    ranks: tl.tensor,
    permutation: Permutation,
    num_routes: tl.tensor,
    block_m: tl.tensor,
    first_row: tl.tensor,
    most_tiles: tl.tensor,
) -> None:
    """Each program redoes the prefix sums, to save a launch."""
    pdl_wait()
    route = tl.program_id(0) * _PLACED + tl.arange(0, _PLACED)
    rows = tl.load(cursors + tl.arange(0, routes.sizes.bins) * _CURSOR_STRIDE)
    rank = tl.load(ranks + route, route < num_routes, 0)
    expert = _experts_of(routes, route, num_routes)
    _write(
        permutation, route, expert, rank, rows, _Tiling(num_routes, block_m, first_row, most_tiles)
    )


def permute(
    launcher: Launcher,
    logits: Logits,
    routes: Routes,
    block_m: int,
    block: int,
    *,
    first_row: int = 0,
    prologue: Prologue = NO_PROLOGUE,
    settled: bool = False,
) -> Permutation:
    """Tiles of up to `block_m` rows, from `first_row` on.

    `block` is a power of two that holds all routes, for one program to permute them, or else 0.
    With `logits`, this fills `routes` first; one program can do that for `ROUTED_TOKENS`.
    `settled` says that the last launch was the router's, which waited for all before it and does
    not touch the prologue's tensors. The prologue can then start at once.
    """
    sizes, num_routes = routes.sizes.value, routes.ids.numel()
    # Weights that a kernel does not use would make a variant of it for each of their types.
    unweighted = Routes(routes.ids, None, routes.expert_map, routes.sizes)
    routes = unweighted if logits.raw is None else routes
    used = min(num_routes, sizes.local_experts)
    tiling = _Tiling(num_routes, block_m, first_row, used + (num_routes - used) // block_m)

    # One allocation, in pieces that all start on 16 bytes.
    rows = first_row + num_routes
    lengths = [
        sizes.bins * _CURSOR_STRIDE.value,
        num_routes,
        rows,
        num_routes,
        4 * tiling.most_tiles,
        4,
        rows,
    ]
    lengths = [length + -length % 4 for length in lengths]
    cursors, ranks, *pieces = routes.ids.new_empty(
        sum(lengths), dtype=torch.int32
    ).split_with_sizes(lengths)
    permutation, pdl = Permutation(*pieces), supports_pdl(cursors.device)
    if block:
        # Each warp adds a whole histogram to shared memory, which many experts make slow.
        few = logits.raw is None and (block == 128 or (sizes.bins > 256 and block == 512))
        launcher.start(
            *(_permute_in_one_program, 1 + prologue.programs()),
            *(logits, routes, cursors, permutation, prologue, int(settled), *tiling, block),
            num_warps=4 if few else ROUTED_TOKENS.value,
            launch_pdl=pdl,
        )
        return permutation
    share = _PLACED.value if logits.raw is None else ROUTED_TOKENS.value * sizes.top_k
    options = {"num_warps": ROUTED_TOKENS.value, "launch_pdl": pdl}
    programs = -(-num_routes // share) + prologue.programs()
    launcher.start(_clear, 1, cursors, sizes.bins, **options)
    launcher.start(
        _rank, programs, logits, routes, cursors, ranks, prologue, num_routes, share, **options
    )
    programs = -(-num_routes // _PLACED.value)
    launcher.start(_place, programs, unweighted, cursors, ranks, permutation, *tiling, **options)
    return permutation
