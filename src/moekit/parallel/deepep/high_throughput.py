"""DeepEP's prefill kernels: one copy of a token for each rank, and a combine that only adds."""

from types import ModuleType
from typing import Any

from moekit.formats.format import Format
from moekit.formats.tensors import quantize_rows
from moekit.parallel.deepep.adapter import DeepEp, Payload
from moekit.parallel.transport import Batch, Exchange
from moekit.routing import Routing


class DeepEpHighThroughput(DeepEp):
    name = "deepep-high-throughput"
    waits_for_counts = True
    option_names = ("allow_mnnvl", "use_fabric")

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format.name == "fp8-group128"

    def new_buffer(self, deep_ep: ModuleType) -> Any:
        kind, ranks, row = deep_ep.Buffer, self.peers.size, 2 * self.width
        configs = (kind.get_dispatch_config(ranks), kind.get_combine_config(ranks))
        return kind(
            self.channel.group,
            num_nvl_bytes=max(one.get_nvl_buffer_size_hint(row, ranks) for one in configs),
            num_rdma_bytes=max(one.get_rdma_buffer_size_hint(row, ranks) for one in configs),
            explicitly_destroy=True,
            **self.fabric_options(kind),
        )

    def steps(self, batch: Batch) -> Exchange:
        payload: Payload = batch.rows
        if self.channel.format is not None:
            quantized = quantize_rows(batch.rows, self.channel.format)
            payload = (quantized.data, quantized.scale.contiguous())
        per_rank, per_node, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(
            topk_idx=batch.routing.ids, num_experts=self.experts
        )
        payload, ids, weights, counts, handle, arrival = self.buffer.dispatch(
            x=payload,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=batch.routing.ids,
            topk_weights=batch.routing.weights,
            async_finish=True,
        )
        yield None
        arrival.current_stream_wait()
        outputs = yield self.narrow(payload), Routing(ids, weights, expected_rows=sum(counts))
        total, _, arrival = self.buffer.combine(
            x=self.widen(outputs), handle=handle, async_finish=True
        )
        yield None
        arrival.current_stream_wait()
        return total
