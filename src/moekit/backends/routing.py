"""Routing on whichever device holds the logits."""

from moekit.backends.triton.availability import has_triton, launcher_for, on_device
from moekit.routing import Routing, Scores, route


def route_on_device(scores: Scores) -> Routing:
    if not has_triton(scores.logits):
        return route(scores)
    from moekit.kernels import topk

    device = scores.logits.device
    with on_device(device):
        return topk.route(launcher_for(device, scores.kind()), scores)
