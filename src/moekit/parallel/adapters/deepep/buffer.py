"""The one `Buffer` that DeepEP's prefill and decode kernels share.

NVSHMEM starts once in a process, and a second start asserts across nodes. The decode kernels always
need it, and the prefill kernels do across nodes. A buffer that has started it cannot grow, so it is
built with room for both.
"""

import abc
import socket
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from torch import distributed

from moekit.errors import MoEError
from moekit.parallel.adapters.base import Adapter, takes
from moekit.parallel.transport import Channel

RANKS_PER_NODE = 8  # to DeepEP, whatever the machines have


class SlabSizes(NamedTuple):
    """The decode kernels' layout of the buffer, in the order of DeepEP's arguments."""

    capacity: int
    hidden: int
    experts: int


class Needs(NamedTuple):
    nvl_bytes: int = 0
    rdma_bytes: int = 0
    queue_pairs: int = 0
    slabs: SlabSizes | None = None

    @property
    def starts_nvshmem(self) -> bool:
        return self.rdma_bytes > 0

    def joined(self, other: "Needs") -> "Needs":
        return Needs(
            max(self.nvl_bytes, other.nvl_bytes),
            max(self.rdma_bytes, other.rdma_bytes),
            max(self.queue_pairs, other.queue_pairs),
            other.slabs or self.slabs,
        )


@dataclass(eq=False)
class SharedBuffer:
    buffer: Any
    group: distributed.ProcessGroup
    options: dict[str, bool]
    room: Needs
    users: int = 0
    prefills: int = 0  # exchanges in flight
    is_dirty: bool = False
    has_decoded: bool = False
    receive: Callable[[], None] | None = None  # the second half of a low-latency call

    def clean(self) -> None:
        """The decode kernels need zeros where the prefill kernels have written."""
        if self.is_dirty and self.has_decoded and not self.prefills:
            assert self.room.slabs is not None
            self.buffer.clean_low_latency_buffer(*self.room.slabs)
            self.is_dirty = False


_BUFFERS: list[SharedBuffer] = []


class BufferAdapter(Adapter):
    module = "deep_ep"
    requirement = "DeepEP, such as sgl-deep-ep"
    option_names = ("allow_mnnvl", "use_fabric")

    @classmethod
    @abc.abstractmethod
    def needs_of(cls, channel: Channel) -> Needs:
        """What this transport's own kernels need of the buffer."""

    def open(self, library: ModuleType) -> None:
        channel, needs = self.channel, self.needs_of(self.channel)
        options = _fabric_options(channel, library.Buffer)
        alike = [one for one in _BUFFERS if (one.group, one.options) == (channel.group, options)]
        shared = next((one for one in alike if one.room.joined(needs) == one.room), None)
        if shared is None:
            room = self._with_room_for_both(needs) if needs.starts_nvshmem else needs
            # Until NVSHMEM starts, only the prefill kernels have run, which no graph captures.
            idle = (one for one in alike if not one.room.starts_nvshmem and not one.prefills)
            if (shared := next(idle, None)) is None:
                _BUFFERS.append(
                    shared := SharedBuffer(self._new(room, options), channel.group, options, room)
                )
            else:
                self.meet()
                shared.buffer.destroy()
                shared.room = shared.room.joined(room)
                shared.buffer, shared.is_dirty = self._new(shared.room, options), False
        shared.users += 1
        self.shared = shared

    def _with_room_for_both(self, needs: Needs) -> Needs:
        channel = self.channel
        if self.peers.size > RANKS_PER_NODE and any(one.room.starts_nvshmem for one in _BUFFERS):
            raise self.refusal(
                "across nodes a process has one DeepEP buffer, and the open one has another group, "
                "other options or other sizes; give all layers one Parallel and one shape, and set "
                "deepep-low-latency up first"
            )
        hosts = self.peers.gather_objects(socket.gethostname(), channel.device)
        nodes = (hosts[at : at + RANKS_PER_NODE] for at in range(0, len(hosts), RANKS_PER_NODE))
        has_nvlink = channel.options.get("allow_mnnvl") or all(len(set(one)) == 1 for one in nodes)
        for kind in BufferAdapter.__subclasses__():
            if kind.declines(channel) is None:
                other = kind.needs_of(channel)
                if has_nvlink or not other.nvl_bytes:
                    needs = other.joined(needs)
        return needs

    def _new(self, room: Needs, options: dict[str, bool]) -> Any:
        return self.library().Buffer(
            self.channel.group,
            num_nvl_bytes=room.nvl_bytes,
            num_rdma_bytes=room.rdma_bytes,
            low_latency_mode=room.slabs is not None,
            num_qps_per_rank=room.queue_pairs,
            explicitly_destroy=True,
            **options,
        )

    def close(self) -> None:
        self.shared.users -= 1
        if not self.shared.users:
            _BUFFERS.remove(self.shared)
            super().close()

    def free(self) -> None:
        self.shared.buffer.destroy()


def _fabric_options(channel: Channel, buffer_class: Callable[..., Any]) -> dict[str, bool]:
    options = dict(channel.options)
    if takes(buffer_class, "use_fabric"):
        # Such builds reach across nodes by NVLink only with both.
        return {"use_fabric": options.get("allow_mnnvl", False)} | options
    if options.pop("use_fabric", False):
        raise MoEError("transport_options has use_fabric, which this build of DeepEP lacks")
    return options
