"""The public Gluon names that differ between Triton releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _newest(owner: object, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


barrier = _newest(gl, "barrier", "thread_barrier")
async_load = _newest(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _newest(tma, "async_load", "async_copy_global_to_shared")
tma_store = _newest(tma, "async_store", "async_copy_shared_to_global")
