"""Python for the calling thread to run while the other threads start on the CPU's experts."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator


class _PendingJobs(threading.local):
    def __init__(self) -> None:
        self.jobs: list[Callable[[], object]] = []
        self.errors: list[BaseException] = []


_pending = _PendingJobs()


@contextlib.contextmanager
def alongside(*jobs: Callable[[], object]) -> Iterator[None]:
    """Run `jobs` in order, on this thread, by the end of the block.

    The native kernels run one as each of their two GEMM stages starts.
    """
    outer = _pending.jobs, _pending.errors
    _pending.jobs, _pending.errors = list(jobs), []
    try:
        yield
        run_all()
        if _pending.errors:
            raise _pending.errors[0]
    finally:
        _pending.jobs, _pending.errors = outer


def run_all() -> None:
    while _pending.jobs:
        _run_next()


def callback_address() -> int:
    """Of a native function that runs the next job, or 0 if there is none."""
    return _CALLBACK_ADDRESS if _pending.jobs else 0


def _run_next() -> None:
    # They are set aside, so that a job which runs experts itself does not start the next.
    jobs, _pending.jobs = _pending.jobs, []
    try:
        if jobs:
            jobs[0]()
            _pending.jobs = jobs[1:]
    except BaseException as error:  # it cannot pass through native code
        _pending.errors.append(error)


_CALLBACK = ctypes.CFUNCTYPE(None)(_run_next)
_CALLBACK_ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value or 0
