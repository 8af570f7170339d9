"""Mooncake's decode kernels. They go on without a rank that times out, which here is an error."""

from types import ModuleType

import torch

from moekit.formats.format import Format
from moekit.parallel.adapters.slabs import SlabAdapter, capacity_of
from moekit.parallel.stamps import STAMP_SIZE
from moekit.parallel.transport import Batch, Exchange

LONGEST_TIMEOUT_US = 2**31 - 1


class Mooncake(SlabAdapter):
    name = "mooncake"
    module = "mooncake.mooncake_ep_buffer"
    requirement = "mooncake-transfer-engine"
    option_names = ("disable_p2p",)
    largest_top_k = 17

    @classmethod
    def carries(cls, format: Format) -> bool:
        return format == Format("fp8-group128")  # it has no power-of-two scales

    def open(self, library: ModuleType) -> None:
        channel, ranks = self.channel, self.peers.size
        size = library.Buffer.get_ep_buffer_size_hint(
            capacity_of(channel), self.width, ranks, self.experts
        )
        self.buffer = library.Buffer(channel.group, size, **channel.options)
        # The kernels clear the entry of a rank that they give up on, and then drop its routes.
        self._active_ranks = torch.ones(ranks, dtype=torch.int32, device=channel.device)

    def steps(self, batch: Batch) -> Exchange:
        rows, routing = self.outgoing(batch)
        common = {
            "topk_idx": routing.ids,
            "active_ranks": self._active_ranks,
            "timeout_us": min(round(self.channel.timeout * 1e6), LONGEST_TIMEOUT_US),
            "return_recv_hook": True,
        }
        # The hooks hold only addresses, so the events keep the tensors alive until they have run.
        slabs, counts, handle, _event, receive = self.buffer.dispatch(
            x=rows,
            num_max_dispatch_tokens_per_rank=capacity_of(self.channel),
            num_experts=self.experts,
            use_fp8=self.channel.format is not None,
            **common,
        )
        yield None

        receive()
        outputs = yield self.narrow(slabs), self.local_routing(counts, batch)
        total, _event, receive = self.buffer.combine(
            x=self.as_slabs(outputs), topk_weights=routing.weights, handle=handle, **common
        )
        yield None

        receive()
        # A rank that was given up on still gets its combine flags, with stale rows. Only the masks
        # of its peers can tell it so.
        everyone = self.peers.all_gather(torch.cat([batch.stamp, self._active_ranks]))()
        self.note_stamps(everyone[:, :STAMP_SIZE])
        self._active_ranks.copy_((everyone[:, STAMP_SIZE:] == 1).all(0))
        self.spoil((self._active_ranks == 0).any())
        return total

    def check(self) -> None:
        active = self.peers.read(self._active_ranks).tolist()
        if 0 in active:
            self.peers.give_up(
                f"rank {self.peers.rank} of {self.peers.size} lost a peer: Mooncake marked rank "
                f"{active.index(0)} inactive, as it died or did not answer within the timeout of "
                f"{self.channel.timeout:g} s",
                None,
            )
        super().check()

    def free(self) -> None:
        del self.buffer  # only its destructor frees it
