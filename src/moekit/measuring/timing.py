"""The timing method, and the physical floor that times are set against."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from moekit.experts import description_of
from moekit.formats.tensors import QuantizedWeight
from moekit.layer import MoE

# Each graph takes over the memory of the one before. A pool of its own would be slow to allocate,
# and PyTorch keeps a dead graph's pool until the cache is emptied.
_last_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


def time_calls(
    call: Callable[..., object],
    batches: Sequence[tuple[Any, ...]],
    device: torch.device,
    replays: int = 15,
    *,
    graph: bool = True,
) -> float:
    """Median microseconds a call. With `graph`, a GPU replays all batches as one CUDA graph."""
    for batch in batches[:2]:
        call(*batch)
    if device.type != "cuda" or not graph:
        return _time_on_host(call, batches, device, replays)
    captured = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Not `torch.cuda.graph`, whose garbage collection would take most of a tuning run.
    with torch.cuda.stream(_capture_stream(device)):
        captured.capture_begin(pool=_last_graphs[device].pool() if device in _last_graphs else None)
        try:
            for batch in batches:
                call(*batch)
        finally:
            captured.capture_end()
    _last_graphs[device] = captured
    captured.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        captured.replay()
        event.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(spans) * 1e3 / len(batches)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _time_on_host(
    call: Callable[..., object], batches: Sequence[tuple[Any, ...]], device: torch.device, most: int
) -> float:
    spans: list[float] = []
    for batch in itertools.islice(itertools.cycle(batches), most):
        start = time.perf_counter()
        call(*batch)
        if device.type == "cuda":
            torch.cuda.synchronize()
        spans.append(time.perf_counter() - start)
        if sum(spans) > 1:
            break
    return statistics.median(spans) * 1e6


class Ceilings(NamedTuple):
    """A device's measured rates, a second."""

    bytes_read: float
    operations: float  # of a dense product in the layer's dtype; on a CPU, fp32's if that is more
    fp8_operations: float  # `operations` where there is no such product


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    def rate(work: float, call: Callable[[], object]) -> float:
        return work / time_calls(call, [()] * 4, device) * 1e6

    def products(dtype: torch.dtype) -> float:
        a, b = torch.randn(2, side, side, device=device).to(dtype)
        if dtype.itemsize > 1:
            return rate(2 * side**3, lambda: a @ b.T)
        one = torch.ones((), device=device)
        return rate(
            2 * side**3, lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
        )

    on_gpu = device.type == "cuda"
    side, values = (8192, 1 << 28) if on_gpu else (768, 1 << 26)
    source = torch.ones(values, device=device)
    reading = rate(source.nbytes, source.sum)
    del source
    plain = products(dtype) if on_gpu else max(products(dtype), products(torch.float32))
    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 9)
    return Ceilings(reading, plain, products(torch.float8_e4m3fn) if has_fp8 else plain)


class Work(NamedTuple):
    """What one call cannot avoid, with uniform routing."""

    bytes_moved: float  # the weights of the experts that it reaches, and its tokens in and out
    operations: float
    in_fp8: bool

    def floor(self, ceilings: Ceilings) -> float:
        """Microseconds."""
        rate = ceilings.fp8_operations if self.in_fp8 else ceilings.operations
        return 1e6 * max(self.bytes_moved / ceilings.bytes_read, self.operations / rate)


def work_of(layer: MoE, tokens: int, dtype: torch.dtype) -> Work:
    experts, top_k = description_of(layer.experts), layer.router.top_k
    weights = [weight for weight in (experts.gate, experts.up, experts.down) if weight is not None]
    reached = 1 - (1 - top_k / experts.global_experts) ** tokens
    moved = reached * sum(weight.nbytes for weight in weights)
    values = len(weights) * experts.hidden_size * experts.intermediate_size
    in_fp8 = isinstance(experts.up, QuantizedWeight) and experts.up.format.name.startswith("fp8")
    return Work(
        moved + 2 * tokens * experts.hidden_size * dtype.itemsize,
        2 * tokens * top_k * values * experts.local_experts / experts.global_experts,
        in_fp8,
    )
