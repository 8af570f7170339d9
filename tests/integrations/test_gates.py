"""Probing finds an activation's kind and parameters, and takes no near miss for one."""

import pytest
import torch
from torch.nn import functional

from moekit import Activation, MoEError
from moekit.activation import activate
from moekit.checkpoints.gates import Gate, recognise

CPU = torch.device("cpu")
CURVES = [Activation(kind) for kind in ("silu", "gelu", "gelu-tanh", "relu2")]


def halves(function):
    return lambda both: function(*both.chunk(2, -1))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        *CURVES,
        *(Activation("silu", limit=limit) for limit in (0.25, 10, 448)),
        *(Activation("swiglu-step", limit=limit) for limit in (2, 7)),
        Activation("swiglu-oai"),
        Activation("swiglu-oai", limit=0.5, alpha=2.25, beta=-0.5),
        Activation("situ", beta=4),
        Activation("situ", beta=30, limit=25),
    ],
    ids=str,
)
def test_a_gate_is_recognised_with_its_parameters_and_layout(rule, interleaved):
    def function(both):
        parts = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        return activate(rule, *parts)

    assert recognise(function, 24, CPU, gated=True) == Gate(rule, interleaved)


@pytest.mark.parametrize("rule", CURVES, ids=str)
def test_an_activation_with_no_gate_is_recognised(rule):
    assert recognise(lambda up: activate(rule, None, up), 24, CPU, gated=False).activation == rule


NEAR_MISSES = {
    "swapped": lambda gate, up: functional.silu(up) * gate,
    "only the gate is clamped": lambda gate, up: functional.silu(gate.clamp(max=500)) * up,
    "only up is clamped": lambda gate, up: functional.silu(gate) * up.clamp(-500, 500),
    "the product is clamped": lambda gate, up: (functional.silu(gate) * up).clamp(max=6e4),
    "the gate is clamped below": lambda gate, up: (
        functional.silu(gate.clamp(-7, 7)) * up.clamp(-7, 7)
    ),
    "scaled": lambda gate, up: 1.001 * functional.silu(gate) * up,
    "one column differs": lambda gate, up: functional.silu(gate) * up * (torch.arange(24) != 23),
    "normed": lambda gate, up: functional.rms_norm(functional.silu(gate) * up, [24]),
    "zero": lambda gate, up: 0 * up,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_recognised(name):
    with pytest.raises(MoEError, match="none of moekit's"):
        recognise(halves(NEAR_MISSES[name]), 24, CPU, gated=True)


def test_a_clamped_activation_with_no_gate_is_not_recognised():
    with pytest.raises(MoEError, match="none of moekit's"):
        recognise(lambda up: up.clamp(0, 500).square(), 24, CPU, gated=False)
