"""The orders of columns in which quantized weights meet activations on the tensor cores.

A sum does not care about its order. So weights stay as checkpoints store them, a thread decodes
16 consecutive columns in the order that is cheapest, and the activations move to match. In every
run of 64, the bits of a place and of the column that it holds are:

    Order         Activations   Place         Column
    PAIRS         16-bit        h j j c c e   c c h e j j     c: the thread of four
    ALTERNATE     FP8           h j c c e e   c c h e e j     h: its first or second eight columns
    CONSECUTIVE   FP8           h j c c e e   c c h j e e     j: the register, and e: a part of it
"""

import torch
import triton
import triton.language as tl

from moekit.kernels.launcher import Launcher
from moekit.kernels.pdl import pdl_wait, supports_pdl

PAIRS, ALTERNATE, CONSECUTIVE = map(tl.constexpr, ("pairs", "alternate", "consecutive"))
_VALUES = 8192  # a program


@triton.jit
def column_at(place: tl.tensor) -> tl.tensor:
    """In `PAIRS`."""
    return place & ~63 | (place & 6) << 3 | (place & 32) >> 2 | (place & 1) << 2 | place >> 3 & 3


@triton.jit
def shuffle(values: tl.tensor, order: tl.constexpr) -> tl.tensor:
    """Rows that are a multiple of 64 wide, with their columns in `order`."""
    runs: tl.constexpr = values.numel // 64
    if order == PAIRS:
        moved = values.reshape(runs, 4, 2, 2, 4).permute(0, 2, 4, 1, 3)
    elif order == ALTERNATE:
        moved = values.reshape(runs, 4, 2, 4, 2).permute(0, 2, 4, 1, 3)
    else:
        moved = values.reshape(runs, 4, 2, 2, 4).permute(0, 2, 3, 1, 4)
    return moved.reshape(values.shape)


@triton.jit
def shuffle_block(
    x: tl.tensor,
    shuffled: tl.tensor,
    block: tl.tensor,
    values: tl.tensor,
    size: tl.constexpr,
    order: tl.constexpr,
) -> None:
    """Rows are contiguous and a multiple of 64 wide, so they count as one run of `values`."""
    run = block * (size // 64) + tl.arange(0, size // 64)[:, None]
    where = run * 64 + tl.arange(0, 64)[None, :]
    live = run * 64 < values
    tl.store(shuffled + where, shuffle(tl.load(x + where, live), order), live)


@triton.jit(do_not_specialize=["values"])
def _shuffle_rows(
    x: tl.tensor, shuffled: tl.tensor, values: tl.tensor, size: tl.constexpr, order: tl.constexpr
) -> None:
    pdl_wait()
    shuffle_block(x, shuffled, tl.program_id(0), values, size, order)


def shuffle_rows(launcher: Launcher, x: torch.Tensor, order: str) -> torch.Tensor:
    """As a launch of its own, for rows that arrive quantized."""
    shuffled, values = torch.empty_like(x), x.numel()
    arguments = (x, shuffled, values, _VALUES, order)
    launcher.start(
        _shuffle_rows, -(-values // _VALUES), *arguments, launch_pdl=supports_pdl(x.device)
    )
    return shuffled
