"""Kernels write rows straight into the peers' buffers, which CUDA IPC maps. One machine only.

Each rank's buffer, with a section for each sender:

    | dispatch flags | combine flags | packets [ranks, capacity] | outputs [ranks, capacity] |

One copy of each is enough. A peer sends its next packets only after this rank's combine flag,
which follows the reading of the last ones; likewise outputs follow this rank's dispatch flag.
"""

import importlib.util
import inspect
import itertools
import socket

import torch
from torch.multiprocessing import reductions

from moekit.errors import MoEError, PeerLostError
from moekit.parallel.peers import Peers
from moekit.parallel.transport import Batch, Channel, Exchange, Transport, padded_places
from moekit.sizes import round_up

SIGNAL_BYTES = 16  # an int64 flag, and the sender's stamp
_EXPANDABLE_SEGMENTS = (
    ". With expandable_segments, torch shares memory by a system call that containers usually "
    "forbid; remove it from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or allow SYS_PTRACE"
)


class OneSided(Transport):
    name = "one-sided"
    fixed_capacity = True

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip is not None:
            return f"it needs an NVIDIA GPU, and the tokens are on {device}"
        return None if importlib.util.find_spec("triton") else "it needs Triton"

    def __init__(self, channel: Channel, peers: Peers) -> None:
        super().__init__(channel, peers)
        ranks, capacity, device = peers.size, channel.max_tokens, channel.device
        # Bytes for each sender. Rows start on 16-byte boundaries, so that copies are vectorised.
        parts = {
            "sent": SIGNAL_BYTES,
            "returned": SIGNAL_BYTES,
            "packets": capacity * self.wire.width,
            "outputs": round_up(capacity, 8) * channel.hidden * channel.dtype.itemsize,
        }
        *starts, total = itertools.accumulate(
            (round_up(ranks * part, 256) for part in parts.values()), initial=0
        )
        with torch.inference_mode(False):
            self._buffers = self._map_buffers(total)
            self._epochs = torch.zeros(ranks, dtype=torch.int64, device=device)
            self._lost = torch.zeros(1, dtype=torch.int32, device=device)
            self._offsets, sections = {}, {}  # where this rank writes, and what it reads
            for (name, part), start in zip(parts.items(), starts, strict=True):
                self._offsets[name] = start + peers.rank * part
                sections[name] = self._buffers[peers.rank][start : start + ranks * part]
            self._sent = sections["sent"].view(torch.int64).view(ranks, 2)
            self._returned = sections["returned"].view(torch.int64).view(ranks, 2)
            self._packets = sections["packets"].view(-1, self.wire.width).fill_(0xFF)
            self._outputs = sections["outputs"].view(channel.dtype).view(-1, channel.hidden)
        self._addresses = torch.tensor([one.data_ptr() for one in self._buffers], device=device)
        # A peer may write only once this rank's buffer is blank. Reading waits for the device.
        peers.gather_objects(int(self._lost), device)

    def _map_buffers(self, size: int) -> list[torch.Tensor]:
        """Every rank's buffer of `size` zero bytes. A collective."""
        peers, device = self.peers, self.channel.device
        if len(hosts := set(peers.gather_objects(socket.gethostname(), device))) > 1:
            raise MoEError(f"one-sided needs one machine; the group spans {sorted(hosts)}")
        buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        failure, handles = None, []
        try:
            # torch counts one reader for each handle, and frees the memory after the last.
            handles = [
                None if rank == peers.rank else reductions.reduce_tensor(buffer)[1]
                for rank in range(peers.size)
            ]
        except RuntimeError as error:
            failure = str(error)
        everyone, buffers = peers.gather_objects(handles, device), []
        try:
            if all(everyone):
                for rank, theirs in enumerate(everyone):
                    buffers.append(
                        buffer if rank == peers.rank else _open(theirs[peers.rank], device)
                    )
        except RuntimeError as error:
            failure = str(error)
        for rank, reason in enumerate(peers.gather_objects(failure, device)):
            if reason is not None:
                raise MoEError(
                    f"one-sided needs CUDA IPC, which failed on rank {rank}: {reason}"
                    f"{_EXPANDABLE_SEGMENTS if 'pidfd' in reason else ''}"
                )
        return buffers

    def exchange(self, batch: Batch) -> Exchange:
        from moekit.kernels import exchange  # Triton is absent on some platforms

        def send(rows: torch.Tensor, wanted: torch.Tensor, section: str) -> None:
            exchange.push_rows(rows, wanted, self._addresses, self._lost, self._offsets[section])

        def signal(flag: str, count: int) -> None:
            offset = self._offsets[flag]
            exchange.signal(self._addresses, self._epochs, self._lost, batch.stamp, offset, count)

        def wait(flags: torch.Tensor) -> torch.Tensor:
            return exchange.wait(flags, self._epochs, self._lost, self.channel.timeout)

        owners = self.owners(batch.routing)
        packets = self.wire.pack(batch.rows, batch.routing, batch.static_scale)
        send(packets.view(torch.int32), self.needs(owners), "packets")
        signal("sent", batch.tokens)
        yield None

        self.note_tokens(wait(self._sent))
        self.note_stamps(self._sent.view(torch.int32)[:, 2:])
        rows, routing = self.unpack(self._packets, self.likely_routes(batch))
        outputs = yield rows, routing
        wanted = (routing.ids >= 0).any(1).view(self.peers.size, -1)
        send(outputs.unflatten(0, wanted.shape), wanted, "outputs")
        # Senders write only the rows that this rank needs, so the others must read as holes.
        self.wire.field(self._packets, "ids").fill_(-1)
        signal("returned", 0)
        yield None

        wait(self._returned)
        if not len(owners):
            return batch.rows
        places = padded_places(owners, len(self._outputs) // self.peers.size)
        return exchange.sum_rows(self._outputs, places).masked_fill_(self._lost != 0, torch.nan)

    def check(self) -> None:
        if lost := int(self._lost):
            raise PeerLostError(
                f"rank {self.peers.rank} of {self.peers.size} lost a peer: rank {lost - 1} died, "
                f"gave up or did not answer within the timeout of {self.channel.timeout:g} s"
            )
        self._raise_flagged()

    def close(self) -> None:
        if self.channel.device.type == "cuda":
            torch.cuda.synchronize(self.channel.device)  # kernels may still use the addresses
        del self._buffers, self._sent, self._returned, self._packets, self._outputs


def _open(handle: tuple[object, ...], device: torch.device) -> torch.Tensor:
    arguments = inspect.signature(reductions.rebuild_cuda_tensor).bind(*handle).arguments
    # Opened on this rank's device, and not its owner's, the memory is mapped for peer access.
    return reductions.rebuild_cuda_tensor(**arguments | {"storage_device": device.index})
