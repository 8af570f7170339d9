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
from moekit.parallel.deepep.adapter import DeepEp, cannot_merge, merge_repeats, takes
from moekit.parallel.slabs import slab_routing
from moekit.parallel.transport import Batch, Channel, Exchange
from moekit.routing import Routing

HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
LARGEST_TOP_K = 11


class DeepEpLowLatency(DeepEp):
    name = "deepep-low-latency"
    fixed_capacity = True
    option_names = ("allow_mnnvl", "use_fabric")

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format.name in ("fp8-group128", "nvfp4")

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        if channel.top_k > LARGEST_TOP_K:
            return f"top_k is {channel.top_k}, and its kernels take at most {LARGEST_TOP_K}"
        if channel.hidden > HIDDEN_SIZES[-1]:
            return f"hidden is {channel.hidden}, and its kernels take at most {HIDDEN_SIZES[-1]}"
        # DeepEP reads this itself, and asserts on it with no message.
        if (depth := 2 * _capacity(channel) + 2) > int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)):
            return f"{channel.max_tokens} rows a rank need an NVSHMEM_QP_DEPTH of {depth} or more"
        return cannot_merge(channel) or super().declines(channel)

    @classmethod
    def most_rows(cls, channel: Channel, tokens: int) -> tuple[int, int]:
        return channel.slots * channel.group.size() * _capacity(channel), 1

    @staticmethod
    def padded_hidden(hidden: int) -> int:
        return next(size for size in HIDDEN_SIZES if size >= hidden)

    def new_buffer(self, deep_ep: ModuleType) -> Any:
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            _capacity(self.channel), self.width, self.peers.size, self.experts
        )
        return deep_ep.Buffer(
            self.channel.group,
            num_rdma_bytes=size,
            low_latency_mode=True,
            num_qps_per_rank=self.channel.slots,
            explicitly_destroy=True,
            **self.fabric_options(deep_ep.Buffer),
        )

    def steps(self, batch: Batch) -> Exchange:
        rows, routing = batch.rows, merge_repeats(batch.routing)
        if self.channel.weight_on_input:  # weights do not travel, so they go in here
            rows = (rows * routing.weights).to(rows.dtype)
            routing = Routing(routing.ids, torch.ones_like(routing.weights))
        rounding = self._rounding(batch.static_scale)
        self._receive()
        slabs, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            x=rows,
            topk_idx=routing.ids,
            num_max_dispatch_tokens_per_rank=_capacity(self.channel),
            num_experts=self.experts,
            return_recv_hook=True,
            **rounding,
        )
        self.shared.receive = hook
        yield None

        self._receive(hook)
        capacity = self.peers.size * _capacity(self.channel)
        received = (
            self._nvfp4_rows(slabs[0], slabs[1], batch.static_scale)
            if "use_nvfp4" in rounding
            else self.narrow(slabs)
        )
        outputs = yield received, slab_routing(counts, capacity, self.likely_routes(batch))
        outputs = self.widen(outputs).unflatten(0, (-1, capacity))
        self._receive()
        total, _, hook = self.buffer.low_latency_combine(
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
        if not takes(self.buffer.low_latency_dispatch, "use_nvfp4"):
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
        capacity = self.peers.size * _capacity(self.channel)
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


def _capacity(channel: Channel) -> int:
    """Slabs hold a multiple of 4 rows, or of NVFP4's tiles of 128."""
    multiple = 128 if channel.format == Format("nvfp4") else 4
    return channel.max_tokens + -channel.max_tokens % multiple


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason}, so rows travel as bfloat16", stacklevel=2)
