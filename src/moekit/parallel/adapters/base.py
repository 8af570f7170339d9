"""What the transports over outside libraries have in common."""

import abc
import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch.nn import functional

from moekit.backends.interface import Rows
from moekit.errors import MoEError, dtype_name
from moekit.formats.scales import unpack_ue8m0
from moekit.formats.tensors import QuantizedRows
from moekit.parallel.peers import Peers
from moekit.parallel.transport import Batch, Channel, Exchange, Transport
from moekit.routing import Routing

# bf16 rows, or FP8 codes and their scales.
Payload = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

# Buffers that could not be freed. Their destructors might wait for a dead peer.
_ABANDONED: list["Adapter"] = []


def takes(function: Callable[..., Any], argument: str) -> bool:
    """Builds of a library can differ in their arguments, but not in their version."""
    return argument in inspect.signature(function).parameters


class Adapter(Transport):
    module: ClassVar[str]
    requirement: ClassVar[str]  # what to install
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16,)
    device_type: ClassVar[str] = "cuda"

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        if device.type != cls.device_type:  # Mooncake would give its kernels a host address
            return f"it needs a GPU, and the tokens are on {device}"
        try:
            cls.library()
        except Exception as error:  # these imports also assert on the GPUs and on NCCL
            return f"{cls.module} cannot be imported ({error}); install {cls.requirement}"
        return None

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        if channel.dtype not in cls.dtypes:
            carried = " or ".join(map(dtype_name, cls.dtypes))
            return f"it carries {carried}, and the tokens are {dtype_name(channel.dtype)}"
        return super().declines(channel)

    @classmethod
    def library(cls) -> ModuleType:
        return importlib.import_module(cls.module)

    def __init__(self, channel: Channel, peers: Peers) -> None:
        super().__init__(channel, peers)
        self.experts = channel.slots * peers.size
        self.width = self.padded_hidden(channel.hidden)
        self._here = torch.zeros(1, device=channel.device)
        with self._calling(), torch.inference_mode(False):
            self.open(self.library())

    @staticmethod
    def padded_hidden(hidden: int) -> int:
        """DeepEP's kernels move rows 512 bytes at a time, in FP8 too."""
        return hidden + -hidden % 512

    @abc.abstractmethod
    def open(self, library: ModuleType) -> None:
        """Set up the library's buffers. A collective."""

    @abc.abstractmethod
    def steps(self, batch: Batch) -> Exchange:
        """`exchange`, with rows of `width`, int64 ids and fp32 weights."""

    @abc.abstractmethod
    def free(self) -> None:
        """Undo `open`. Every rank has finished with the buffers."""

    def exchange(self, batch: Batch) -> Exchange:
        self.peers.require_alive()
        ids = batch.routing.ids.long().contiguous()
        weights = batch.routing.weights.float().masked_fill(ids < 0, 0).contiguous()
        steps = self.steps(
            batch._replace(rows=self.widen(batch.rows), routing=Routing(ids, weights))
        )
        sent = None
        while True:  # and not `yield from`, under which the caller would run inside `_calling`
            with self._calling():
                try:
                    step = steps.send(sent)
                except StopIteration as stop:
                    output: torch.Tensor = stop.value
                    return output[:, : self.channel.hidden].contiguous()
            sent = yield step

    def close(self) -> None:
        # Freeing may wait for every rank, with no limit, so without them all the buffers must leak.
        try:
            self.meet()
        except (MoEError, RuntimeError):  # the second, once a kernel has ended the CUDA context
            _ABANDONED.append(self)
            return
        with self._calling():
            self.free()

    def meet(self) -> None:
        """Wait until every rank's device has come this far."""
        self.peers.read(self.peers.all_gather(self._here)())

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

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """The libraries use the current device, and after a failure their ranks are out of step."""
        try:
            with torch.cuda.device_of(self._here):
                yield
        except MoEError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            self.peers.give_up(f"{self.name} failed on rank {self.peers.rank}: {error}", error)


def cannot_merge(channel: Channel) -> str | None:
    if channel.weight_on_input and channel.top_k > 1:
        return f"with weight_on_input it takes a top_k of 1, not {channel.top_k}"
    return None
