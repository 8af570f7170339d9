"""The order of columns in which quantized weights meet activations on the tensor cores.

A sum does not care about its order. So weights stay as checkpoints store them, a thread decodes
16 consecutive columns in the order that is cheapest, and the activations move to match. In every
run of 64, the bits of a place and of the column that it holds are:

    place   h j j c c e        c: the thread of four      h: its first or second eight columns
    column  c c h e j j        j: the register of four    e: that register's low or high half
"""

import triton
import triton.language as tl


@triton.jit
def column_at(place: tl.tensor) -> tl.tensor:
    return place & ~63 | (place & 6) << 3 | (place & 32) >> 2 | (place & 1) << 2 | place >> 3 & 3


@triton.jit
def shuffle_block(
    x: tl.tensor, shuffled: tl.tensor, block: tl.tensor, values: tl.tensor, size: tl.constexpr
) -> None:
    """Rows are contiguous and a multiple of 64 wide, so they count as one run of `values`."""
    run = block * (size // 64) + tl.arange(0, size // 64)[:, None]
    where = run * 64 + tl.arange(0, 64)[None, :]
    live = run * 64 < values
    moved = tl.load(x + where, live).reshape(size // 64, 4, 2, 2, 4).permute(0, 2, 4, 1, 3)
    tl.store(shuffled + where, moved.reshape(size // 64, 64), live)
