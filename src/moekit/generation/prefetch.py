"""Fetching the next layer's likely experts while the bus would be idle.

Neighbouring layers see nearly the same residual stream, so the next router's choice for this
layer's input is a good guess. A wrong guess costs time on the bus, and changes no result.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch

from moekit.attachments import has_hooks
from moekit.caching.experts import CachedExperts, prefetch
from moekit.layer import MoE
from moekit.router import scores_of


class _Lookahead:
    """The two hooks between a layer and the next."""

    def __init__(self, stream: torch.cuda.Stream | None, following: MoE) -> None:
        self._stream, self._following = stream, following
        self._rows: torch.Tensor | None = None

    def start(self, layer: MoE, arguments: tuple[torch.Tensor, ...], output: object) -> None:
        following = self._following
        assert following.to_logits is not None and isinstance(following.experts, CachedExperts)
        # They are held until the join, or their memory would be reused under the other stream.
        self._rows = rows = arguments[0].flatten(0, -2)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(rows.device))
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            scores = scores_of(following.router, following.to_logits(rows), None)
            prefetch(following.experts, scores)

    def join(self, *arguments: object) -> None:
        if self._rows is not None and self._stream is not None:
            torch.cuda.current_stream(self._rows.device).wait_stream(self._stream)
        self._rows = None


@contextlib.contextmanager
def prefetching(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Meanwhile, whole forward passes of `model` prefetch. A graph that is captured goes on to."""
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    stream = _side_stream(device) if device.type == "cuda" else None
    with contextlib.ExitStack() as hooks:
        for layer, following in itertools.pairwise(layers):
            if _can_guess(following):
                ahead = _Lookahead(stream, following)
                hooks.callback(ahead.join)
                hooks.enter_context(layer.register_forward_hook(ahead.start))
                hooks.enter_context(following.register_forward_pre_hook(ahead.join))
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _can_guess(layer: MoE) -> bool:
    """A hook on the projection would take the guess for a call. A hash router needs token ids."""
    to_logits = layer.to_logits
    is_quiet = isinstance(to_logits, torch.nn.Module) and not has_hooks(to_logits)
    return isinstance(layer.experts, CachedExperts) and is_quiet and layer.router.table is None
