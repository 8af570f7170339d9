"""What the end-to-end tests of the Triton backend share."""

import contextlib
import os
import statistics
import time
from unittest import mock

import pytest
import torch

from moekit.backends.triton.variants import KERNELS
from moekit.experts import backend_of
from moekit.tuning.search import search_spaces

DEVICE = "cuda"
# The backend would step down to the portable kernel, and the test would pass on that.
MARKS = [pytest.mark.gpu, pytest.mark.filterwarnings("error:this Triton cannot build")]
ALONE = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="a timing must run alone")


def config_for(kernel, experts, top_k):
    """The tuner's first config of that kernel. It skips if the kernel cannot run `experts`."""
    backend = backend_of(experts)
    problem = backend.schedule(top_k, torch.bfloat16).problem
    if kernel not in problem.kernels:
        pytest.skip(f"the {kernel} kernel does not run this layer on this GPU")
    if kernel == "portable":
        return KERNELS[kernel].first_config(problem, 32)
    if kernel == "portable_gemv":
        return KERNELS[kernel].first_config(problem, 1)
    for power in range(14):
        for space in search_spaces(problem, KERNELS, 2**power):
            if space.start.kernel == kernel:
                return space.start
    pytest.fail(f"the tuner never tries the {kernel} kernel")


@contextlib.contextmanager
def compilations():
    """Gives the names of the kernels that this process has had to compile or load since."""
    from triton.runtime.jit import JITFunction

    # Triton's own hook writes a kernel's constants as JSON, which fails for moekit's records.
    names, compile = [], JITFunction._do_compile

    def noted(function, *arguments, **options):
        names.append(function.__name__)
        return compile(function, *arguments, **options)

    with mock.patch.object(JITFunction, "_do_compile", noted):
        yield names


def with_workspace(call):
    """The output, and the most bytes that the call held besides."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    output = call()
    return output, torch.cuda.max_memory_allocated() - held - output.nbytes


def host_microseconds(call):
    """Of an eager call. The rounds are short, so that the GPU's queue never fills and blocks."""
    rounds, calls = [], 20
    for _ in range(40):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        rounds.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(rounds)
