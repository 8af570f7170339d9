"""Two buffers that groups of experts stream through: one is filled while the other is multiplied.

Layers of one shape share them, and so take turns.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from weakref import WeakValueDictionary

import torch

from moekit.backends.triton.availability import on_device

Stacks = dict[str, torch.Tensor]  # each has experts, slots or places as its first dimension

# About a millisecond on the bus, which hides a group's launches and its pass over the output.
_GROUP_BYTES = 48 << 20


def group_size(experts: int, expert_bytes: int) -> int:
    """A group is a run of ids, whatever is cached, so that the order of the sums is fixed."""
    groups = max(4, -(-experts * expert_bytes // _GROUP_BYTES))
    return -(-experts // groups)


def empty_stacks(like: Stacks, count: int, device: torch.device) -> Stacks:
    """Zeros, as a kernel may read a place that no route leads to."""
    return {
        name: torch.zeros(count, *tensor.shape[1:], dtype=tensor.dtype, device=device)
        for name, tensor in like.items()
    }


class Staging:
    def __init__(self, host: Stacks, device: torch.device) -> None:
        experts = len(next(iter(host.values())))
        self.size = group_size(experts, sum(one.nbytes for one in host.values()) // experts)
        self.buffers = [empty_stacks(host, self.size, device) for _ in range(2)]
        # A group's ids are shifted to start at 0, so one map serves every group.
        ids = torch.arange(experts, dtype=torch.int32, device=device)
        self.expert_map = ids.masked_fill(ids >= self.size, -1)
        self._device, self._lock = device, threading.Lock()
        self._copies = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._last = None if self._copies is None else torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """What is launched meanwhile runs after all earlier turns, on any thread or stream."""
        with self._lock, on_device(self._device):
            if self._last is not None and not torch.cuda.is_current_stream_capturing():
                if (stream := torch.cuda.current_stream(self._device)) != self._last:
                    stream.wait_stream(self._last)
                self._last = stream
            yield

    def filled(self, groups: int, fill: Callable[[int], None]) -> Iterator[int]:
        """Each group, once `fill(group)` is done. Its buffer is reused two groups later."""
        if self._copies is None:
            for group in range(groups):
                fill(group)
                yield group
            return
        stream = torch.cuda.current_stream(self._device)
        free = [stream.record_event()] * 2
        for group in range(groups):
            self._copies.wait_event(free[group % 2])
            with torch.cuda.stream(self._copies):
                fill(group)
            stream.wait_stream(self._copies)
            yield group
            free[group % 2] = stream.record_event()


_SHARED: WeakValueDictionary[Hashable, Staging] = WeakValueDictionary()


def staging_for(host: Stacks, device: torch.device) -> Staging:
    key = (device, *((name, tensor.shape, tensor.dtype) for name, tensor in host.items()))
    if (staging := _SHARED.get(key)) is None:
        staging = _SHARED[key] = Staging(host, device)
    return staging
