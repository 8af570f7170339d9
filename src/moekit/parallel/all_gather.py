"""Every rank gets every token, padded to the largest batch. The host waits for the counts."""

from moekit.parallel.sums import sum_rows
from moekit.parallel.transport import Batch, Exchange, Transport, padded_places


class AllGather(Transport):
    name = "all-gather"
    waits_for_counts = True

    def exchange(self, batch: Batch) -> Exchange:
        everyone = self.read_counts(batch, batch.stamp.new_full((1,), batch.tokens))
        if everyone is None:
            return (yield from self.exchange_nothing(batch))
        counts = everyone[:, 0].tolist()
        rows_per_rank = max(1, *counts)
        packets = self.wire.pack(batch.rows, batch.routing, batch.static_scale, count=rows_per_rank)
        arrival = self.peers.all_gather(packets)
        yield None
        expected_rows = -(-sum(counts) * self.channel.top_k // self.peers.size)
        outputs = yield self.unpack(arrival().flatten(0, 1), expected_rows)
        # A reduce-scatter in two halves: the same bytes travel, but the sum is in fp32 and in a
        # fixed order.
        arrival = self.peers.all_to_all(outputs)
        yield None
        return sum_rows(arrival(), padded_places(self.owners(batch.routing), rows_per_rank))
