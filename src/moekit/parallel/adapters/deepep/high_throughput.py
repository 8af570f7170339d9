"""DeepEP's prefill kernels: one copy of a token for each rank, and a combine that only adds."""

from moekit.formats.format import Format
from moekit.formats.tensors import quantize_rows
from moekit.parallel.adapters.base import Payload
from moekit.parallel.adapters.deepep import buffer
from moekit.parallel.transport import Batch, Channel, Exchange
from moekit.routing import Routing

MOST_SLOTS_ON_ONE_NODE = 128


class DeepEpHighThroughput(buffer.BufferAdapter):
    name = "deepep-high-throughput"
    waits_for_counts = True

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format.name == "fp8-group128"

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        ranks = channel.group.size()
        if ranks <= buffer.RANKS_PER_NODE and channel.slots > MOST_SLOTS_ON_ONE_NODE:
            return (
                f"a rank holds {channel.slots} experts, and on one node its kernels take at most "
                f"{MOST_SLOTS_ON_ONE_NODE}"
            )
        if (reason := super().declines(channel)) is not None:
            return reason
        try:
            cls.library().Buffer.get_dispatch_config(ranks)
        except AssertionError:  # builds differ in their list
            return f"DeepEP has no kernels for {ranks} ranks; it has them for 2, 4, 8, 16 and more"
        return None

    @classmethod
    def needs_of(cls, channel: Channel) -> buffer.Needs:
        kind, ranks = cls.library().Buffer, channel.group.size()
        row = 2 * cls.padded_hidden(channel.hidden)
        configs = (kind.get_dispatch_config(ranks), kind.get_combine_config(ranks))
        rdma_bytes = max(one.get_rdma_buffer_size_hint(row, ranks) for one in configs)
        return buffer.Needs(
            nvl_bytes=max(one.get_nvl_buffer_size_hint(row, ranks) for one in configs),
            rdma_bytes=rdma_bytes,
            queue_pairs=kind.num_sms if rdma_bytes else 0,
        )

    def steps(self, batch: Batch) -> Exchange:
        shared = self.shared
        shared.prefills += 1
        shared.is_dirty = True
        payload: Payload = batch.rows
        if self.channel.format is not None:
            quantized = quantize_rows(batch.rows, self.channel.format)
            payload = (quantized.data, quantized.scale.contiguous())
        per_rank, per_node, per_expert, in_rank, _ = shared.buffer.get_dispatch_layout(
            topk_idx=batch.routing.ids, num_experts=self.experts
        )
        payload, ids, weights, counts, handle, arrival = shared.buffer.dispatch(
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
        total, _, arrival = shared.buffer.combine(
            x=self.widen(outputs), handle=handle, async_finish=True
        )
        yield None
        arrival.current_stream_wait()
        shared.prefills -= 1
        shared.clean()  # now, since the next decode may be a graph's replay
        return total
