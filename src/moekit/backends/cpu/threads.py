"""PyTorch's own OpenMP threads, which the kernels borrow so that no second pool competes."""

import ctypes
import functools
import os
from typing import Any

import torch

_PAUSE_SOFT = 1  # omp_pause_soft


def team_functions() -> dict[str, int]:
    """The addresses that start and join a team, or none without OpenMP.

    They are GNU's names, which LLVM's and Intel's runtimes also have.
    """
    found = {
        "start_team": _openmp("GOMP_parallel_start"),
        "join_team": _openmp("GOMP_parallel_end"),
    }
    if not all(found.values()):
        return {}
    return {name: ctypes.cast(one, ctypes.c_void_p).value or 0 for name, one in found.items()}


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
