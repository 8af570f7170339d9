"""PyTorch's own OpenMP threads, which the kernels borrow so that no second pool competes."""

import ctypes
import functools
import os
from typing import Any

import torch

_PAUSE_SOFT = 1  # omp_pause_soft


def parallel_address() -> int:
    """Of GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all have. 0 without OpenMP."""
    return ctypes.cast(_openmp("GOMP_parallel"), ctypes.c_void_p).value or 0


def survive_forks() -> None:
    """GNU OpenMP hangs in a forked child, waiting for its parent's threads, unless they ended.

    Parent and child each start new ones when they next need them.
    """

    def end_threads() -> None:
        if pause := _openmp("omp_pause_resource_all"):
            pause(_PAUSE_SOFT)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=end_threads)


@functools.cache
def _openmp(name: str) -> Any:
    # A look-up in torch's extension searches the libraries that it links to.
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
