"""For decode: collectives of one fixed size, so the host never needs a count."""

from moekit.parallel.sums import sum_rows
from moekit.parallel.transport import Batch, Exchange, Transport, padded_places


class LowLatency(Transport):
    name = "low-latency"
    fixed_capacity = True

    def exchange(self, batch: Batch) -> Exchange:
        capacity = self.channel.max_tokens
        packets = self.wire.pack(batch.rows, batch.routing, batch.static_scale, count=capacity)
        if batch.tokens > capacity:
            # Any negative id is a hole, so the first can tell the peers how large the batch was.
            self.wire.field(packets, "ids")[0, :1].fill_(-batch.tokens)
        # Each rank would get a full buffer anyway, so they may as well all get the same one.
        arrival = self.peers.all_gather(packets)
        yield None
        packets = arrival().flatten(0, 1)
        self.note_tokens(-self.wire.field(packets, "ids")[::capacity, 0])
        outputs = yield self.unpack(packets, self.likely_routes(batch))
        arrival = self.peers.all_to_all(outputs)
        yield None
        return sum_rows(arrival(), padded_places(self.owners(batch.routing), capacity))
