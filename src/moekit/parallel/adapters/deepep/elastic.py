"""DeepEP 2's `ElasticBuffer`, with no host sync: results are as long as the worst case."""

import collections
import math
from types import ModuleType
from typing import Any

import torch

from moekit.formats.format import Format
from moekit.formats.scales import encode_ue8m0, pack_ue8m0
from moekit.formats.tensors import quantize_rows
from moekit.parallel.adapters.base import Adapter, Payload, cannot_merge
from moekit.parallel.adapters.deepep.buffer import BufferAdapter
from moekit.parallel.transport import Batch, Channel, Exchange
from moekit.routing import Routing, merge_repeats

# Micro-batches in flight have a transport each, and take turns with one buffer.
_OPEN: dict[Channel, list["DeepEpElastic"]] = collections.defaultdict(list)


class DeepEpElastic(Adapter):
    name = "deepep-v2"
    module, requirement = BufferAdapter.module, BufferAdapter.requirement
    fixed_capacity = True
    option_names = ("expand", "allow_hybrid_mode")

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format.name in ("fp8-group128", "fp8-group32", "mxfp8")

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        reason = super().why_unavailable(device)
        if reason is None and not hasattr(cls.library(), "ElasticBuffer"):
            return "the installed DeepEP has no ElasticBuffer, which came with version 2"
        return reason

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        return cannot_merge(channel) or super().declines(channel)

    @classmethod
    def most_rows(cls, channel: Channel, tokens: int) -> tuple[int, int]:
        rows, top_k = super().most_rows(channel, tokens)
        return (rows * top_k, 1) if channel.options.get("expand") else (rows, top_k)

    def open(self, library: ModuleType) -> None:
        channel = self.channel
        if alike := _OPEN[channel]:
            self.buffer: Any = alike[0].buffer
            alike.append(self)
            return
        # DeepEP borrows the group's NCCL communicator, which is null until a collective on the GPU.
        self.meet()
        self.buffer = library.ElasticBuffer(
            channel.group,
            num_max_tokens_per_rank=channel.max_tokens,
            hidden=self.width,
            num_topk=channel.top_k,
            use_fp8_dispatch=channel.format is not None,
            allow_hybrid_mode=channel.options.get("allow_hybrid_mode", True),
            num_cpu_timeout_secs=math.ceil(channel.timeout),
            num_gpu_timeout_secs=math.ceil(channel.timeout),
            explicitly_destroy=True,
        )
        alike.append(self)

    def steps(self, batch: Batch) -> Exchange:
        routing, expand = merge_repeats(batch.routing), bool(self.channel.options.get("expand"))
        payload, ids, weights, handle, arrival = self.buffer.dispatch(
            x=self._payload(batch.rows),
            topk_idx=routing.ids,
            topk_weights=routing.weights,
            num_experts=self.experts,
            num_max_tokens_per_rank=self.channel.max_tokens,
            expert_alignment=1,
            async_with_compute_stream=True,
            do_cpu_sync=False,
            do_expand=expand,
        )
        yield None

        arrival.current_stream_wait()
        # Rows past the last received one are uninitialized, and so are their ids.
        rows, counts = torch.arange(len(weights), device=weights.device), None
        if expand:
            ends = handle.psum_num_recv_tokens_per_expert.long()
            ids, weights = torch.bucketize(rows, ends, right=True)[:, None], weights[:, None]
            counts, unused = ends.diff(prepend=ends.new_zeros(1)), rows >= ends[-1]
        else:
            unused = rows >= handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        ids, expected = ids.masked_fill(unused[:, None], -1), self.likely_routes(batch)
        local = Routing(ids, weights, counts=counts, expected_rows=expected)
        outputs = yield self.narrow(payload), local
        total, _, arrival = self.buffer.combine(
            x=self.widen(outputs), handle=handle, async_with_compute_stream=True
        )
        yield None

        arrival.current_stream_wait()
        return total

    def close(self) -> None:
        (alike := _OPEN[self.channel]).remove(self)
        if not alike:
            del _OPEN[self.channel]
            super().close()

    def free(self) -> None:
        self.buffer.destroy()

    def _payload(self, rows: torch.Tensor) -> Payload:
        if (format := self.channel.format) is None:
            return rows
        quantized = quantize_rows(rows, format)
        scale = quantized.scale.contiguous()
        if format.scale_type == "ue8m0":
            scale = pack_ue8m0(encode_ue8m0(scale) if scale.is_floating_point() else scale)
        return quantized.data, scale
