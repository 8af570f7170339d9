"""Routing, and sorting the routes, on whichever device holds them."""

import torch

from moekit.backends.triton.availability import has_triton, launcher_for, on_device
from moekit.routing import Routing, Scores, route


def route_on_device(scores: Scores) -> Routing:
    if not has_triton(scores.logits):
        return route(scores)
    from moekit.kernels import topk

    device = scores.logits.device
    with on_device(device):
        return topk.route(launcher_for(device, scores.kind()), scores)


def sort_on_device(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """Each route's row, once all are sorted by expert and in any order within one.

    `ids` is flat and not empty. Its holes are -1, and so are their rows.
    """
    if not has_triton(ids):
        holes = ids < 0
        return ids.masked_fill(holes, experts).argsort().argsort().int().masked_fill_(holes, -1)
    import triton.language as tl

    from moekit.backends.triton.pipeline import permute_strategy
    from moekit.kernels import operands, permutation, permute, topk

    block = permute_strategy(len(ids), 1, experts).block
    sizes = tl.constexpr(permutation.Sizes(1, experts, experts))
    routes = permutation.Routes(operands.dense(ids), None, None, sizes)
    launcher = launcher_for(ids.device, (experts, block, ids.dtype))
    with on_device(ids.device):
        # Nothing reads the tiles, so any height will do.
        found = permute.permute(launcher, topk.Logits(), routes, block_m=128, block=block)
    return found.row_of_route[: len(ids)]
