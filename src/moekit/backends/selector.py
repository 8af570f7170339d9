"""The one place where a backend is chosen, and where outside ones are registered."""

import functools
import inspect
import itertools
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple, TypeVar

import torch

from moekit.backends.cpu import CpuBackend
from moekit.backends.first_use.probes import compare_backend, kind_of
from moekit.backends.first_use.verdicts import Subject, first_use_fault
from moekit.backends.interface import Backend, Description
from moekit.backends.reference import ReferenceBackend
from moekit.backends.triton.backend import TritonBackend
from moekit.errors import MoEError, require_choice, require_instance

ENTRY_POINT_GROUP = "moekit.backends"

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TritonBackend, CpuBackend, ReferenceBackend)
}
# Those that `auto` asks first, in order. Installing a package adds to the others only, so that it
# cannot change what a working layer computes.
_PREFERRED = [TritonBackend.name, CpuBackend.name]

Registered = TypeVar("Registered", bound=type[Backend])


class Choice(NamedTuple):
    backend: type[Backend]
    declined: dict[str, str]  # the reason of each backend that was asked first


def register_backend(backend: Registered, *, preferred: bool = False) -> Registered:
    """Make `Options(backend=backend.name)` available. It can decorate a class.

    `auto` asks it after the Triton and CPU backends, or before them if it is `preferred`.
    """
    require_backend(backend)
    if backend.name == "auto" or BACKENDS.setdefault(backend.name, backend) is not backend:
        raise MoEError(f"the backend name {backend.name!r} is taken; expected a new one")
    if preferred and backend.name not in _PREFERRED:
        _PREFERRED.insert(0, backend.name)
    return backend


def require_backend(backend: object) -> None:
    if not isinstance(backend, type) or not issubclass(backend, Backend):
        raise MoEError(f"backend is {backend!r}; expected a subclass of Backend")
    if inspect.isabstract(backend):
        missing = ", ".join(sorted(backend.__abstractmethods__))
        raise MoEError(f"{backend.__name__} lacks {missing}; expected every abstract method")
    require_instance(f"{backend.__name__}.name", getattr(backend, "name", None), str)


def require_known(backend: str) -> None:
    if backend != "auto" and backend not in BACKENDS:
        require_choice("backend", backend, ("auto", *backend_names()))


def backend_named(name: str) -> type[Backend]:
    """An installed package's backend is imported here, when it is first needed."""
    if name not in BACKENDS:
        require_choice("backend", name, list(backend_names()))
        entry = _installed()[name]
        try:
            backend = entry.load()
        except Exception as error:  # another package's import can fail in any way
            raise MoEError(f"backend {name!r} does not load from {entry.value}: {error}") from error
        require_backend(backend)
        if backend.name != name:
            raise MoEError(
                f"{entry.value} is named {backend.name!r}; expected its entry point's {name!r}"
            )
        register_backend(backend)
    return BACKENDS[name]


def choose(description: Description, device: torch.device) -> Choice:
    """`auto` takes the first backend that says yes; a named one that says no raises.

    One that proves wrong at its first use gives way to `auto`'s order, also if it was named.
    """
    wanted = description.options.backend
    require_known(wanted)
    declined: dict[str, str] = {}
    for name in backend_names() if wanted == "auto" else itertools.chain([wanted], backend_names()):
        if name in declined:
            continue
        try:
            backend = backend_named(name)
        except MoEError as error:
            refusal: str | None = str(error)
        else:
            refusal = backend.declines(description, device)
        if refusal is not None and name == wanted:
            raise MoEError(f"backend {wanted!r} cannot run these experts: {refusal}")
        if (reason := refusal or _first_use_fault(backend, description, device)) is None:
            return Choice(backend, declined)
        declined[name] = reason
    raise MoEError(f"no backend can run these experts: {'; '.join(declined.values())}")


def _first_use_fault(
    backend: type[Backend], layer: Description, device: torch.device
) -> str | None:
    # The Triton backend checks each of its kernels. Repacked weights were checked before.
    is_trusted = backend in (TritonBackend, ReferenceBackend) or (
        backend is CpuBackend and platform.machine() == "x86_64"
    )
    if is_trusted or layer.repacked is not None or layer.device != device or device.type == "meta":
        return None
    subject = Subject(backend, device, f"the {backend.name} backend")
    return first_use_fault(subject, kind_of(layer), lambda: compare_backend(backend, layer))


def backend_names() -> Iterator[str]:
    """In `auto`'s order. Lazily, since finding entry points reads every package's metadata."""
    yield from _PREFERRED
    last = ReferenceBackend.name  # it never declines
    yield from [name for name in {**BACKENDS, **_installed()} if name not in (*_PREFERRED, last)]
    yield last


@functools.cache
def _installed() -> dict[str, metadata.EntryPoint]:
    entries = metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {name: entries[name] for name in sorted(entries.names)}
