"""Routing on whichever device holds the logits."""

import torch

from moekit.backends.triton.availability import on_device, why_unavailable
from moekit.routing import Routing, Scores, route


def route_on_device(scores: Scores) -> Routing:
    device = scores.logits.device
    if device.type != "cuda" or torch.compiler.is_compiling() or why_unavailable(device):
        return route(scores)
    from moekit.kernels import router
    from moekit.kernels.launching import Launcher

    with on_device(device):
        return router.route(Launcher(), scores)
