"""Tensor parallelism's sum over ranks, which also carries their stamps."""

import torch

from moekit.errors import MoEError
from moekit.parallel.peers import Peers
from moekit.parallel.stamps import STAMP_SIZE, StampCheck


def sum_over_ranks(
    partial: torch.Tensor, stamp: torch.Tensor, peers: Peers, check: StampCheck, *, in_order: bool
) -> torch.Tensor:
    """In fp32, and in the order of the ranks if `in_order`. NaN if their stamps differ."""
    size = partial.numel()
    if partial.is_cpu:  # where the check costs no sync, and a mismatch would crash gloo
        headers = peers.gather_headers(stamp, torch.tensor([len(partial)]))
        if check.note(headers[:, :STAMP_SIZE]):
            return torch.full_like(partial, torch.nan)
        if len(set(counts := headers[:, STAMP_SIZE].tolist())) > 1:
            raise MoEError(f"the tensor group's ranks passed {counts} tokens; expected the same")
    if not size:
        return partial
    if in_order:  # a ring adds in an order that depends on a value's position in the batch
        everyone = peers.all_gather(torch.cat([partial.flatten(), stamp.view(partial.dtype)]))()
        stamps = everyone[:, size:].flatten().clone().view(stamp.dtype)
        parts = everyone[:, :size].float().unbind()
        total = sum(parts[1:], parts[0])
    else:
        wide = partial.new_empty(size + peers.size * STAMP_SIZE, dtype=torch.float32)
        total, stamps = wide[:size], wide[size:]
        total.view(partial.shape).copy_(partial)
        stamps.zero_().view(peers.size, -1)[peers.rank].copy_(stamp)
        peers.all_reduce(wide)()
    differ = check.note(stamps.view(peers.size, -1))
    return total.view(partial.shape).to(partial.dtype).masked_fill(differ, torch.nan)
