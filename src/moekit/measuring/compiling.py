"""Filling Triton's cache from several processes, since one compiles a kernel at a time."""

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from moekit.backends.triton.backend import TritonBackend
from moekit.experts import description_of
from moekit.kernels import BuildError
from moekit.layer import MoE
from moekit.measuring.workloads import Workload, random_layer
from moekit.router import scores_of
from moekit.tuning.records import KernelConfig

_META = torch.device("meta")
_MOST_WORKERS = 16


@contextlib.contextmanager
def compilers() -> Iterator[ProcessPoolExecutor]:
    """A pool for `compile_config`."""
    workers = max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0))))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (torch.cuda.current_device(),))
    try:
        yield pool
    finally:
        # Unloading torch takes each worker seconds, and they hold nothing.
        workers_left = list(pool._processes.values())
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers_left:
            worker.kill()


def _start_worker(device: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the pool
    os.nice(19)  # the parent is timing meanwhile
    torch.cuda.set_device(device)


@functools.cache
def weightless_layer(workload: Workload) -> MoE:
    return random_layer(workload, _META)


def compile_config(workload: Workload, tokens: int, config: KernelConfig | None) -> None:
    """Without `config`, whichever the layer would choose."""
    from moekit.backends.triton.pipeline import Pipeline  # which needs Triton

    layer, shape = weightless_layer(workload), workload.shape
    backend = TritonBackend(description_of(layer.experts))
    x = torch.empty(tokens, shape.hidden, dtype=workload.dtype, device=_META)
    scores = scores_of(layer.router, torch.empty(tokens, shape.experts, device=_META), None)
    config = config or backend.config(backend.schedule(shape.top_k, workload.dtype), tokens)
    # The process that runs the config meets the same error, and deals with it.
    with contextlib.suppress(BuildError):
        Pipeline(backend.description, backend.gpu, shape.top_k, compile_only=True).run(
            x, scores, config, summed=True
        )


def compile_layer(workload: Workload, counts: list[int]) -> None:
    """In one process, since the counts share most of their kernels."""
    for tokens in counts:
        compile_config(workload, tokens, None)
