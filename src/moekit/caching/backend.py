"""Running the usual backend on a cache's slots, or on groups of experts that stream past them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.routing import route_on_device
from moekit.backends.tracing import build_backend
from moekit.caching.slots import Slots
from moekit.caching.staging import Stacks
from moekit.routing import Routing, Scores, find_holes

_Method = Callable[[Backend, Routing], torch.Tensor]


class CacheBackend(Backend):
    """Its own description has the whole layer's shapes on the slots' device, but no values."""

    name = "expert cache"

    def __init__(self, host: Description, slots: Slots) -> None:
        def holding(stacks: Stacks, **changes: Any) -> Description:
            changes |= slots.scalars
            return dataclasses.replace(host.with_tensors(stacks), **changes)

        total, size = slots.experts, slots.staging.size
        whole = {name: one[:1].expand(total, *one.shape[1:]) for name, one in slots.stacks.items()}
        super().__init__(holding(whole))
        self.slots = slots
        self.on_slots = build_backend(holding(slots.stacks, tuned_experts=total))
        self.fuses_dense = self.on_slots.fuses_dense
        self._on_buffers = [
            build_backend(holding(buffer, expert_map=slots.staging.expert_map))
            for buffer in slots.staging.buffers
        ]
        self._groups = -(-total // size)

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        return None

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        # Only one group's output is not zero for a route, so the sum is exact in any dtype.
        return self._call(lambda backend, part: backend.routes(x, part), routing, x.dtype)

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        if self.description.options.batch_invariant:
            chunk = tokens_per_chunk(self._route_bytes() * routing.ids.shape[1])
            return in_chunks(self._sum_in_order, x, routing, chunk)
        return self._run(x, routing)

    def route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        if self.description.options.batch_invariant:
            return self.run(x, route_on_device(scores))
        return self._run(x, scores)

    def _run(self, x: Rows, choice: Routing | Scores) -> torch.Tensor:
        total = self._call(lambda backend, part: backend.run(x, part), choice, torch.float32)
        return total.to(x.dtype)

    def _sum_in_order(self, x: Rows, routing: Routing) -> torch.Tensor:
        """The same bits from the slots and from groups, whose partial sums would be rounded."""
        weights = routing.weights.float()
        if self.description.weight_on_input:
            weights = torch.ones_like(weights)
        weights = weights.masked_fill(find_holes(routing.ids, self.slots.experts), 0)
        total = weights.new_zeros(x.shape)
        for route, weight in zip(self.routes(x, routing).unbind(1), weights.T, strict=True):
            total += route * weight[:, None]
        return total.to(x.dtype)

    def _call(self, method: _Method, choice: Routing | Scores, sums: torch.dtype) -> torch.Tensor:
        slots = self.slots
        with slots.staging.turn():
            slots.refresh()
            if slots.has_room_for(choice):
                return method(self.on_slots, slots.admit(choice))
            routing = route_on_device(choice) if isinstance(choice, Scores) else choice
            return self._stream(method, routing, sums)

    def _stream(self, method: _Method, routing: Routing, sums: torch.dtype) -> torch.Tensor:
        """It reads the slots and leaves them as they are, for the decoding that follows."""
        slots, size = self.slots, self.slots.staging.size
        ids = routing.ids.masked_fill(find_holes(routing.ids, slots.experts), -1).int()
        # Holes land in a spare last entry.
        wanted = ids.new_full((self._groups * size + 1,), -1)
        wanted.scatter_(0, ids.flatten().long() % len(wanted), ids.flatten())
        total = None
        for group in slots.staging.filled(
            self._groups, lambda group: slots.stage[group % 2](wanted, group * size)
        ):
            part = method(self._on_buffers[group % 2], Routing(ids - group * size, routing.weights))
            total = part.to(sums) if total is None else total.add_(part)
            del part  # or it would outlive the next group's allocations
        assert total is not None
        return total

    def fuse_dense(
        self, router: DenseProjection | None, shared: SharedWeights | None, dtype: torch.dtype
    ) -> FusedDense | None:
        return self.on_slots.fuse_dense(router, shared, dtype)

    def _route_bytes(self) -> int:
        """A route's output from one group, and its sum over the groups."""
        return 2 * 4 * self.description.hidden_size

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        sums = self._route_bytes() * tokens
        if self.description.options.batch_invariant:
            per_token = self._route_bytes() * top_k
            sums += per_token * min(tokens, tokens_per_chunk(per_token))
        backends = (self.on_slots, self._on_buffers[0])
        inner = max(backend.workspace_bytes(tokens, top_k) for backend in backends)
        return inner + sums + 40 * tokens * top_k

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        cached = min(max_tokens, self.slots.count // top_k)
        sizes = {min(max_tokens, cached + 1), *self._on_buffers[0].warmup_sizes(max_tokens, top_k)}
        return sorted(sizes.union(self.on_slots.warmup_sizes(cached, top_k) if cached else ()))

    def describe(self, top_k: int) -> list[str]:
        slots = self.slots
        size = sum(tensor.nbytes for tensor in slots.stacks.values())
        return [
            f"expert cache: {slots.count} slots, {size / 2**20:.1f} MiB on {slots.device}; from "
            f"{slots.count // top_k + 1} tokens, experts stream in groups of {slots.staging.size}",
            *self.on_slots.describe(top_k),
        ]
