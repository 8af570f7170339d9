"""`Experts` whose weights stay in host memory, while their cache follows the model's device."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch

from moekit.attachments import overrides, share_hooks
from moekit.backends.interface import PROJECTIONS, Backend
from moekit.backends.triton.availability import on_device
from moekit.caching.backend import CacheBackend
from moekit.caching.pages import in_pages
from moekit.caching.slots import Slots
from moekit.errors import MoEError, require_integer
from moekit.experts import (
    STATIC_SCALES,
    Experts,
    backend_of,
    description_of,
    held_description,
    per_expert_buffers,
    release_backend,
)
from moekit.routing import Scores


def cache_experts(experts: Experts, slots: int, top_k: int, device: torch.device) -> Experts:
    """`experts` behind a cache on `device`; or all of them there, if there is a slot for each."""
    require_slots(slots, top_k, experts.num_experts)
    if held_description(experts).device.type == "meta":
        return experts
    if slots == experts.num_experts and not isinstance(experts, CachedExperts):
        return experts.to(device)
    for method in ("forward", "routes"):
        if overrides(experts, Experts, method):
            raise MoEError(
                f"experts is a {type(experts).__name__} with a {method} of its own, which a cache "
                "of its weights would lose; expert_cache needs plain Experts"
            )
    return CachedExperts(experts, slots, device)


def require_slots(slots: int, top_k: int, experts: int) -> None:
    require_integer("expert_cache", slots)
    if not top_k <= slots <= experts:
        raise MoEError(
            f"expert_cache is {slots}; expected from {top_k}, a token's routes, "
            f"to {experts}, all the experts"
        )


class CachedExperts(Experts):
    """Its buffers, and so its state dict, are the whole experts."""

    # They outlive the backend, as a captured graph has their addresses.
    _slots: Slots | None = None

    def __init__(self, experts: Experts, slots: int, device: torch.device) -> None:
        layer = description_of(experts)
        stacks = layer.held_tensors()
        layer = layer.with_tensors({name: in_pages(one) for name, one in stacks.items()})
        names = (*PROJECTIONS, *(f"{name}_bias" for name in PROJECTIONS), *STATIC_SCALES)
        super().__init__(
            **{name: getattr(layer, name) for name in names},
            activation=layer.activation,
            weight_on_input=layer.weight_on_input,
            options=layer.options,
        )
        share_hooks(experts, self)
        self._count, self._device = slots, device
        self._open()

    def _open(self) -> None:
        """At once on a GPU, since pinning is not allowed while a graph is captured."""
        release_backend(self)
        if self._device.type == "cuda":
            backend_of(self)

    def _build_backend(self) -> Backend:
        if self._device.type == "meta":
            raise MoEError("the expert cache is on the meta device; expected a real one")
        if self.expert_map is not None:
            raise MoEError("experts has an expert_map; expert_cache needs all experts")
        scales = [name for name in STATIC_SCALES if self._buffers[name] is not None]
        stacks = list(per_expert_buffers(self))
        # A cast, a copy or an assignment leaves tensors in ordinary memory.
        host, scalars = (
            {name: in_pages(self.get_buffer(name)) for name in names} for names in (stacks, scales)
        )
        self._buffers.update(host | scalars)
        if self._slots is None or not self._slots.holds(host, scalars, self._device):
            self.__dict__["_slots"] = None  # first, as there may be no room for both
            self.__dict__["_slots"] = Slots(host, scalars, self._count, self._device)
            self._after_writing()
        return CacheBackend(held_description(self), cast(Slots, self._slots))

    def _traced_backend(self) -> Backend:
        return torch.compiler.disable(_untraced)(self)

    def _before_writing(self) -> None:
        if self._device.type == "cuda":  # whose queued calls may yet read the host's tensors
            torch.cuda.synchronize(self._device)

    def _after_writing(self) -> None:
        """A graph's replay would not notice the new values."""
        if self._slots is not None:
            with self._slots.staging.turn():
                self._slots.refresh()
            if self._device.type == "cuda":  # the next replay may be on another stream
                torch.cuda.current_stream(self._device).synchronize()

    def _close(self) -> None:
        self._before_writing()
        self._slots = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self._device)).device
        super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).dtype), recurse)
        if device != self._device:
            self._close()
            self._device = device
        self._open()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_slots": None}


def _untraced(experts: CachedExperts) -> Backend:
    """A graph break: `torch.compile`'s operator for a backend may not change any state."""
    backend: Any = backend_of(experts)
    for method in {"run", "routes", "route_and_run"} - vars(backend).keys():
        setattr(backend, method, torch.compiler.disable(getattr(backend, method)))
    return backend


def prefetch(experts: CachedExperts, scores: Scores) -> None:
    """Admit the experts of a guess, on the current stream, which the next call must wait for."""
    slots = cast(CacheBackend, backend_of(experts)).slots
    if slots.has_room_for(scores):
        with on_device(slots.device):
            slots.admit(scores, is_guess=True)


def cache_counts(module: torch.nn.Module) -> tuple[int, int]:
    """The routes that all caches in `module` have looked up, and the hits among them. It syncs."""
    caches = (one._slots for one in module.modules() if isinstance(one, CachedExperts))
    counts = [slots.counters.tolist() for slots in caches if slots is not None]
    return sum(routes for routes, _ in counts), sum(hits for _, hits in counts)
