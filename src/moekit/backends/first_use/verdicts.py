"""Which untried code has proved right or wrong in this process."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from moekit.inference import is_capturing, without_autocast


class Comparison(NamedTuple):
    found: torch.Tensor
    expected: torch.Tensor
    bound: float  # on each row's relative L2 error


class Subject(NamedTuple):
    """A kernel or a backend on a device. It proves right for one kind of call, or wrong for all."""

    code: Hashable
    device: torch.device
    label: str


_RIGHT: set[tuple[Subject, Hashable]] = set()
_WRONG: dict[Subject, str] = {}
_LOCK = threading.RLock()  # a backend's comparison may reach a kernel's


def first_use_fault(
    subject: Subject, kind: Hashable, compare: Callable[[], Iterable[Comparison]]
) -> str | None:
    """Why `subject` must not run calls of this kind, or None if it may."""
    with _LOCK:
        if is_proven(subject, kind):
            return None
        if subject not in _WRONG:
            _judge(subject, kind, compare)
        return _WRONG.get(subject)


def is_proven(subject: Subject, kind: Hashable) -> bool:
    return (subject, kind) in _RIGHT


def _judge(subject: Subject, kind: Hashable, compare: Callable[[], Iterable[Comparison]]) -> None:
    if is_capturing(subject.device):
        warnings.warn(
            f"{subject.label} has not been run on this platform, and cannot be checked while a "
            "graph is captured; call the layer, or its warmup, first",
            stacklevel=2,
        )
        return
    with torch.no_grad(), without_autocast(subject.device):
        # Weights that are still zeros or garbage prove nothing, so a later call tries again.
        telling = [one for one in compare() if one.expected.any() and one.expected.isfinite().all()]
        faults = [fault for one in telling if (fault := _fault(one))]
    if faults:
        _WRONG[subject] = f"its first use {faults[0]}"
        warnings.warn(
            f"{subject.label} is wrong here, so the next choice runs: {_WRONG[subject]}. "
            "Please report this, with the output of `moekit doctor --json`",
            stacklevel=2,
        )
    elif telling:
        _RIGHT.add((subject, kind))


def _fault(comparison: Comparison) -> str | None:
    found, expected, bound = comparison
    if found.shape != expected.shape:
        return f"gave a shape of {list(found.shape)}, and the reference {list(expected.shape)}"
    sizes = expected.double().norm(dim=-1)
    # A small row, or one of holes, is measured against the usual size.
    sizes = sizes.clamp(min=sizes.square().mean().sqrt())
    error = ((found.double() - expected.double()).norm(dim=-1) / sizes).max().item()
    if error <= bound:
        return None
    return f"was {error:.2g} from the reference (relative L2), where {bound:.2g} is allowed"
