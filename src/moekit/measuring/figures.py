"""A layer's checked time at one token count, and what follows from it."""

from typing import NamedTuple

import torch

from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.schedule import activation_formats
from moekit.errors import MoEError
from moekit.experts import backend_of
from moekit.layer import MoE
from moekit.measuring.accuracy import error_bound, exact_block_output, exact_output, relative_error
from moekit.measuring.timing import Ceilings, time_calls, work_of
from moekit.measuring.workloads import Batch, Workload, random_batches, random_blocks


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


def measure_block(workload: Workload, layer: MoE, tokens: int) -> float:
    """Microseconds from the block's input to its output. A wrong output is refused."""
    device = backend_of(layer.experts).description.device
    inputs = [x for x, _ in random_batches(workload, tokens, device)]
    # For few tokens it matters that no block's own weights are still in the cache.
    blocks = random_blocks(
        workload, layer, 256 if tokens <= 8 and device.type == "cuda" else len(inputs)
    )
    count = max(len(blocks), len(inputs))
    calls = [(blocks[index % len(blocks)], inputs[index % len(inputs)]) for index in range(count)]
    time = time_calls(lambda block, x: block(x), calls, device)
    output, routing = blocks[0](inputs[0], return_routing=True)
    _require_right(
        layer, inputs[0], relative_error(output, exact_block_output(blocks[0], inputs[0], routing))
    )
    return time


def check(layer: MoE, batch: Batch, exact: torch.Tensor) -> tuple[float, str]:
    """The output's error and the kernel that gave it. One past its bound is refused."""
    x, logits = batch
    error = relative_error(layer(x, logits=logits), exact)
    return error, _require_right(layer, x, error)


def _require_right(layer: MoE, x: torch.Tensor, error: float) -> str:
    """It gives the kernel that runs `x`."""
    backend = backend_of(layer.experts)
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
    return kernel
