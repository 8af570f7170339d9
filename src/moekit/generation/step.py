"""A transformers model's decode step over a static cache, replayed as a CUDA graph."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from moekit.checkpoints.hosts import import_transformers
from moekit.generation.prefetch import prefetching


class NotCapturableError(Exception):
    """Why a generation has to run eagerly. Nothing has been sampled yet."""


class DecodeStep:
    """Reads a prompt, and then gives the logits that follow each further token.

    Attributes:
        logits: `[batch, vocabulary]` after the last token. The next step overwrites them.
    """

    def __init__(
        self, model: Any, prompt: torch.Tensor, mask: torch.Tensor | None, max_length: int
    ) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._cache = _static_cache(model, max_length)
        name = next((one for one in ("cache", "past_key_values") if one in parameters), None)
        if name is None:
            raise NotCapturableError(f"{type(model).__name__} has a cache of its own")
        self._arguments = {name: self._cache, "use_cache": True, "return_dict": True}
        if "logits_to_keep" in parameters:
            self._arguments["logits_to_keep"] = 1
        # The causal mask hides the places that are not written yet, so this one never changes.
        self._mask = None
        if mask is None or mask.all():
            positions = torch.arange(prompt.shape[1], device=prompt.device).expand_as(prompt)
        else:
            self._mask = torch.nn.functional.pad(mask, (0, max_length - mask.shape[1]), value=1)
            positions = (mask.long().cumsum(1) - 1).clamp(min=0)
        self._tokens, self._positions = prompt[:, -1:].clone(), positions[:, -1:].clone()
        # The last token takes the decode step, which so compiles its kernels before the capture.
        try:
            if prompt.shape[1] > 1:
                self._forward(prompt[:, :-1], positions[:, :-1])
            with prefetching(model, prompt.device):
                first = self._step()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a fault that is not the cache's comes again, eagerly
            raise NotCapturableError(f"it does not run on a static cache ({error!r})") from error
        self.logits = first.clone()
        before = _host_state(self._cache)
        with prefetching(model, prompt.device):
            self._replay = capture(lambda: self.logits.copy_(self._step()), prompt.device)
        if changed := [
            key for key, one in _host_state(self._cache).items() if before.get(key) != one
        ]:
            raise NotCapturableError(f"its cache updates {changed[0]} on the host")

    def advance(self, tokens: torch.Tensor) -> None:
        """Start the step for `[batch]` tokens. It does not wait for the device."""
        self._tokens.copy_(tokens[:, None])
        self._replay()

    def _step(self) -> torch.Tensor:
        logits = self._forward(self._tokens, self._positions)
        self._positions.add_(1)
        return logits

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        output = self._model(
            input_ids=tokens, position_ids=positions, attention_mask=self._mask, **self._arguments
        )
        return output.logits[:, -1]


def capture(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """What replays `step`, which is recorded and not run."""
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    try:
        with torch.cuda.device(device), torch.cuda.graph(graph), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # torch then raises before a sync reaches CUDA, where it would spoil the capture.
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise NotCapturableError(f"its decode step cannot be captured ({reason})") from error
    return graph.replay


def _static_cache(model: Any, length: int) -> Any:
    caches = import_transformers().cache_utils
    try:
        cache = caches.StaticCache(config=model.config, max_cache_len=length)
    except (KeyError, TypeError, ValueError) as error:
        raise NotCapturableError(f"transformers has no static cache for it ({error!r})") from error
    # A sliding window counts its tokens on the host. Over a full layer, the mask does its work.
    cache.layers = [
        caches.StaticLayer(max_cache_len=length)
        if type(layer) is caches.StaticSlidingWindowLayer
        else layer
        for layer in cache.layers
    ]
    return cache


def _host_state(cache: Any) -> dict[str, object]:
    """What a replay cannot change: Python's values, and where the tensors are."""

    def outline(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.data_ptr(), value.shape
        if isinstance(value, dict):
            return {key: outline(one) for key, one in value.items()}
        return [outline(one) for one in value] if isinstance(value, list | tuple) else value

    return {
        f"{name} of {type(holder).__name__} {index}": outline(value)
        for index, holder in enumerate([*cache.layers, cache])
        for name, value in vars(holder).items()
    }
