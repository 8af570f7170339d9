"""Recognising a gate function from its values. Its name and its config can both mislead."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from moekit.activation import Activation, activate
from moekit.errors import MoEError

Function = Callable[[torch.Tensor], torch.Tensor]
Pairwise = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_CURVES = [Activation(kind) for kind in ("silu", "gelu", "gelu-tanh", "relu2")]
# Past every clamp, and short of overflowing fp32 when cubed.
_HUGE = 2.0**20
_STEP = 2.0**-6


class Gate(NamedTuple):
    activation: Activation
    interleaved: bool


def recognise(function: Function, width: int, device: torch.device, *, gated: bool) -> Gate:
    """The rule that `function` follows on `[rows, 2 * width]`, or `[rows, width]` if not gated."""
    gate, up = (values.to(device) for values in _probes(width))
    if not gated:
        found = function(up.clone())
        for rule in _CURVES:
            if _agree(found, activate(rule, None, up), 1):
                return Gate(rule, False)
        raise MoEError("its activation is none of moekit's")

    for interleaved in (False, True):
        pairwise = _pairwise(function, interleaved)
        found = pairwise(gate, up)
        for rule in _candidates(pairwise, gate[:1]):
            if _agree(found, activate(rule, gate, up), 1 + up.abs()):
                return Gate(rule, interleaved)
    raise MoEError("its gate function is none of moekit's activations")


def _probes(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Every pair of a wide range of values, shuffled so that no two columns see the same ones."""
    sizes = torch.cat([torch.logspace(-4, 5, 28, base=2), torch.logspace(6, 16, 6, base=2)])
    values = torch.cat([-sizes, torch.zeros(1), sizes]).float().cpu()
    pairs = torch.cartesian_prod(values, values)
    count = -(-len(pairs) // width) * width
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    gate, up = pairs[order % len(pairs)].T.reshape(2, -1, width)
    return gate, up


def _pairwise(function: Function, interleaved: bool) -> Pairwise:
    return lambda gate, up: function(torch.stack([gate, up], 2 if interleaved else 1).flatten(1))


def _candidates(pairwise: Pairwise, row: torch.Tensor) -> Iterator[Activation]:
    """Every kind, with the parameters that the function would have if it were of that kind."""
    yield from _CURVES

    def at(gate: float, up: float) -> torch.Tensor:
        return pairwise(torch.full_like(row, gate), torch.full_like(row, up))[0, 0].cpu().double()

    def slope(gate: float) -> torch.Tensor:
        """Each kind is f(gate) * (up + beta) near up = 0, so this is f(gate)."""
        return (at(gate, _STEP) - at(gate, -_STEP)) / (2 * _STEP)

    # Tensors, since a function of another kind can divide by zero here.
    limit = (at(0.5, _HUGE) - at(0.5, -_HUGE)) / (2 * slope(0.5))
    limits = {"limit": limit} if limit < _HUGE / 2 else {}
    gate = min(1.0, float(limit))
    offset = {"alpha": (slope(gate) / gate).logit() / gate, "beta": at(0.5, 0) / slope(0.5)}
    kinds = {"silu": {}, "swiglu-step": {}, "swiglu-oai": offset, "situ": {"beta": slope(_HUGE)}}
    # Models use short decimals, which rounding recovers exactly.
    for digits in (4, 7):
        for kind, estimates in kinds.items():
            rounded = {key: float(f"{one:.{digits}g}") for key, one in (limits | estimates).items()}
            with contextlib.suppress(MoEError):
                yield Activation(kind, **rounded)


def _agree(found: torch.Tensor, expected: torch.Tensor, size: torch.Tensor | float) -> bool:
    """Loose enough for fp32's noise, and tight enough to tell the two GELUs apart."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-4 * expected.abs() + 2e-6 * size).all())
