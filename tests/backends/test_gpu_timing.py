"""Timings, which need the GPU and the host to themselves."""

import statistics
import time

import pytest
import torch

from moekit.measuring.workloads import SHAPES, Workload, random_batches, random_layer
from tests.backends.gpu import ALONE, DEVICE, MARKS, host_microseconds

pytestmark = [*MARKS, ALONE, pytest.mark.parametrize("format", ["bf16", "fp8-block", "int4"])]


def calls(format, *counts):
    """A call of one layer for each token count."""
    workload, device = Workload.named(SHAPES["qwen3-30b"], format), torch.device(DEVICE)
    layer = random_layer(workload, device)
    batches = [random_batches(workload, tokens, device)[0] for tokens in counts]
    return [lambda x=x, logits=logits: layer(x, logits=logits) for x, logits in batches]


def test_an_eager_call_of_one_token_takes_under_100_microseconds_of_the_host(format):
    spent = host_microseconds(*calls(format, 1))
    print(f"{format}: {spent:.0f} us of host time")
    assert spent <= 100


def test_time_is_linear_to_ten_times_the_usual_batch(format):
    def milliseconds(call, repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / repeats

    usual, large = calls(format, 8192, 81920)
    # In turns and for equally long, since the clock falls as the GPU heats. The first compiles.
    rounds = [(milliseconds(usual, 10), milliseconds(large, 1)) for _ in range(8)][1:]
    once, tenfold = map(statistics.median, zip(*rounds, strict=True))
    print(f"{format}: {once:.2f} ms for 8192 tokens, {tenfold:.2f} ms for 81920")
    assert tenfold < 1.2 * 10 * once
