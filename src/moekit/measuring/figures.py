"""A layer's checked time at one token count, and what follows from it."""

from typing import NamedTuple

import torch

from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.schedule import activation_formats
from moekit.errors import MoEError
from moekit.experts import backend_of
from moekit.layer import MoE
from moekit.measuring.accuracy import error_bound, exact_output, relative_error
from moekit.measuring.timing import Ceilings, time_calls, work_of
from moekit.measuring.workloads import Batch, Workload, random_batches


class Figures(NamedTuple):
    tokens: int
    microseconds: float
    teraflops: float
    gigabytes_per_second: float
    floor_microseconds: float
    over_floor: float
    error: float  # relative L2, against fp32 on the same weights
    kernel: str


def measure(workload: Workload, layer: MoE, tokens: int, ceilings: Ceilings) -> Figures:
    """From logits to output. A wrong output has no time, and is refused."""
    device = backend_of(layer.experts).description.device
    batches = random_batches(workload, tokens, device)
    # First, as the reference's work would leave the GPU hot.
    time = time_calls(lambda x, logits: layer(x, logits=logits), batches, device)
    error, kernel = check(layer, batches[0], exact_output(layer, batches[0]))
    work = work_of(layer, tokens, workload.dtype)
    floor = work.floor(ceilings)
    rates = (work.operations / time / 1e6, work.bytes_moved / time / 1e3)
    return Figures(tokens, time, *rates, floor, time / floor, error, kernel)


def check(layer: MoE, batch: Batch, exact: torch.Tensor) -> tuple[float, str]:
    """The output's error and the kernel that gave it. One past its bound is refused."""
    backend, (x, logits) = backend_of(layer.experts), batch
    error = relative_error(layer(x, logits=logits), exact)
    kernel, quantized = backend.name, backend.description.named_input_format
    if isinstance(backend, TritonBackend):
        schedule = backend.schedule(layer.router.top_k, x.dtype)
        config = backend.config(schedule, len(x))
        kernel = str(config)
        quantized, _ = activation_formats(schedule.call, config)
    if error > error_bound(quantized):
        raise MoEError(
            f"at {len(x)} tokens the error of {kernel} is {error:.3g}; "
            f"expected at most {error_bound(quantized)}"
        )
    return error, kernel
