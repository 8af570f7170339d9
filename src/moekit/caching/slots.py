"""One layer's slots, and the plain PyTorch specification of the kernels that fill them."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from moekit.backends.routing import route_on_device
from moekit.backends.triton.availability import interpreted, launcher_for, why_unavailable
from moekit.caching.pages import pin
from moekit.caching.staging import Stacks, empty_stacks, staging_for
from moekit.errors import MoEError
from moekit.routing import Routing, Scores, routes_shape

if TYPE_CHECKING:
    from moekit.kernels.expert_cache import SlotTable

# Fills place `i` of some stacks with expert `wanted[first + i]`, unless that is -1.
Fetch = Callable[[torch.Tensor, int], None]


class Slots:
    """Copies of the most recently used experts of `host`. They start as the first ones.

    Attributes:
        stacks: `host`'s tensors, with slots in place of experts.
        scalars: copies of the static activation scales, which all experts share.
        counters: the routes that were looked up, and the hits among them, without guesses.
    """

    @torch.inference_mode(False)
    def __init__(self, host: Stacks, scalars: Stacks, count: int, device: torch.device) -> None:
        reason = why_unavailable(device)
        if reason is not None and device.type != "cpu":
            raise MoEError(f"expert_cache cannot use Triton: {reason}")
        self._has_kernels = reason is None or interpreted()
        # Aliases, which keep their memory if someone sets the originals' `data`.
        self.host, self._host_scalars = (
            {name: tensor.detach() for name, tensor in each.items()} for each in (host, scalars)
        )
        self.count, self.device = count, device
        for tensor in host.values() if device.type == "cuda" else ():
            pin(tensor, device)
        self.experts = len(next(iter(host.values())))
        self.stacks = empty_stacks(host, count, device)
        self.scalars = {name: one.to(device, copy=True) for name, one in scalars.items()}
        self.staging = staging_for(host, device)
        self.expert_in = torch.arange(count, dtype=torch.int32, device=device)
        self.slot_of = torch.nn.functional.pad(self.expert_in, (0, self.experts - count), value=-1)
        self.counters, self._guesses, self._clock = (
            torch.zeros(size, dtype=torch.int64, device=device) for size in (2, 2, 1)
        )
        self._last_use = torch.zeros(count, dtype=torch.int64, device=device)
        self._wanted = torch.empty_like(self.expert_in)
        self._fill = self._fetcher(self.stacks, None)  # they are booked before they are filled
        self.stage = [self._fetcher(buffer, self.slot_of) for buffer in self.staging.buffers]
        self._versions: list[int] = []

    def holds(self, host: Stacks, scalars: Stacks, device: torch.device) -> bool:
        """Whether it was built for this very memory."""
        ours, theirs = (
            {name: (one.data_ptr(), one.shape, one.dtype) for name, one in tensors.items()}
            for tensors in (self.host | self._host_scalars, host | scalars)
        )
        return ours == theirs and device == self.device

    def refresh(self) -> None:
        """Copy every slot's expert again, if the host's tensors were written since."""
        tensors = (*self.host.values(), *self._host_scalars.values())
        if (versions := [tensor._version for tensor in tensors]) != self._versions:
            self._fill(self.expert_in, 0)
            for name, scalar in self.scalars.items():
                scalar.fill_(self._host_scalars[name].item())
            self._versions = versions

    def has_room_for(self, choice: Routing | Scores) -> bool:
        """A slot for each route, as the host cannot know how many experts they have in common."""
        return math.prod(routes_shape(choice)) <= self.count

    def admit(self, choice: Routing | Scores, *, is_guess: bool = False) -> Routing:
        """Up to `count` routes, with slots for ids, once the slots hold their experts."""
        counters = self._guesses if is_guess else self.counters
        if isinstance(choice, Scores) and (choice.logits.shape[0] > 1 or not self._has_kernels):
            choice = route_on_device(choice)
        if self._has_kernels:
            from moekit.kernels import expert_cache  # which needs Triton

            kind = (
                choice.kind()
                if isinstance(choice, Scores)
                else (choice.ids.dtype, choice.weights.dtype)
            )
            launcher = launcher_for(self.device, (self.experts, self.count, kind))
            routing = expert_cache.admit(launcher, self._table, choice, self._wanted, counters)
        else:
            assert isinstance(choice, Routing)
            routing = Routing(self._admit_plainly(choice.ids, counters), choice.weights)
        self._fill(self._wanted, 0)
        return routing

    @functools.cached_property
    def _table(self) -> "SlotTable":
        from moekit.kernels.expert_cache import SlotTable  # which needs Triton

        return SlotTable(self.slot_of, self.expert_in, self._last_use, self._clock)

    def _admit_plainly(self, ids: torch.Tensor, counters: torch.Tensor) -> torch.Tensor:
        """Each miss takes the least recently used slot that none of this call's routes hits."""
        routes = ids.flatten().tolist()
        live = [expert for expert in routes if 0 <= expert < self.experts]
        expert_in, last_use = self.expert_in.tolist(), self._last_use.tolist()
        before, hits = int(self._clock), sum(expert in expert_in for expert in live)
        spare = [slot for slot, expert in enumerate(expert_in) if expert not in live]
        victims = iter(sorted(spare, key=last_use.__getitem__))
        self._wanted.fill_(-1)
        for number, expert in enumerate(live, before + 1):
            if expert not in expert_in:
                slot = next(victims)
                self.slot_of[expert_in[slot]], self.slot_of[expert] = -1, slot
                self.expert_in[slot] = self._wanted[slot] = expert_in[slot] = expert
            self._last_use[expert_in.index(expert)] = number
        self._clock += len(live)
        counters += torch.tensor([len(live), hits])
        slots = [expert_in.index(expert) if expert in live else -1 for expert in routes]
        return torch.tensor(slots, dtype=torch.int32).view(ids.shape)

    def _fetcher(self, targets: Stacks, slot_of: torch.Tensor | None) -> Fetch:
        if not self._has_kernels:
            return functools.partial(_fetch_plainly, self.host, targets)
        from moekit.kernels.expert_cache import Fetcher  # which needs Triton

        host, into, slots = (list(each.values()) for each in (self.host, targets, self.stacks))
        return Fetcher(host, into, slots, slot_of)


def _fetch_plainly(host: Stacks, targets: Stacks, wanted: torch.Tensor, first: int) -> None:
    for name, target in targets.items():
        for place, expert in enumerate(wanted[first : first + len(target)].tolist()):
            if expert >= 0:
                target[place] = host[name][expert]
