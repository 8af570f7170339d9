"""What DeepEP's three transports have in common."""

import abc
import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from moekit.backends.interface import Rows
from moekit.errors import MoEError, dtype_name
from moekit.formats.scales import unpack_ue8m0
from moekit.formats.tensors import QuantizedRows
from moekit.parallel.peers import Peers
from moekit.parallel.sums import repeats
from moekit.parallel.transport import Batch, Channel, Exchange, Transport
from moekit.routing import Routing

# bf16 rows, or FP8 codes and their scales.
Payload = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass
class SharedBuffer:
    """NVSHMEM starts once in a process, so micro-batches take turns with one buffer."""

    buffer: Any
    users: int = 0
    receive: Callable[[], None] | None = None  # the second half of a low-latency call


_BUFFERS: dict[tuple[str, Channel], SharedBuffer] = {}


def takes(function: Callable[..., Any], argument: str) -> bool:
    """Builds of DeepEP differ in their arguments, but not in their version."""
    return argument in inspect.signature(function).parameters


class DeepEp(Transport):
    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        if channel.dtype != torch.bfloat16:
            return f"DeepEP carries bfloat16, and the tokens are {dtype_name(channel.dtype)}"
        try:
            importlib.import_module("deep_ep")
        except Exception as error:  # its import also asserts on the GPUs and on NCCL
            return f"deep_ep cannot be imported ({error}); install DeepEP, such as sgl-deep-ep"
        return None

    def __init__(self, channel: Channel, peers: Peers) -> None:
        super().__init__(channel, peers)
        self.experts = channel.slots * peers.size
        self.width = self.padded_hidden(channel.hidden)
        if (key := (self.name, channel)) not in _BUFFERS:
            with self._reported():
                _BUFFERS[key] = SharedBuffer(self.new_buffer(importlib.import_module("deep_ep")))
        self.shared = _BUFFERS[key]
        self.shared.users += 1
        self.buffer = self.shared.buffer

    @staticmethod
    def padded_hidden(hidden: int) -> int:
        """The kernels move rows 512 bytes at a time, in FP8 too."""
        return hidden + -hidden % 512

    @abc.abstractmethod
    def new_buffer(self, deep_ep: ModuleType) -> Any:
        """A collective."""

    @abc.abstractmethod
    def steps(self, batch: Batch) -> Exchange:
        """`exchange`, with rows as wide as DeepEP needs and ids and weights in its dtypes."""

    def exchange(self, batch: Batch) -> Exchange:
        ids = batch.routing.ids.long().contiguous()
        weights = batch.routing.weights.float().masked_fill(ids < 0, 0).contiguous()
        batch = batch._replace(rows=self.widen(batch.rows), routing=Routing(ids, weights))
        with self._reported():
            output = yield from self.steps(batch)
        return output[:, : self.channel.hidden].contiguous()

    def close(self) -> None:
        self.shared.users -= 1
        if self.shared.users:
            return
        del _BUFFERS[self.name, self.channel]
        # `destroy` waits for every rank, with no limit, so without them all the buffer must leak.
        try:
            self.peers.gather_objects(None, self.channel.device)
        except (MoEError, RuntimeError):  # the second, once DeepEP has ended the CUDA context
            return
        self.buffer.destroy()

    def widen(self, rows: torch.Tensor) -> torch.Tensor:
        padding = self.width - rows.shape[1]
        return functional.pad(rows, (0, padding)) if padding else rows.contiguous()

    def narrow(self, payload: Payload) -> Rows:
        """Received `[..., width]` rows as the experts take them."""
        hidden, format = self.channel.hidden, self.channel.format
        if isinstance(payload, torch.Tensor):
            return payload.flatten(0, -2)[:, :hidden]
        assert format is not None
        group = format.group[1] or self.width
        data, scale = (part.flatten(0, -2) for part in payload)
        if scale.dtype == torch.int32:
            scale = unpack_ue8m0(scale, self.width // group)
        scale = scale[:, : -(-hidden // group)]
        return QuantizedRows(format, data[:, :hidden], scale, dtype=self.channel.dtype)

    def fabric_options(self, buffer_class: Callable[..., Any]) -> dict[str, bool]:
        options = dict(self.channel.options)
        if takes(buffer_class, "use_fabric"):
            # Such builds reach across nodes by NVLink only with both.
            return {"use_fabric": options.get("allow_mnnvl", False)} | options
        if options.pop("use_fabric", False):
            raise MoEError("transport_options has use_fabric, which this build of DeepEP lacks")
        return options

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, AssertionError) as error:
            self.peers.give_up(f"{self.name} failed on rank {self.peers.rank}: {error}", error)


def merge_repeats(routing: Routing) -> Routing:
    """One route for each of a token's experts, with the sum of their weights: DeepEP needs it."""
    ids, repeated = routing.ids, repeats(routing.ids)
    weights = torch.where(ids[:, :, None] == ids[:, None], routing.weights[:, None], 0).sum(2)
    return Routing(ids.masked_fill(repeated, -1), weights.masked_fill(repeated, 0))


def cannot_merge(channel: Channel) -> str | None:
    if channel.weight_on_input and channel.top_k > 1:
        return f"with weight_on_input it takes a top_k of 1, not {channel.top_k}"
    return None
