"""Host memory that a GPU's kernels can read.

PyTorch's pinned allocator rounds each size up to a power of two, which can nearly double a model.
So these tensors get whole pages of their own, which are pinned where they lie.
"""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch

from moekit.errors import MoEError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class _Pages(mmap.mmap):
    address = 0
    pinned_by: int | None = None  # a forked child has the pages but not the pinning
    readers: frozenset[torch.device] = frozenset()

    def __del__(self) -> None:
        if sys.is_finalizing() or self.pinned_by != os.getpid():
            return
        _UNUSED.append(self)
        # The garbage collector may run during a capture, which these calls would spoil.
        while _UNUSED and not torch.cuda.is_current_stream_capturing():
            pages = _UNUSED.pop()
            for device in pages.readers:
                torch.cuda.synchronize(device)
            torch.cuda.cudart().cudaHostUnregister(pages.address)


_UNUSED: list[_Pages] = []  # and still pinned
_PAGES: WeakValueDictionary[int, _Pages] = WeakValueDictionary()


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    try:
        pages = _Pages(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MoEError(f"the host has no room for {size:,} more bytes of experts") from error
    # Huge pages are faster to fault in and to pin. Only Linux has the advice.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Outside inference mode a tensor counts its writes, by which the cache sees an update.
    with torch.inference_mode(False):
        tensor = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    pages.address = tensor.data_ptr()
    _PAGES[pages.address] = pages
    return tensor


def in_pages(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if it came from `host_empty`, and else a copy that does."""
    if tensor.is_cpu and tensor.data_ptr() in _PAGES and tensor.is_contiguous():
        return tensor
    return host_empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


def pin(tensor: torch.Tensor, device: torch.device) -> None:
    """For as long as its memory lives. `tensor` came from `host_empty`."""
    pages = _PAGES[tensor.data_ptr()]
    if pages.pinned_by is None:
        runtime = torch.cuda.cudart()
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(pages.address, len(pages), _PORTABLE_AND_MAPPED)
        if int(status):
            raise MoEError(
                f"cannot pin {len(pages):,} more bytes of host memory for the expert cache: "
                f"{runtime.cudaGetErrorString(status)}"
            )
        pages.pinned_by = os.getpid()
    pages.readers |= {device}
