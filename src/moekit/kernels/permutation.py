"""The permutation that every grouped GEMM follows: routes sorted by expert, and cut into tiles.

A route is one (token, slot), numbered token * top_k + slot. A row is a route's place once sorted;
holes get none. `permute` writes it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

DOWN_CLAIMS, UP_CLAIMS, REPORTS = map(tl.constexpr, (1, 2, 3))  # places in `Permutation.counters`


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


class Permutation(NamedTuple):
    route_of_row: Any
    row_of_route: Any  # -1 for a hole
    tiles: Any  # [most tiles, 4]: the expert, and its band's first tile, first row and rows
    counters: Any  # the number of tiles, then zeros: for the claims of each GEMM, and for reports
    finished: Any  # a zero at each tile's first row, for tile-level dependencies


@triton.jit
def local_expert(routes: Routes, ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Indexes into the weights, and -1 for holes and where not `live`."""
    live &= (ids >= 0) & (ids < routes.sizes.experts)
    if routes.expert_map is not None:
        ids = tl.load(routes.expert_map + ids, live, -1, cache_modifier=".cg")
    return tl.where(live, ids, -1).to(tl.int32)


@triton.jit
def _rows_before(
    index: tl.tensor, span: tl.tensor, rows: tl.tensor, block_m: tl.constexpr
) -> tl.tensor:
    """Where the `index`th of a band's `span` tiles starts.

    A `block_m` such as 144 is 128 and a remainder of 16, which tiles use only to save a short tile.
    """
    remainder: tl.constexpr = block_m & -block_m
    before = index * block_m
    if remainder < block_m:
        even = index * tl.cdiv(rows, remainder) // span * remainder
        before = tl.maximum(even, index * (block_m - remainder))
    return tl.minimum(before, rows)


@triton.jit
def locate(
    permutation: Permutation, work: tl.tensor, column_tiles: tl.constexpr, block_m: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A unit of work's expert, tile of weight rows, first row, and rows: 0 past the last tile."""
    entry = permutation.tiles + work // column_tiles * 4
    expert = tl.load(entry, cache_modifier=".cg")
    first_tile = tl.load(entry + 1, cache_modifier=".cg")
    first_row = tl.load(entry + 2, cache_modifier=".cg")
    rows = tl.load(entry + 3, cache_modifier=".cg")
    span = tl.maximum((rows + block_m - 1) // block_m, 1)
    local = work - first_tile * column_tiles
    column = local // span
    # The rotation stops the same SMs from always drawing the short last tile.
    index = (local + column + expert) % span
    skipped, stop = (
        _rows_before(index, span, rows, block_m),
        _rows_before(index + 1, span, rows, block_m),
    )
    return expert, column, first_row + skipped, stop - skipped
