"""Packed weights on their way through shared memory into registers, for the packed kernel.

A fetch brings `tile.reach` steps' columns at once, since memory serves a row's 128 bytes far faster
than four runs of 32. The unit inside a fetch is a block of 64 columns, 16 of them for each lane.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.decoders import address, strides_of
from moekit.kernels.hopper.compatibility import async_load
from moekit.kernels.hopper.registers import widen_words
from moekit.kernels.operands import Layout, Matrix
from moekit.kernels.shuffle import column_at


class _Rings(NamedTuple):
    words: gl.shared_memory_descriptor  # [slots, rows, words]
    scales: gl.shared_memory_descriptor  # [slots, rows, blocks]: the word that holds a block's
    zeros: gl.shared_memory_descriptor


class Half(NamedTuple):
    """Half of a tile's weight rows, and the slots that they pass through."""

    matrix: Matrix
    expert: gl.tensor
    first: gl.tensor  # output column
    shuffled: gl.constexpr
    rings: _Rings


@gluon.constexpr_function
def _run_words(layout: Layout) -> int:
    return 2 if layout.nibbles else 4


@gluon.constexpr_function
def copy_layout(width: int, vector: int, warps: int) -> gl.BlockedLayout:
    across = min(32, width // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def lanes(words: int, warps: int) -> gl.BlockedLayout:
    """Lane 4g + c holds the cth `words` words of row g."""
    return gl.BlockedLayout([1, words], [8, 4], [warps, 1], [1, 0])


@gluon.constexpr_function
def _word_swizzle(width: int, block: int) -> gl.SwizzledSharedLayout:
    """The rows that are read together land in different banks."""
    return gl.SwizzledSharedLayout(block, max(1, 32 // width), min(32, width) // block, [1, 0])


@gluon.jit
def open_rings(layout: gl.constexpr, tile: gl.constexpr, slots: gl.constexpr) -> _Rings:
    block: gl.constexpr = 4 * _run_words(layout)
    blocks: gl.constexpr = tile.depth * tile.reach // 64
    large: gl.constexpr = [slots, tile.rows // 2, blocks * block]
    small: gl.constexpr = [slots, tile.rows // 2, blocks]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return _Rings(
        gl.allocate_shared_memory(gl.int32, large, _word_swizzle(blocks * block, block)),
        gl.allocate_shared_memory(gl.int32, small, plain),
        gl.allocate_shared_memory(gl.int32, small, plain),
    )


@gluon.jit
def keep_rings(half: Half) -> None:
    """Their memory is not reused before this."""
    half.rings.words._keep_alive()
    if half.matrix.layout.scaled_before:
        half.rings.scales._keep_alive()
    if half.matrix.zero_point is not None:
        half.rings.zeros._keep_alive()


@gluon.jit
def _row_terms(half: Half, skipped: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """A scalar and `[rows, 1]`. A half past the last row repeats the one before, unstored."""
    rows: gl.constexpr = half.rings.words.shape[1]
    first = gl.minimum(half.first + skipped, half.matrix.layout.rows - rows)
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    if half.shuffled:
        first, row = column_at(first), column_at(row)
    return first, row


@gluon.jit
def weight_rows(half: Half, skipped: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    first, row = _row_terms(half, skipped, layout)
    return first + row


@gluon.jit
def _row_starts(
    half: Half, part: gl.constexpr, skipped: gl.tensor, layout: gl.constexpr
) -> gl.tensor:
    # Kept apart, the terms let a thread's rows be constant offsets from one address.
    first, row = _row_terms(half, skipped, layout)
    start = address(half.matrix, part, half.expert, first, 0)
    return start + row.to(gl.int64) * strides_of(half.matrix.layout, part)[1]


@gluon.jit
def _fetch_groups(
    half: Half, ring: gl.shared_memory_descriptor, part: gl.constexpr, at: gl.tuple
) -> None:
    skipped, start = at
    layout: gl.constexpr = half.matrix.layout
    copy: gl.constexpr = copy_layout(ring.shape[1], 1, gl.num_warps())
    column = start + 64 * gl.arange(0, ring.shape[1], gl.SliceLayout(0, copy))[None, :]
    place = _row_starts(half, part, skipped, copy) + column.to(gl.uint32) // layout.group_columns
    words = (place.to(gl.int64) & ~3).to(gl.pointer_type(gl.int32))
    async_load(ring, gl.multiple_of(words, [4, 4]), column < layout.columns)


@gluon.jit
def fetch(half: Half, slot: gl.tensor, skipped: gl.tensor, start: gl.tensor) -> None:
    """Start to copy from column `start` on, `skipped` rows past the half's first."""
    layout: gl.constexpr = half.matrix.layout
    per_word: gl.constexpr = 16 // _run_words(layout)
    width: gl.constexpr = half.rings.words.shape[2]
    copy: gl.constexpr = copy_layout(width, 4, gl.num_warps())
    word = gl.arange(0, width, gl.SliceLayout(0, copy))[None, :]
    word += gl.multiple_of(start // per_word, 8)
    rows = _row_starts(half, "data", skipped, copy)
    words = gl.multiple_of(rows.to(gl.pointer_type(gl.int32), bitcast=True), [16, 16]) + word
    async_load(half.rings.words.index(slot), words, word < layout.columns // per_word)
    if layout.scaled_before:
        _fetch_groups(half, half.rings.scales.index(slot), "scale", (skipped, start))
    if half.matrix.zero_point is not None:
        _fetch_groups(half, half.rings.zeros.index(slot), "zero_point", (skipped, start))


@gluon.jit
def _unstack(values: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """`[rows, 4, count]`, whose last dimension lies in registers, as `count` of `[rows, 4]`."""
    rows: gl.constexpr = values.shape[0]
    if count == 1:
        parts = (gl.convert_layout(values.reshape(rows, 4), lanes(1, gl.num_warps()), True),)
    else:
        first, second = gl.split(values.reshape(rows, 4, 2, count // 2).permute(0, 1, 3, 2))
        parts = _unstack(first, count // 2) + _unstack(second, count // 2)
    return parts


@gluon.jit
def _load_groups(ring: gl.shared_memory_descriptor) -> gl.tuple:
    blocks: gl.constexpr = ring.shape[1]
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, blocks], [8, 4, 1], [gl.num_warps(), 1, 1], [2, 1, 0]
    )
    words = ring.load(gl.SliceLayout(1, layout))[:, None, :]
    return _unstack(words.broadcast_to(ring.shape[0], 4, blocks), blocks)


@gluon.jit
def _load_blocks(half: Half, slot: gl.tensor) -> gl.tuple:
    """For each block: a lane's run of words, its scale's word and its zero point's."""
    size: gl.constexpr = _run_words(half.matrix.layout)
    rows: gl.constexpr = half.rings.words.shape[1]
    blocks: gl.constexpr = half.rings.scales.shape[2]
    # Swizzled memory cannot be sliced. The compiler drops the loads that nothing uses.
    words = half.rings.words.index(slot).load(lanes(size, gl.num_warps()))
    words = _unstack(words.reshape(rows, blocks, 4, size).permute(0, 2, 1, 3), blocks * size)
    scales, zeros = words, words  # stand-ins
    if half.matrix.layout.scaled_before:
        scales = _load_groups(half.rings.scales.index(slot))
    if half.matrix.zero_point is not None:
        zeros = _load_groups(half.rings.zeros.index(slot))
    found = ()
    for block in gl.static_range(blocks):
        found += ((words[block * size : block * size + size], scales[block], zeros[block]),)
    return found


@gluon.jit
def _byte_in_word(
    half: Half, part: gl.constexpr, start: gl.tensor, block: gl.constexpr
) -> gl.tensor:
    """Where a lane's scale or zero point lies."""
    layout: gl.constexpr = lanes(1, gl.num_warps())
    columns: gl.constexpr = half.matrix.layout.group_columns
    rows = _row_starts(half, part, 0, layout)
    size: gl.constexpr = rows.dtype.element_ty.primitive_bitwidth // 8
    # Where a fetch's groups are whole words, a lane's byte is the same in every fetch.
    if 64 * half.rings.scales.shape[2] * size % (4 * columns) == 0:
        start = 0
    run = start + 64 * block + 16 * gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    return rows.to(gl.int64).to(gl.int32) + (run.to(gl.uint32) // columns).to(gl.int32) * size & 3


@gluon.jit
def read(
    halves: gl.tuple,
    slot: gl.tensor,
    start: gl.tensor,
    part: gl.constexpr,
    depth: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tuple:
    """For each block and half: a lane's words, widened scale and zero point.

    They are the `part`th `depth` columns of the fetch that began at column `start`.
    """
    layout: gl.constexpr = halves[0].matrix.layout
    loaded, runs = (_load_blocks(halves[0], slot), _load_blocks(halves[1], slot)), ()
    for block in gl.static_range(part * depth // 64, (part + 1) * depth // 64):
        scales = (0, 0)
        if layout.scaled_before:
            scales = widen_words(
                (loaded[0][block][1], _byte_in_word(halves[0], "scale", start, block)),
                (loaded[1][block][1], _byte_in_word(halves[1], "scale", start, block)),
                layout,
                halves[0].matrix.scale.dtype.element_ty,
                dtype,
            )
        for half in gl.static_range(2):
            zero = 8
            if halves[0].matrix.zero_point is not None:
                byte = _byte_in_word(halves[half], "zero_point", start, block)
                zero = loaded[half][block][2] >> 8 * byte & 0xFF
            runs += ((loaded[half][block][0], scales[half], zero),)
    return runs
