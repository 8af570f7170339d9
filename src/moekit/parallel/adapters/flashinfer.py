"""FlashInfer's NVLink all-to-all: a token goes once to each rank, and the combine only adds."""

import itertools
import math
from types import ModuleType
from typing import Any, Self

import torch
from torch.nn import functional

from moekit.parallel.adapters.base import Adapter
from moekit.parallel.peers import Peers
from moekit.parallel.transport import Batch, Channel, Exchange
from moekit.routing import Routing

TOP_K_SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)
LONGEST_TIMEOUT = 24 * 60 * 60

# FlashInfer gives instances of equal sizes one workspace, whatever their groups, and allows it one
# exchange at a time. So each open transport has a capacity that no other has.
_CAPACITIES: set[int] = set()


class FlashInferOneSided(Adapter):
    name = "flashinfer-one-sided"
    module = "flashinfer.moe_ep"
    requirement = "flashinfer-python 0.7.8 or later"
    dtypes = (torch.bfloat16, torch.float16)
    fixed_capacity = True

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        reason = super().why_unavailable(device)
        if reason is None and not hasattr(cls.library(), "NVLinkOneSidedAlltoAll"):
            return f"this FlashInfer has no NVLinkOneSidedAlltoAll; install {cls.requirement}"
        return reason

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        experts = channel.slots * channel.group.size()
        sizes = [size for size in TOP_K_SIZES if size <= experts]
        if channel.top_k > sizes[-1]:
            return f"top_k is {channel.top_k}; for {experts} experts it takes at most {sizes[-1]}"
        return super().declines(channel)

    @staticmethod
    def padded_hidden(hidden: int) -> int:
        """Its fastest kernels move rows 16 bytes at a time."""
        return hidden + -hidden % 8

    def open(self, library: ModuleType) -> None:
        channel, peers = self.channel, self.peers
        supported = library.NVLinkOneSidedAlltoAll.is_platform_supported()
        verdicts, capacities = zip(
            *peers.gather_objects((supported, _CAPACITIES), channel.device), strict=True
        )
        if not all(verdicts):
            raise self.refusal(f"rank {verdicts.index(False)}'s GPU does not have all NVLinks up")
        taken = set().union(*capacities)
        self._capacity = next(
            one for one in itertools.count(channel.max_tokens) if one not in taken
        )
        self._top_k = next(size for size in TOP_K_SIZES if size >= channel.top_k)
        is_packed = channel.format is not None
        self.communication = library.NVLinkOneSidedAlltoAll(
            library.BootstrapConfig(
                world_size=peers.size, rank=peers.rank, process_group=channel.group
            ),
            library.MoEEpCommParams(
                num_experts=self.experts,
                top_k=self._top_k,
                max_tokens_per_rank=self._capacity,
                hidden_size=self.width,
                dtype=channel.dtype,
            ),
            library.NVLinkOneSidedConfig(
                extra_payload_bytes_per_token=is_packed * max(self.wire.width - 2 * self.width, 0),
                comm_backend=_CommBackend(peers, channel.device),
                timeout_sec=min(math.ceil(channel.timeout), LONGEST_TIMEOUT),
                # The sentinel protocol rewrites some words, so it cannot carry arbitrary bytes.
                sync_protocol="fence" if is_packed else "auto",
            ),
        )
        _CAPACITIES.add(self._capacity)

    def steps(self, batch: Batch) -> Exchange:
        channel, rows, routing = self.channel, batch.rows, batch.routing
        if channel.format is not None:
            rows = self.wire.pack(rows[:, : channel.hidden], routing, batch.static_scale)
        elif rows.data_ptr() % 16:
            rows = rows.clone()
        padding = (0, self._top_k - channel.top_k)
        received = self.communication.dispatch(
            rows,
            functional.pad(routing.ids.int(), padding, value=-1),
            functional.pad(routing.weights, padding),
            runtime_max_tokens_per_rank=channel.max_tokens,
        )
        yield None

        ids, weights = (
            one[:, : channel.top_k] for one in (received.topk_ids, received.topk_weights)
        )
        local = Routing(
            self.local_slots(ids), weights.contiguous(), expected_rows=self.likely_routes(batch)
        )
        read = self.narrow if channel.format is None else self.wire.rows
        outputs = yield read(received.hidden_states), local
        total: torch.Tensor = self.communication.combine(self.widen(outputs))
        yield None

        return total

    def free(self) -> None:
        self.communication.destroy()
        _CAPACITIES.remove(self._capacity)


class _CommBackend:
    """FlashInfer's protocol for setting up. Its own splits a subgroup into the wrong ranks."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self._peers, self._device = peers, device

    def Get_rank(self) -> int:
        return self._peers.rank

    def Get_size(self) -> int:
        return self._peers.size

    def allgather(self, data: Any) -> tuple[Any, ...]:
        return tuple(self._peers.gather_objects(data, self._device))

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data)[root]

    def barrier(self) -> None:
        self.allgather(None)

    def Split(self, color: int, key: int) -> Self:
        """An EP group's ranks all pass one color, and their own rank as the key."""
        return self
