"""The one place where a backend is chosen."""

from typing import NamedTuple

import torch

from moekit.backends.cpu import CpuBackend
from moekit.backends.interface import Backend, Description
from moekit.backends.reference import ReferenceBackend
from moekit.backends.triton.backend import TritonBackend
from moekit.errors import MoEError, require_choice

# In order of preference.
BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TritonBackend, CpuBackend, ReferenceBackend)
}


class Choice(NamedTuple):
    backend: type[Backend]
    declined: dict[str, str]  # the reason of each backend that was asked first


def require_known(backend: str) -> None:
    require_choice("backend", backend, ("auto", *BACKENDS))


def choose(description: Description, device: torch.device) -> Choice:
    """`auto` takes the first backend that says yes; a named one that says no raises."""
    wanted = description.options.backend
    require_known(wanted)
    declined: dict[str, str] = {}
    for name in BACKENDS if wanted == "auto" else (wanted,):
        reason = BACKENDS[name].declines(description, device)
        if reason is None:
            return Choice(BACKENDS[name], declined)
        declined[name] = reason
    raise MoEError(f"backend {wanted!r} cannot run these experts: {'; '.join(declined.values())}")
