"""Routing on whichever device holds the logits."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch

from moekit.backends.triton.availability import on_device, why_unavailable
from moekit.routing import Routing, Scores, route

if TYPE_CHECKING:
    from moekit.kernels.launcher import Launcher


def route_on_device(scores: Scores) -> Routing:
    device = scores.logits.device
    if device.type != "cuda" or torch.compiler.is_compiling() or why_unavailable(device):
        return route(scores)
    from moekit.kernels import topk

    with on_device(device):
        return topk.route(_launcher(device, scores.kind()), scores)


@functools.cache
def _launcher(device: torch.device, kind: Hashable) -> "Launcher":
    """One for each device, as a kernel is loaded on each."""
    from moekit.kernels.launcher import Launcher  # which needs Triton

    return Launcher()
