"""For decode: collectives of one fixed size, so the host never needs a count."""

from moekit.parallel.peers import Peers
from moekit.parallel.sums import sum_rows
from moekit.parallel.transport import Batch, Channel, Exchange, Transport, padded_places
from moekit.parallel.wire import Wire


class LowLatency(Transport):
    name = "low-latency"
    fixed_capacity = True

    def __init__(self, channel: Channel, peers: Peers) -> None:
        super().__init__(channel, peers)
        self.wire = Wire(channel.hidden, channel.top_k, channel.dtype, channel.format, stamped=True)

    def exchange(self, batch: Batch) -> Exchange:
        capacity = self.channel.max_tokens
        packets = self.wire.pack(batch.rows, batch.routing, batch.static_scale, count=capacity)
        self.wire.field(packets, "stamp")[0].copy_(batch.stamp)
        if batch.tokens > capacity:
            # Any negative id is a hole, so the first can tell the peers how large the batch was.
            self.wire.field(packets, "ids")[0, :1].fill_(-batch.tokens)
        # Each rank would get a full buffer anyway, so they may as well all get the same one.
        arrival = self.peers.all_gather(packets)
        yield None
        packets = arrival().flatten(0, 1)
        self.note_tokens(-self.wire.field(packets, "ids")[::capacity, 0])
        self.note_stamps(self.wire.field(packets, "stamp")[::capacity])
        outputs = yield self.unpack(packets, self.likely_routes(batch))
        arrival = self.peers.all_to_all(outputs)
        yield None
        return sum_rows(arrival(), padded_places(self.owners(batch.routing), capacity))
