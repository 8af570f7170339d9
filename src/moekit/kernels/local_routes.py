"""Routes as outside kernels take them, in one launch. In PyTorch it is about twenty."""

import torch
import triton
import triton.language as tl

from moekit.kernels.launcher import Launcher
from moekit.routing import Routing


@triton.jit(do_not_specialize=["tokens"])
def _local_routes(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor | None,
    out_ids: tl.tensor,
    out_weights: tl.tensor,
    tokens: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    block_m: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    token = tl.program_id(0) * block_m + tl.arange(0, block_m)[:, None]
    slot = tl.arange(0, block_k)[None, :]
    place, inside = token * top_k + slot, (token < tokens) & (slot < top_k)
    given = tl.load(ids + place, inside, -1)
    local = tl.where((given >= 0) & (given < experts), given, -1).to(tl.int32)
    if expert_map is not None:
        local = tl.load(expert_map + local, local >= 0, -1).to(tl.int32)
    weight = tl.load(weights + place, local >= 0, 0.0).to(tl.float32)
    same = local[:, :, None] == local[:, None, :]
    total = tl.sum(tl.where(same, weight[:, None, :], 0.0), 2)
    is_first = tl.min(tl.where(same, slot[:, None, :], block_k), 2) == slot
    tl.store(out_ids + place, tl.where(is_first, local, -1), inside)
    tl.store(out_weights + place, tl.where(is_first, total, 0.0), inside)


def local_routes(
    launcher: Launcher,
    ids: torch.Tensor,
    weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    experts: int,
) -> Routing:
    """For `dense` tensors. `experts` is the global count.

    It does not use PDL, because the next kernel is another library's and may read at once.
    """
    tokens, top_k = ids.shape
    block_k = triton.next_power_of_2(top_k)
    block_m = max(1, min(128, 1024 // block_k**2))
    found = ids.new_empty(ids.shape, dtype=torch.int32)
    merged = ids.new_empty(ids.shape, dtype=torch.float32)
    arguments = (ids, weights, expert_map, found, merged, tokens, experts, top_k, block_m, block_k)
    launcher.start(_local_routes, -(-tokens // block_m), *arguments)
    return Routing(found, merged)
