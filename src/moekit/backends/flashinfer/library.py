"""FlashInfer is optional and takes seconds to import, so it is imported when a layer needs it."""

import importlib
from types import ModuleType
from typing import Any

import torch

from moekit.tuning.records import gpu_of

RELEASE = "0.7.8"  # whose wheel the calls and layouts are checked against


def module(name: str) -> ModuleType:
    return importlib.import_module(f"flashinfer.{name}")


def function(name: str) -> Any:
    """By a name such as "fused_moe.MoELayer"."""
    owner, _, attribute = name.partition(".")
    return getattr(module(owner), attribute)


def architecture_of(device: torch.device) -> int | None:
    """Such as 90 or 100. It is None for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    return gpu_of(device).architecture


def why_missing(functions: tuple[str, ...]) -> str | None:
    for name in functions:
        try:
            function(name)
        except (ImportError, AttributeError, OSError, RuntimeError) as error:
            return f"it needs flashinfer.{name}, as in flashinfer-python {RELEASE} ({error})"
    return None
