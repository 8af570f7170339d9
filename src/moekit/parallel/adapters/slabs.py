"""Decode kernels that deliver a slab for each expert, and apply the weights in the combine."""

from typing import ClassVar

import torch

from moekit.formats.format import Format
from moekit.parallel.adapters.base import Adapter, cannot_merge
from moekit.parallel.transport import Batch, Channel
from moekit.routing import Routing, merge_repeats, slab_routing

HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


def capacity_of(channel: Channel) -> int:
    """Rows from each rank. Slabs hold a multiple of 4, or of NVFP4's tiles of 128."""
    multiple = 128 if channel.format == Format("nvfp4") else 4
    return channel.max_tokens + -channel.max_tokens % multiple


class SlabAdapter(Adapter):
    fixed_capacity = True
    largest_top_k: ClassVar[int]

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        if channel.top_k > cls.largest_top_k:
            return f"top_k is {channel.top_k}, and its kernels take at most {cls.largest_top_k}"
        if channel.hidden > HIDDEN_SIZES[-1]:
            return f"hidden is {channel.hidden}, and its kernels take at most {HIDDEN_SIZES[-1]}"
        return cannot_merge(channel) or super().declines(channel)

    @classmethod
    def most_rows(cls, channel: Channel, tokens: int) -> tuple[int, int]:
        return channel.slots * channel.group.size() * capacity_of(channel), 1

    @staticmethod
    def padded_hidden(hidden: int) -> int:
        return next(size for size in HIDDEN_SIZES if size >= hidden)

    def outgoing(self, batch: Batch) -> tuple[torch.Tensor, Routing]:
        """The rows to dispatch, and the routing to dispatch and combine them with."""
        rows, routing = batch.rows, merge_repeats(batch.routing)
        if self.channel.weight_on_input:  # weights do not travel, so they go in here
            rows = (rows * routing.weights).to(rows.dtype)
            routing = Routing(routing.ids, torch.ones_like(routing.weights))
        return rows, routing

    def local_routing(self, counts: torch.Tensor, batch: Batch) -> Routing:
        capacity = self.peers.size * capacity_of(self.channel)
        return slab_routing(counts, capacity, self.likely_routes(batch))

    def as_slabs(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.widen(outputs).unflatten(0, (self.channel.slots, -1))
