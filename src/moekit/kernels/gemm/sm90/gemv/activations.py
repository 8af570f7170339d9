"""A token's columns, laid out for the lanes of `fragments`.

A lane meets one, two or four eights of consecutive columns. Read where they lie, 64 bytes apart,
they would keep L1 busier than the weights do. So each run of `width` lanes' columns is stored with
all lanes' first eights, then all their second ones, and each eight in the decoders' order.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.sm90.dequantize import pick_bytes
from moekit.kernels.gemm.sm90.gemv.fragments import lane_columns, load_words
from moekit.kernels.gemm.sm90.gluon_names import barrier
from moekit.kernels.operands import MatrixLayout
from moekit.kernels.triton_compat import reinterpret


@gluon.constexpr_function
def padded_columns(layout: MatrixLayout) -> int:
    """Whole runs, whatever their width."""
    return layout.columns + -layout.columns % (32 * lane_columns(layout))


@gluon.jit
def place_of(column: gl.tensor, layout: gl.constexpr, width: gl.tensor) -> gl.tensor:
    place = column
    if layout.element != "float":
        size: gl.constexpr = lane_columns(layout)
        eight = (column & size - 8) * width + (column // size & width - 1) * 8
        place = (column & -size * width) + eight + (column & 3) * 2 + (column >> 2 & 1)
    return place


@gluon.jit
def _load_eights(
    x: gl.tensor, live: gl.tensor, apart: gl.constexpr, layout: gl.constexpr
) -> gl.tuple:
    words = ()
    for eight in gl.static_range(lane_columns(layout) // 8):
        words += load_words(x + apart * eight, live, False)
    return words


@gluon.jit
def load_placed(
    x: gl.tensor, column: gl.tensor, live: gl.tensor, layout: gl.constexpr, width: gl.constexpr
) -> gl.tuple:
    """A lane's registers, from its `column` on, where `x` was stored by `place_of`."""
    x += place_of(column, layout, width)
    return _load_eights(x, live & (column < layout.columns), 8 * width, layout)


@gluon.jit
def load_tokens(x: gl.tensor, column: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """The words that meet a lane's weights, from the token that `x` points at."""
    return _load_eights(x + column, column < layout.columns, 8, layout)


@gluon.jit
def in_order(words: gl.tuple, layout: gl.constexpr) -> gl.tuple:
    """Tokens' words as registers, in the order of columns that the decoders give."""
    registers = words
    if layout.element != "float":
        registers = ()
        for i in gl.static_range(len(words)):
            low, high = words[i // 4 * 4 + i % 4 // 2], words[i // 4 * 4 + i % 4 // 2 + 2]
            registers += (pick_bytes(low, high, 0x5410 + i % 2 * 0x2222),)
    return registers


@gluon.jit
def stage(
    x: gl.tensor, layout: gl.constexpr, items: gl.constexpr, width: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A token in shared memory, as `[steps * eights, items, width, 4]` words."""
    eights: gl.constexpr = lane_columns(layout) // 8
    steps: gl.constexpr = triton.cdiv(layout.columns, items * width * lane_columns(layout))
    count: gl.constexpr = triton.next_power_of_2(steps) * eights * items * width
    place = gl.arange(0, count, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    run = place // (eights * items * width) * (items * width) + place % (items * width)
    column = (run * eights + place // (items * width) % eights) * 8
    a, b, c, d = in_order(load_words(x + column, column < layout.columns, False), layout)
    words = gl.join(gl.join(a, c), gl.join(b, d)).reshape(4 * count)
    buffer = gl.allocate_shared_memory(
        gl.int32, [4 * count], gl.SwizzledSharedLayout(1, 1, 1, [0]), words
    )
    barrier()  # or Triton puts it in the loop that reads
    shape: gl.constexpr = [count // (items * width), items, width, 4]
    return reinterpret(buffer, shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.jit
def load_staged(
    buffer: gl.shared_memory_descriptor,
    step: gl.tensor,
    like: gl.tensor,
    layout: gl.constexpr,
    tile: gl.constexpr,
) -> gl.tuple:
    """A lane's registers for one step, shaped `like` its columns."""
    eights: gl.constexpr = lane_columns(layout) // 8
    items: gl.constexpr = buffer.shape[1]
    width: gl.constexpr = buffer.shape[2]
    # Blocks of rows, items, rows of an item, their lanes, and words.
    spread: gl.constexpr = gl.BlockedLayout(
        [1, tile.unroll_k, 1, 1, 4],
        [1, 1, 32 // width, width, 1],
        [tile.warps_n, tile.num_warps // tile.warps_n, 1, 1, 1],
        [4, 3, 2, 1, 0],
    )
    registers = ()
    for eight in gl.static_range(eights):
        words = buffer.index(step * eights + eight).load(
            gl.SliceLayout(0, gl.SliceLayout(2, spread))
        )
        words = words[None, :, None, :, :].broadcast_to(1, items, 32 // width, width, 4)
        even, odd = gl.split(words.reshape(1, items, 32, 2, 2))
        for index in gl.static_range(4):
            word = gl.split(odd if index % 2 else even)[index // 2]
            registers += (gl.convert_layout(word, like.type.layout, True),)
    return registers
