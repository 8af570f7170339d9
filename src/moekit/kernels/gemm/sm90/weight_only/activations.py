"""A tile's activations on their way into shared memory.

Every size in Gluon is a power of two, so a tile of another width is two pieces. A piece has a ring
of `[stages, rows, block_k]`, and one of scales, which only FP8 uses. Once aimed at a tile, it also
has the addresses of its first values and scales, and the rows from its first to the tile's end.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.projection import Projection, source_rows
from moekit.kernels.gemm.sm90.gluon_names import async_load
from moekit.kernels.gemm.sm90.weight_only.weights import copy_layout
from moekit.kernels.operands import Matrix
from moekit.kernels.permutation import Permutation


@gluon.jit
def open_pieces(
    source: Matrix, width: gl.constexpr, tiles: gl.constexpr, mainloop: gl.constexpr
) -> gl.tuple:
    """Each piece's two rings. Scales of whole rows have room for so many `tiles`."""
    size: gl.constexpr = triton.next_power_of_2(width + 1) // 2
    dtype: gl.constexpr = source.data.dtype.element_ty
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)
    ring = gl.allocate_shared_memory(
        dtype, [mainloop.stages, size, mainloop.tile.block_k], swizzled
    )
    shape: gl.constexpr = [mainloop.stages if mainloop.token_groups else tiles, size]
    scales = gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    rings = ((ring, scales),)
    if width > size:
        rings += open_pieces(source, width - size, tiles, mainloop)
    return rings


@gluon.jit
def _aim(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    rings: gl.tuple,
    at: gl.tuple,
    mainloop: gl.constexpr,
) -> gl.tuple:
    first, count = at
    size: gl.constexpr = rings[0].shape[1]
    block_k: gl.constexpr = rings[0].shape[2]
    vector: gl.constexpr = 128 // rings[0].dtype.primitive_bitwidth
    copy: gl.constexpr = copy_layout(block_k, vector, gl.num_warps())
    token = gl.arange(0, size, gl.SliceLayout(1, copy))[:, None]
    within = gl.arange(0, block_k, gl.SliceLayout(0, copy))[None, :]
    rows = source_rows(projection, permutation, first + token, token < count)
    values = rows * source.layout.columns + within
    # A producer has no registers for whole pointers.
    values = values.to(gl.uint32) if mainloop.specialized else source.data + values
    scales = 0
    if mainloop.in_fp8:
        # Padding takes the last row's scale: it needs no mask and is never stored.
        row = gl.arange(0, size, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        row = source_rows(projection, permutation, first + gl.minimum(row, count - 1), row >= 0)
        scales = source.scale + row * (source.layout.group_rows * source.layout.scale_strides[1])
    return rings[0], rings[1], values, scales, count


@gluon.jit
def aim_pieces(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    rings: gl.tuple,
    at: gl.tuple,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """`at` is the tile's first row and its number of rows."""
    first, count = at
    pieces = ()
    for index in gl.static_range(len(rings)):
        pieces += (_aim(source, projection, permutation, rings[index], (first, count), mainloop),)
        first, count = first + rings[index][0].shape[1], count - rings[index][0].shape[1]
    return pieces


@gluon.jit
def fetch_row_scales(pieces: gl.tuple, tile: gl.tensor, mainloop: gl.constexpr) -> None:
    """If the activations have scales that do not change along K."""
    if mainloop.in_fp8 and not mainloop.token_groups:
        for index in gl.static_range(len(pieces)):
            async_load(pieces[index][1].index(tile), pieces[index][3])


@gluon.jit
def fetch_tokens(
    source: Matrix, pieces: gl.tuple, stage: gl.tensor, step: gl.tensor, mainloop: gl.constexpr
) -> None:
    """Only a producer knows that `step` is not past the last."""
    block_k: gl.constexpr = mainloop.tile.block_k
    columns: gl.constexpr = source.layout.columns
    start = step * block_k
    for index in gl.static_range(len(pieces)):
        ring, scale_ring, values, scales, count = pieces[index]
        token = gl.arange(0, ring.shape[1], gl.SliceLayout(1, values.type.layout))[:, None]
        within = gl.arange(0, block_k, gl.SliceLayout(0, values.type.layout))[None, :]
        if mainloop.specialized:
            values, live = source.data + start + values, token < count
        else:
            values, live = values + start, token < gl.where(start < columns, count, 0)
        if columns % block_k:
            live &= start + within < columns
        async_load(ring.index(stage), values, live)
        if mainloop.token_groups:
            async_load(scale_ring.index(stage), scales + gl.minimum(step, mainloop.steps - 1))


@gluon.jit
def _cut(rings: gl.tuple, at: gl.tuple, start: gl.constexpr, width: gl.constexpr) -> gl.tuple:
    size: gl.constexpr = triton.next_power_of_2(width + 1) // 2
    most: gl.constexpr = rings[0][0].shape[1]
    tokens, scales = rings[start // most][0].index(at[0]), rings[start // most][1].index(at[1])
    if size < tokens.shape[0]:
        tokens, scales = tokens.slice(start % most, size), scales.slice(start % most, size)
    pieces = ((tokens, scales),)
    if width > size:
        pieces += _cut(rings, at, start + size, width - size)
    return pieces


@gluon.jit
def stage_of(
    rings: gl.tuple, stage: gl.tensor, tile: gl.tensor, width: gl.constexpr, mainloop: gl.constexpr
) -> gl.tuple:
    """The first `width` rows, in pieces: each one's tokens and scales. See `fetch_row_scales`."""
    return _cut(rings, (stage, stage if mainloop.token_groups else tile), 0, width)
