"""How many slots a GPU's memory has room for, and what the bus then has to carry."""

from dataclasses import dataclass

import psutil
import torch

from moekit.caching.staging import group_size
from moekit.errors import MoEError

# CUDA's context, the libraries' kernels and workspaces, and what the allocator leaves unused.
_RUNTIME_BYTES = 3 << 29


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A model's memory while it generates, in bytes."""

    experts: int  # of a layer
    top_k: int
    layer_bytes: tuple[int, ...]  # each MoE layer's routed experts
    other_bytes: int  # the other weights, the attention cache and the workspace

    def gpu_bytes(self, slots: int) -> int:
        """With a slot for every expert there is no cache."""
        total = _RUNTIME_BYTES + self.other_bytes + sum(self.layer_bytes) * slots // self.experts
        if slots == self.experts:
            return total
        sizes = {size // self.experts for size in self.layer_bytes}
        return total + sum(2 * size * group_size(self.experts, size) for size in sizes)

    def slots_within(self, budget: int) -> int | None:
        """The most that fit, or None if not even one token's experts do."""
        counts = range(self.experts, self.top_k - 1, -1)
        return next((slots for slots in counts if self.gpu_bytes(slots) <= budget), None)

    def least_bytes(self) -> int:
        return min(self.gpu_bytes(self.top_k), self.gpu_bytes(self.experts))

    def fetched_bytes(self, slots: int) -> int:
        """For each token, if it routes uniformly. Real routing repeats itself and misses less."""
        return sum(self.layer_bytes) * self.top_k * (self.experts - slots) // self.experts**2


def require_host_memory(needed: int) -> None:
    """Pinned memory cannot be swapped out, so running out would end in a killed process."""
    if needed > (available := psutil.virtual_memory().available):
        raise MoEError(
            f"the expert cache needs {needed / 2**30:.2f} GiB of host memory, and "
            f"{available / 2**30:.2f} GiB are available; quantize the experts, or free some"
        )


def bus_rate(device: torch.device) -> float:
    """Bytes a second from pinned host memory to `device`, as its copy engine moves them."""
    source = torch.empty(1 << 26, dtype=torch.uint8, pin_memory=True)
    target, stream = source.to(device), torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    for _ in range(4):
        target.copy_(source, non_blocking=True)
    end.record(stream)
    end.synchronize()
    return 4 * source.nbytes / start.elapsed_time(end) * 1e3
