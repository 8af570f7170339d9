"""Compiling kernels side by side. Importing this needs Triton."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import Any

import triton

from moekit.backends.triton.compile_worker import CompileWorker
from moekit.kernels.triton_compat import (
    CompileJob,
    NotCachedError,
    build_host_code,
    job_of,
    read_cached,
)
from moekit.progress import progress_bar

_LOGGER = logging.getLogger("moekit")
# Each imports PyTorch. With more, the longest kernel would still take as long.
_MOST_WORKERS = 8


class _Pool(ThreadPoolExecutor):
    """Its threads read Triton's cache. Each starts a worker when a kernel is not there."""

    def __init__(self) -> None:
        super().__init__(min(_MOST_WORKERS, len(os.sched_getaffinity(0))), "moekit-compile")
        self.futures: list[Future[Any]] = []
        self._workers: dict[int, CompileWorker] = {}
        self._is_stopped = False
        # On Python 3.11, Triton's `ast.parse` can fail in two threads at once.
        self.parsing = threading.Lock()

    def submit(self, task: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        self.futures.append(super().submit(self._load, task))
        return self.futures[-1]

    def stop(self) -> None:
        """At once, or after Ctrl-C Triton would wait for every kernel."""
        self._is_stopped = True
        for future in self.futures:
            future.cancel()
        for worker in list(self._workers.values()):
            worker.stop()

    def _load(self, task: Callable[..., Any]) -> Any:
        # If a worker fails, this process compiles the kernel or finds out why it does not build.
        with contextlib.suppress(Exception):
            return self._from_worker(job_of(task))
        with self.parsing:
            if self._is_stopped:
                raise CancelledError
            return task()

    def _from_worker(self, job: CompileJob) -> Any:
        with contextlib.suppress(NotCachedError):
            return read_cached(job)
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = CompileWorker()
        self._workers[thread].compile(job)
        build_host_code(compiled := read_cached(job))
        return compiled


@contextlib.contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Compile-only launches inside it return at once, and it waits for them all at its end.

    A kernel that does not build is left for its first call, which meets the error again.
    """
    with _Pool() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        try:
            with pool.parsing:
                yield
            _wait(pool.futures)
        finally:
            pool.stop()


def _wait(futures: list[Future[Any]]) -> None:
    if not futures:
        return
    _LOGGER.info("moekit is compiling %d kernels, or reading them from the cache", len(futures))
    with progress_bar("Compiling kernels") as progress:
        for done, _ in enumerate(as_completed(futures), 1):
            progress(done, len(futures))
