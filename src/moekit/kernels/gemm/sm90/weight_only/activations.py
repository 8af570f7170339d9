"""A tile's activations on their way into shared memory.

Every size in Gluon is a power of two, so a tile of another width is two pieces. A piece is its
ring of `[stages, rows, block_k]`, pointers to its first stage's values, its first row, and the
rows from there to the tile's end.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.projection import Projection, source_rows
from moekit.kernels.gemm.sm90.gluon_names import async_load
from moekit.kernels.gemm.sm90.weight_only.weights import copy_layout
from moekit.kernels.permutation import Permutation


@gluon.jit
def open_pieces(
    source: gl.tensor,
    projection: Projection,
    permutation: Permutation,
    at: gl.tuple,
    width: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """`at` is the tile's first row and its number of rows."""
    first, count = at
    size: gl.constexpr = triton.next_power_of_2(width + 1) // 2
    block_k: gl.constexpr = mainloop.tile.block_k
    ring = gl.allocate_shared_memory(
        source.dtype.element_ty, [mainloop.stages, size, block_k], gl.NVMMASharedLayout(128, 16)
    )
    copy: gl.constexpr = copy_layout(block_k, 8, gl.num_warps())
    token = gl.arange(0, size, gl.SliceLayout(1, copy))[:, None]
    within = gl.arange(0, block_k, gl.SliceLayout(0, copy))[None, :]
    rows = source_rows(projection, permutation, first + token, token < count)
    start = source + (rows * projection.weights.layout.columns + within)
    pieces = ((ring, start, first, count),)
    if width > size:
        rest = (first + size, count - size)
        pieces += open_pieces(source, projection, permutation, rest, width - size, mainloop)
    return pieces


@gluon.jit
def fetch_tokens(
    pieces: gl.tuple, stage: gl.tensor, start: gl.tensor, columns: gl.constexpr
) -> None:
    for index in gl.static_range(len(pieces)):
        ring, source, _, count = pieces[index]
        token = gl.arange(0, ring.shape[1], gl.SliceLayout(1, source.type.layout))[:, None]
        within = gl.arange(0, ring.shape[2], gl.SliceLayout(0, source.type.layout))[None, :]
        live = token < gl.where(start < columns, count, 0)
        if columns % ring.shape[2]:
            live &= start + within < columns
        async_load(ring.index(stage), source + start, live)
