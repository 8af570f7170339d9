"""Compiling kernels side by side. Importing this needs Triton.

Threads serve, since Triton's passes and ptxas run without the GIL. Processes would each need a
CUDA context, and a server's daemonic workers may not start any.
"""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import triton

from moekit.progress import progress_bar

_LOGGER = logging.getLogger("moekit")
_MOST_THREADS = 16


class _CountingPool(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "moekit-compile")
        self.futures: list[Future[Any]] = []

    def submit(self, function: Callable[..., Any], /, *rest: Any, **keywords: Any) -> Future[Any]:
        self.futures.append(super().submit(function, *rest, **keywords))
        return self.futures[-1]


@contextlib.contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Compile-only launches inside it return at once, and it waits for them all at its end.

    A kernel that does not build is left for its first call, which meets the error again.
    """
    with (
        _without_collector(),
        _CountingPool() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        try:
            yield
            _wait(pool.futures)
        finally:
            # After Ctrl-C, Triton would wait for those that have not started.
            for future in pool.futures:
                future.cancel()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Triton calls `ast.parse`, which on Python 3.11 fails if a collection switches threads."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _wait(futures: list[Future[Any]]) -> None:
    if not futures:
        return
    _LOGGER.info("moekit is compiling %d kernels, or reading them from the cache", len(futures))
    with progress_bar("Compiling kernels") as progress:
        for done, _ in enumerate(as_completed(futures), 1):
            progress(done, len(futures))
