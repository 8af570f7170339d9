"""Each token's routes, weighted and summed in fp32, in the order of their slots."""

import torch
import triton
import triton.language as tl

from moekit.kernels.eviction import discard
from moekit.kernels.launcher import Launcher
from moekit.kernels.pdl import pdl_wait, supports_pdl


@triton.jit
def _discard_block(
    rows: tl.tensor, places: tl.tensor, index: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    """The `index`th `block` of columns, in the rows at `places`."""
    size: tl.constexpr = rows.dtype.element_ty.primitive_bitwidth // 8
    start = rows + places * width
    stop = start + tl.minimum(index * block + block, width)
    discard(start + index * block, stop, places >= 0, block * size)


@triton.jit
def _combine(
    rows: tl.tensor,
    row_of_route: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    hidden: tl.tensor | None,
    top_k: tl.constexpr,
    width: tl.constexpr,
    hidden_width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (width + block - 1) // block
    token, index = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    column = index * block + tl.arange(0, block)
    places, shares = (), ()
    for slot in tl.static_range(top_k):
        row = tl.load(row_of_route + token * top_k + slot, cache_modifier=".cg")
        places += (row.to(tl.int64),)
        if weights is not None:
            share = tl.load(weights + token * top_k + slot, cache_modifier=".cg")
            shares += (tl.where(row >= 0, share.to(tl.float32), 0.0),)
    if hidden is not None:
        slots = tl.arange(0, triton.next_power_of_2(top_k))
        spent = tl.load(
            row_of_route + token * top_k + slots, slots < top_k, -1, cache_modifier=".cg"
        )
    pdl_wait()
    total = tl.zeros([block], tl.float32)
    for slot in tl.static_range(top_k):
        live = (column < width) & (places[slot] >= 0)
        source = rows + places[slot] * width + column
        values = tl.load(source, live, 0.0, eviction_policy="evict_first").to(tl.float32)
        if weights is not None:
            values *= shares[slot]
        total += values
    tl.store(out + token.to(tl.int64) * width + column, total, column < width)
    if hidden is not None:
        tl.debug_barrier()  # a line's readers are other threads than the one that drops it
        _discard_block(rows, spent.to(tl.int64), index, width, block)
        share_of_hidden: tl.constexpr = 128 * triton.cdiv(hidden_width, 128 * blocks)
        _discard_block(hidden, spent.to(tl.int64), index, hidden_width, share_of_hidden)


def combine(
    launcher: Launcher,
    rows: torch.Tensor,
    row_of_route: torch.Tensor,
    weights: torch.Tensor | None,
    tokens: int,
    top_k: int,
    hidden: torch.Tensor | None,
) -> torch.Tensor:
    """Without `weights`, every route counts once.

    `hidden` has the rows between the GEMMs. If it is given, it and `rows` are discarded once read.
    Written back instead, they would slow the next kernel's reads by more than their bytes.
    """
    width, block = rows.shape[1], 1024
    out = rows.new_empty(tokens, width)
    hidden_width = 0 if hidden is None else hidden.shape[1]
    arguments = (rows, row_of_route, weights, out, hidden, top_k, width, hidden_width, block)
    launcher.start(
        _combine, tokens * -(-width // block), *arguments, launch_pdl=supports_pdl(out.device)
    )
    return out
