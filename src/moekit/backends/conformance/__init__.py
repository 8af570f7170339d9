"""A check that a backend computes what the reference does, for every layer that it accepts."""

import dataclasses
import fnmatch

import torch

from moekit.backends.conformance.cases import CASES, Case
from moekit.backends.conformance.trial import Trial
from moekit.backends.interface import Backend
from moekit.backends.selector import backend_named, require_backend
from moekit.errors import MoEError, require_instance


def check_backend(
    backend: type[Backend] | str, *, device: torch.device | str = "cpu", only: str = "*"
) -> dict[str, str]:
    """Each case's outcome: "passed", or "declined: " and the reason.

    It raises a `MoEError` that lists the cases that failed, or if the backend declines them all.

    Args:
        backend: a class, which need not be registered, or a name.
        device: where the layers are built.
        only: a shell pattern for the names of the cases to run, such as "format/*".
    """
    backend = backend_named(backend) if isinstance(backend, str) else backend
    require_backend(backend)
    require_instance("only", only, str)
    if not (names := fnmatch.filter(CASES, only)):
        raise MoEError(f"only is {only!r}; expected it to match some of {', '.join(CASES)}")
    device = torch.empty(0, device=device).device  # with its index
    outcomes, failures = {}, {}
    for name in names:
        try:
            outcomes[name] = outcome_of(backend, CASES[name], device)
        except Exception as error:  # a crash fails one case, and the others still say their part
            failures[name] = error
    if failures:
        lines = [f"\n  {name}: {type(error).__name__}: {error}" for name, error in failures.items()]
        message = f"backend {backend.name!r} fails {len(lines)} of {len(names)} cases:"
        raise MoEError(message + "".join(lines)) from next(iter(failures.values()))
    if "passed" not in outcomes.values():
        reasons = "; ".join(dict.fromkeys(outcomes.values()))
        raise MoEError(f"backend {backend.name!r} ran no case on {device}: {reasons}")
    return outcomes


@torch.no_grad()
def outcome_of(backend: type[Backend], case: Case, device: torch.device) -> str:
    """The case runs on the first of its layers that the backend accepts. A failure raises."""
    reasons = []
    for layer in case.layers():
        outline, excuses = layer.describe(backend.name, torch.device("meta")), []
        owned = dataclasses.replace(outline, owns_weights=True)
        # A backend with a layout of its own has a second path, and may have only that.
        for owns in (False, True) if _has_layout(backend) else (False,):
            if (reason := backend.declines(owned if owns else outline, device)) is not None:
                reasons.append(reason)
                continue
            described = dataclasses.replace(layer.describe(backend.name, device), owns_weights=owns)
            excuses.append(case.check(Trial(backend, described, layer.dtype)))
        if excuses:
            return "passed" if None in excuses else f"declined: {excuses[0]}"
    return f"declined: {'; '.join(dict.fromkeys(reasons))}"


def _has_layout(backend: type[Backend]) -> bool:
    return any("weight_layout" in vars(one) for one in backend.__mro__ if one is not Backend)
