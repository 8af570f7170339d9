"""Whether Triton kernels can run on a device at all."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch

from moekit.tuning.records import gpu_of

if TYPE_CHECKING:
    from moekit.kernels.launcher import Launcher

# Values of `platform_of` on which the tests have been run.
HOPPER = tuple(f"sm_90, Triton {release}" for release in ("3.6", "3.8", "3.9"))
INTERPRETER = "the interpreter"

_STAY = contextlib.nullcontext()


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def why_unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it needs a CUDA device, and the weights are on {device.type}"
    if torch.version.hip:
        return "its kernels are for NVIDIA GPUs"
    if not _installed():
        return "Triton is not installed"
    if torch.cuda.is_available() and (found := gpu_of(device).architecture) < 80:
        return f"it needs sm_80 or later, and the GPU is sm_{found}"
    return None


def has_triton(tensor: torch.Tensor) -> bool:
    """Whether an eager call on `tensor` can launch a Triton kernel."""
    return (
        tensor.is_cuda and not torch.compiler.is_compiling() and not why_unavailable(tensor.device)
    )


@functools.cache
def launcher_for(device: torch.device, kind: Hashable) -> "Launcher":
    """For a kernel that belongs to no layer. It is loaded on each device."""
    from moekit.kernels.launcher import Launcher  # which needs Triton

    return Launcher()


def interpreted() -> bool:
    """Whether Triton runs kernels on the CPU, which is slow enough to serve only tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def platform_of(device: torch.device) -> str | None:
    """Such as "sm_90, Triton 3.6". It is None where kernels are only compiled."""
    if interpreted():
        return INTERPRETER
    if device.type != "cuda":
        return None
    major, minor = triton_release()
    return f"sm_{gpu_of(device).architecture}, Triton {major}.{minor}"


def triton_release() -> tuple[int, int]:
    import triton

    major, minor, *_ = triton.__version__.split(".")
    return int(major), int(minor)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    index = _cuda_index(device)
    if index is None or index == torch.cuda.current_device():
        return _STAY
    return torch.cuda.device(index)


@functools.cache
def _cuda_index(device: torch.device) -> int | None:
    """Cached, as reading a device's type takes microseconds."""
    return device.index if device.type == "cuda" else None
