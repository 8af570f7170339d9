"""Each token's routes, weighted and summed in fp32, in the order of their slots."""

import torch
import triton
import triton.language as tl

from moekit.kernels.launcher import Launcher
from moekit.kernels.pdl import pdl_wait, supports_pdl


@triton.jit
def _combine(
    rows: tl.tensor,
    row_of_route: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (width + block - 1) // block
    token = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * block + tl.arange(0, block)
    places, shares = (), ()
    for slot in tl.static_range(top_k):
        row = tl.load(row_of_route + token * top_k + slot, cache_modifier=".cg")
        places += (row.to(tl.int64),)
        if weights is not None:
            share = tl.load(weights + token * top_k + slot, cache_modifier=".cg")
            shares += (tl.where(row >= 0, share.to(tl.float32), 0.0),)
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


def combine(
    launcher: Launcher,
    rows: torch.Tensor,
    row_of_route: torch.Tensor,
    weights: torch.Tensor | None,
    tokens: int,
    top_k: int,
) -> torch.Tensor:
    """Without `weights`, every route counts once."""
    width, block = rows.shape[1], 1024
    out = rows.new_empty(tokens, width)
    arguments = (rows, row_of_route, weights, out, top_k, width, block)
    launcher.start(
        _combine, tokens * -(-width // block), *arguments, launch_pdl=supports_pdl(out.device)
    )
    return out
