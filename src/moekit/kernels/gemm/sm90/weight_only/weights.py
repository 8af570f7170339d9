"""Quantized weights on their way through shared memory into registers.

A fetch brings the columns of `stages_per_fetch` steps at once, since memory serves a row's 128
bytes far faster than four runs of 32. Its unit is a block of 64 columns, 16 of them for each lane.
Scales and zero points come in the aligned words that hold them, as no copy is smaller.

An intermediate size may end with half a block. The activations between the GEMMs are then padded
to a whole one with zeros, which meet weights of zero.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.decoders import address, strides_of
from moekit.kernels.eviction import evict
from moekit.kernels.gemm.sm90.dequantize import widen_words
from moekit.kernels.gemm.sm90.gluon_names import async_load
from moekit.kernels.operands import Matrix, MatrixLayout
from moekit.kernels.shuffle import column_at
from moekit.kernels.triton_compat import keep_alive


@dataclass(frozen=True)
class _Words:
    """One fetch of a row's scales, or of its zero points."""

    size: int = 4  # of one, in bytes
    alignment: int = 4  # of the fetch's first, in bytes
    words: int = 0


@dataclass(frozen=True)
class ScaleLoads:
    scale: _Words
    zero_point: _Words


def scale_loads_of(halves: tuple[Matrix, Matrix], columns: int) -> ScaleLoads:
    """For fetches of `columns`."""
    layout = halves[0].layout.value
    return ScaleLoads(
        _words_of([half.scale for half in halves], layout, columns),
        _words_of([half.zero_point for half in halves], layout, columns),
    )


def _words_of(tensors: list[torch.Tensor | None], layout: MatrixLayout, columns: int) -> _Words:
    found = [tensor for tensor in tensors if tensor is not None]
    if not found or not layout.scaled_before:
        return _Words()
    size = found[0].element_size()
    length = -(-columns // layout.group_columns) * size
    starts = [one.data_ptr() for one in found] + [one.shape[2] * size for one in found]
    starts += [stride * size for one in found for stride in one.stride()[:2]]
    alignment = math.gcd(16, length, *starts)
    return _Words(size, alignment, -(-(length + max(0, 4 - alignment)) // 4))


class _Rings(NamedTuple):
    words: gl.shared_memory_descriptor  # [slots, rows, words]
    scales: gl.shared_memory_descriptor
    zeros: gl.shared_memory_descriptor


class Half(NamedTuple):
    """Half of a tile's weight rows, and the slots that they pass through."""

    matrix: Matrix
    expert: gl.tensor
    first: gl.tensor  # output column
    shuffled: gl.constexpr
    groups: gl.constexpr
    rings: _Rings


@gluon.constexpr_function
def padded(size: int) -> int:
    return size + -size % 64


@gluon.constexpr_function
def _run_words(layout: MatrixLayout) -> int:
    return 2 if layout.nibbles else 4


@gluon.constexpr_function
def _room(groups: _Words) -> int:
    return triton.next_power_of_2(max(1, groups.words))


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
def open_rings(layout: gl.constexpr, mainloop: gl.constexpr, groups: gl.constexpr) -> _Rings:
    tile: gl.constexpr = mainloop.tile
    slots: gl.constexpr = mainloop.slots
    block: gl.constexpr = 4 * _run_words(layout)
    blocks: gl.constexpr = tile.block_k * tile.stages_per_fetch // 64
    large: gl.constexpr = [slots, tile.block_n // 2, blocks * block]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    by_tma: gl.constexpr = gl.NVMMASharedLayout(128, 32)
    swizzled: gl.constexpr = (
        by_tma if mainloop.specialized else _word_swizzle(blocks * block, block)
    )
    return _Rings(
        gl.allocate_shared_memory(gl.int32, large, swizzled),
        gl.allocate_shared_memory(gl.int32, [slots, tile.block_n // 2, _room(groups.scale)], plain),
        gl.allocate_shared_memory(
            gl.int32, [slots, tile.block_n // 2, _room(groups.zero_point)], plain
        ),
    )


@gluon.jit
def keep_rings(half: Half) -> None:
    """Their memory is not reused before this."""
    keep_alive(half.rings.words)
    if half.matrix.layout.scaled_before:
        keep_alive(half.rings.scales)
    if half.matrix.zero_point is not None:
        keep_alive(half.rings.zeros)


@gluon.jit
def first_row(half: Half, skipped: gl.tensor) -> gl.tensor:
    """A half that would pass the last row moves back. The rows that it repeats are not stored."""
    last: gl.constexpr = padded(half.matrix.layout.rows) - half.rings.words.shape[1]
    return gl.minimum(half.first + skipped, last)


@gluon.jit
def _row_terms(half: Half, skipped: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """A scalar and `[rows, 1]`."""
    rows: gl.constexpr = half.rings.words.shape[1]
    first = first_row(half, skipped)
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    if half.shuffled:
        first, row = column_at(first), column_at(row)
    if half.matrix.layout.rows % 64:
        row = gl.minimum(row, half.matrix.layout.rows - 1 - first)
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
    groups: gl.constexpr = half.groups.scale if part == "scale" else half.groups.zero_point
    alignment: gl.constexpr = max(4, groups.alignment)
    copy: gl.constexpr = copy_layout(ring.shape[1], alignment // 4, gl.num_warps())
    word = gl.arange(0, ring.shape[1], gl.SliceLayout(0, copy))[None, :]
    group = (start.to(gl.uint32) // layout.group_columns).to(gl.int32)
    place = (_row_starts(half, part, skipped, copy) + group).to(gl.int64)
    left = ((layout.columns - 1) // layout.group_columns + 1 - group) * groups.size
    if groups.alignment < 4:
        left = gl.where(left > 0, gl.minimum(left + (place.to(gl.int32) & 3), 4 * groups.words), 0)
        place &= ~3
    words = gl.multiple_of(place.to(gl.pointer_type(gl.int32)), [alignment, alignment]) + word
    async_load(ring, words, word // (alignment // 4) * alignment < left)


@gluon.jit
def fetch_words(
    half: Half, slot: gl.tensor, skipped: gl.tensor, start: gl.tensor, once: gl.constexpr
) -> None:
    """Start to copy from column `start` on, `skipped` rows past the half's first."""
    layout: gl.constexpr = half.matrix.layout
    per_word: gl.constexpr = 16 // _run_words(layout)
    width: gl.constexpr = half.rings.words.shape[2]
    copy: gl.constexpr = copy_layout(width, 4, gl.num_warps())
    word = gl.arange(0, width, gl.SliceLayout(0, copy))[None, :]
    word += gl.multiple_of(start // per_word, 8)
    rows = _row_starts(half, "data", skipped, copy)
    words = gl.multiple_of(rows.to(gl.pointer_type(gl.int32), bitcast=True), [16, 16]) + word
    evict("first", once)
    async_load(half.rings.words.index(slot), words, word < layout.columns // per_word)
    evict("as usual", once)


@gluon.jit
def fetch_groups(half: Half, slot: gl.tensor, skipped: gl.tensor, start: gl.tensor) -> None:
    """The scales and zero points of `fetch_words`."""
    if half.matrix.layout.scaled_before:
        _fetch_groups(half, half.rings.scales.index(slot), "scale", (skipped, start))
    if half.matrix.zero_point is not None:
        _fetch_groups(half, half.rings.zeros.index(slot), "zero_point", (skipped, start))


@gluon.jit
def _unstack(values: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """`[rows, n, count]`, whose last dimension lies in registers, as `count` of `[rows, n]`."""
    rows: gl.constexpr = values.shape[0]
    across: gl.constexpr = values.numel // (rows * count)
    if count == 1:
        parts = (gl.convert_layout(values.reshape(rows, across), lanes(1, gl.num_warps()), True),)
    else:
        first, second = gl.split(values.reshape(rows, across, 2, count // 2).permute(0, 1, 3, 2))
        parts = _unstack(first, count // 2) + _unstack(second, count // 2)
    return parts


@gluon.jit
def lane_columns() -> gl.tensor:
    """Where each lane's run starts in a block."""
    return 16 * gl.arange(0, 4, gl.SliceLayout(0, lanes(1, gl.num_warps())))[None, :]


@gluon.jit
def _group_at(
    half: Half, part: gl.constexpr, at: gl.tuple, column: gl.constexpr, further: gl.tensor
) -> gl.tuple:
    """A word that holds a scale or a zero point, and the byte that this starts at.

    `at` is a slot and the column that its fetch began at. The group is that of `further` columns
    past the fetch's `column`, within one block. The compiler drops the loads that nothing uses.
    """
    slot, start = at
    layout: gl.constexpr = lanes(1, gl.num_warps())
    columns: gl.constexpr = half.matrix.layout.group_columns
    groups: gl.constexpr = half.groups.scale if part == "scale" else half.groups.zero_point
    ring = half.rings.scales if part == "scale" else half.rings.zeros
    words = _unstack(ring.index(slot).load(lanes(ring.shape[2], gl.num_warps())), ring.shape[2])
    byte: gl.constexpr = column // columns * groups.size
    word = words[byte // 4]
    if groups.alignment < 4:
        place = (_row_starts(half, part, 0, layout) + start.to(gl.uint32) // columns).to(gl.int64)
        operands = [word, words[min(byte // 4 + 1, groups.words - 1)], place.to(gl.int32) << 3]
        word = gl.inline_asm_elementwise(
            "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, True, 1
        )
    return word, byte % 4 + further // columns * groups.size


@gluon.jit
def scale_at(half: Half, at: gl.tuple, column: gl.constexpr, further: gl.tensor) -> gl.tuple:
    """As `_group_at`."""
    return _group_at(half, "scale", at, column, further)


@gluon.jit
def zero_at(half: Half, at: gl.tuple, column: gl.constexpr, further: gl.tensor) -> gl.tensor:
    """The zero point itself."""
    zero = 8
    if half.matrix.zero_point is not None:
        word, byte = _group_at(half, "zero_point", at, column, further)
        zero = word >> 8 * byte & 0xFF
    return zero


@gluon.jit
def load_runs(half: Half, slot: gl.tensor) -> gl.tuple:
    """A lane's words of a whole fetch, as swizzled memory cannot be sliced."""
    size: gl.constexpr = _run_words(half.matrix.layout)
    rows: gl.constexpr = half.rings.words.shape[1]
    count: gl.constexpr = half.rings.words.shape[2] // 4
    words = half.rings.words.index(slot).load(lanes(size, gl.num_warps()))
    return _unstack(words.reshape(rows, count // size, 4, size).permute(0, 2, 1, 3), count)


@gluon.jit
def read(halves: gl.tuple, at: gl.tuple, blocks: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    """For each half of each of a fetch's `blocks`: a lane's words, widened scale and zero point."""
    layout: gl.constexpr = halves[0].matrix.layout
    stored: gl.constexpr = halves[0].matrix.scale.dtype.element_ty
    size: gl.constexpr = _run_words(layout)
    words = (load_runs(halves[0], at[0]), load_runs(halves[1], at[0]))
    lane = lane_columns()
    runs = ()
    first: gl.constexpr = blocks.start
    stop: gl.constexpr = blocks.stop
    for block in gl.static_range(first, stop):
        scales = (0, 0)
        if layout.scaled_before:
            above, below = (
                scale_at(halves[0], at, 64 * block, lane),
                scale_at(halves[1], at, 64 * block, lane),
            )
            scales = widen_words(above, below, layout, stored, dtype)
            if layout.columns % 64:  # what follows a row's last scale may be NaN
                live = at[1] + 64 * block + lane < layout.columns
                scales = (gl.where(live, scales[0], 0), gl.where(live, scales[1], 0))
        for side in gl.static_range(2):
            run = words[side][block * size : block * size + size]
            runs += ((run, scales[side], zero_at(halves[side], at, 64 * block, lane)),)
    return runs
