"""A layer's checked time at one token count, and what follows from it."""

from typing import NamedTuple

from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.support import rounding
from moekit.errors import MoEError
from moekit.layer import MoE
from moekit.measuring.accuracy import error_bound, exact_output, relative_error
from moekit.measuring.timing import Ceilings, time_calls, work_of
from moekit.measuring.workloads import Workload, random_batches


class Figures(NamedTuple):
    tokens: int
    microseconds: float
    teraflops: float
    gigabytes_per_second: float
    floor_microseconds: float
    over_floor: float
    error: float  # relative L2, against fp32 on the same weights
    kernel: str


def measure(
    workload: Workload, layer: MoE, tokens: int, ceilings: Ceilings, skew: float = 0.0
) -> Figures:
    """From logits to output. A wrong output has no time, and is refused."""
    backend = layer.experts._backend()
    experts = backend.description
    batches = random_batches(workload, tokens, experts.device, skew)
    # First, as the reference's work would leave the card hot.
    time = time_calls(lambda x, logits: layer(x, logits=logits), batches, experts.device)
    x, logits = batches[0]
    error = relative_error(layer(x, logits=logits), exact_output(layer, batches[0]))
    kernel, rounded = backend.name, experts.named_input_format
    if isinstance(backend, TritonBackend):
        config = backend.config(backend.schedule(workload.shape.top_k, x.dtype), tokens)
        kernel, (rounded, _) = str(config), rounding(experts, backend.card, config, x.dtype)
    if error > error_bound(rounded):
        raise MoEError(
            f"at {tokens} tokens the error of {kernel} is {error:.3g}; "
            f"expected at most {error_bound(rounded)}"
        )
    work = work_of(layer, tokens, x.dtype)
    floor = work.floor(ceilings)
    rates = (work.operations / time / 1e6, work.bytes_moved / time / 1e3)
    return Figures(tokens, time, *rates, floor, time / floor, error, kernel)
