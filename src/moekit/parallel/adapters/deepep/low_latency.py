"""DeepEP's decode kernels: they quantize, deliver slabs, and apply the weights in the combine."""

import functools
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from moekit.formats.format import Format
from moekit.formats.scales import unswizzle
from moekit.formats.tensors import QuantizedRows
from moekit.parallel.adapters.base import takes
from moekit.parallel.adapters.deepep.buffer import BufferAdapter, Needs, SlabSizes
from moekit.parallel.adapters.slabs import SlabAdapter, capacity_of
from moekit.parallel.transport import Batch, Channel, Exchange


class DeepEpLowLatency(SlabAdapter, BufferAdapter):
    name = "deepep-low-latency"
    largest_top_k = 11

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format.name in ("fp8-group128", "nvfp4")

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        # DeepEP reads this itself, and asserts on it with no message.
        if (depth := 2 * capacity_of(channel) + 2) > int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)):
            return f"{channel.max_tokens} rows a rank need an NVSHMEM_QP_DEPTH of {depth} or more"
        return super().declines(channel)

    @classmethod
    def needs_of(cls, channel: Channel) -> Needs:
        ranks, capacity = channel.group.size(), capacity_of(channel)
        hidden, experts = cls.padded_hidden(channel.hidden), channel.slots * ranks
        size = cls.library().Buffer.get_low_latency_rdma_size_hint(capacity, hidden, ranks, experts)
        slabs = SlabSizes(capacity, hidden, experts)
        return Needs(rdma_bytes=size, queue_pairs=channel.slots, slabs=slabs)

    def open(self, library: ModuleType) -> None:
        super().open(library)
        if not self.shared.has_decoded:
            self.shared.has_decoded = True
            self.shared.clean()

    def steps(self, batch: Batch) -> Exchange:
        rows, routing = self.outgoing(batch)
        rounding = self._rounding(batch.static_scale)
        self._receive()
        slabs, counts, handle, _, hook = self.shared.buffer.low_latency_dispatch(
            x=rows,
            topk_idx=routing.ids,
            num_max_dispatch_tokens_per_rank=capacity_of(self.channel),
            num_experts=self.experts,
            return_recv_hook=True,
            **rounding,
        )
        self.shared.receive = hook
        yield None

        self._receive(hook)
        received = (
            self._nvfp4_rows(slabs[0], slabs[1], batch.static_scale)
            if "use_nvfp4" in rounding
            else self.narrow(slabs)
        )
        outputs = self.as_slabs((yield received, self.local_routing(counts, batch)))
        self._receive()
        total, _, hook = self.shared.buffer.low_latency_combine(
            x=outputs,
            topk_idx=routing.ids,
            topk_weights=routing.weights,
            handle=handle,
            return_recv_hook=True,
        )
        self.shared.receive = hook
        yield None

        self._receive(hook)
        return total

    def _receive(self, hook: Callable[[], None] | None = None) -> None:
        """Finish `hook`'s call, or any: each call clears the flags that the one before it uses."""
        pending = self.shared.receive
        if pending is not None and hook in (None, pending):
            self.shared.receive = None
            pending()

    def _rounding(self, static_scale: torch.Tensor | None) -> dict[str, Any]:
        format = self.channel.format
        if format is None:
            return {"use_fp8": False}
        if format.name != "nvfp4":
            packed = format.scale_type == "ue8m0"
            return {"use_fp8": True, "round_scale": packed, "use_ue8m0": packed}
        if not takes(self.shared.buffer.low_latency_dispatch, "use_nvfp4"):
            _warn_once("this build of DeepEP has no use_nvfp4")
        elif static_scale is None:
            _warn_once("DeepEP's NVFP4 needs experts with input_format nvfp4 and an input_scale")
        else:
            return {"use_fp8": False, "use_nvfp4": True, "x_global_scale": 1 / static_scale}
        return {"use_fp8": False}

    def _nvfp4_rows(
        self, data: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor | None
    ) -> QuantizedRows:
        """The scales come as a permuted view of 128x4 tiles, with the experts last."""
        slots, hidden = self.channel.slots, self.channel.hidden
        capacity = self.peers.size * capacity_of(self.channel)
        tiles = scale.view(torch.uint8).permute(5, 2, 4, 0, 1, 3).reshape(slots, capacity, -1)
        scale = unswizzle(tiles, capacity, self.width // 16).flatten(0, 1)
        # Builds order the dimensions of the codes differently, but their strides tell them apart.
        data = data.permute(sorted(range(3), key=data.stride, reverse=True)).flatten(0, 1)
        return QuantizedRows(
            "nvfp4",
            data[:, : -(-hidden // 2)],
            scale[:, : -(-hidden // 16)],
            dtype=self.channel.dtype,
            global_scale=global_scale,
            columns=hidden,
        )


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason}, so rows travel as bfloat16", stacklevel=2)
