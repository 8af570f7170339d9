"""For prefill: a token goes once to each rank that needs it. The host waits for the counts."""

import torch

from moekit.parallel.sums import sum_rows
from moekit.parallel.transport import Batch, Exchange, Transport


class AllToAll(Transport):
    name = "all-to-all"
    waits_for_counts = True

    def exchange(self, batch: Batch) -> Exchange:
        peers, owners = self.peers, self.owners(batch.routing)
        needs = self.needs(owners)
        ranks = torch.arange(peers.size, device=needs.device)[:, None, None]
        routes = (batch.routing.ids // self.channel.slots == ranks).sum((1, 2))
        packets = self.wire.pack(batch.rows, batch.routing, batch.static_scale)
        if (counts := self.read_counts(batch, torch.cat([needs.sum(1), routes]))) is None:
            return (yield from self.exchange_nothing(batch))
        sending = counts[peers.rank, : peers.size].tolist()
        receiving, arriving_routes = counts[:, peers.rank :: peers.size].T.tolist()
        arrival = peers.all_to_all(packets[needs.nonzero()[:, 1]], sending, receiving)
        del packets
        yield None
        outputs = yield self.unpack(arrival(), sum(arriving_routes))
        arrival = peers.all_to_all(outputs, receiving, sending)
        yield None
        # Rows come back in the order that they left: by rank, and then by token.
        order = needs.flatten().cumsum(0).view(needs.shape).T - 1
        places = order.gather(1, owners.clamp(min=0)).masked_fill(owners < 0, -1)
        return sum_rows(arrival(), places)
