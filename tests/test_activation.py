import math

import pytest
import torch

from moekit import Activation, MoEError
from moekit.activation import activate, resolve_activation

# On both sides of every limit below.
POINTS = [-20.0, -7.5, -1.0, 0.0, 0.3, 2.0, 7.5, 20.0]


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def clip(value, limit):
    return max(-limit, min(value, limit))


CURVES = {
    "silu": lambda g: g * sigmoid(g),
    "gelu": lambda g: g / 2 * (1 + math.erf(g / math.sqrt(2))),
    "gelu-tanh": lambda g: g / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))),
    "relu2": lambda g: max(g, 0) ** 2,
}
GATED = {
    Activation("silu", limit=5): lambda g, u: CURVES["silu"](min(g, 5)) * clip(u, 5),
    Activation("swiglu-step"): lambda g, u: min(CURVES["silu"](g), 7) * clip(u, 7),
    Activation("swiglu-oai"): (
        lambda g, u: min(g, 7) * sigmoid(1.702 * min(g, 7)) * (clip(u, 7) + 1)
    ),
    Activation("swiglu-oai", limit=3, alpha=0.5, beta=0): (
        lambda g, u: min(g, 3) * sigmoid(0.5 * min(g, 3)) * clip(u, 3)
    ),
    Activation("situ"): lambda g, u: 4 * math.tanh(g / 4) * sigmoid(g) * u,
    Activation("situ", limit=5, beta=2): (
        lambda g, u: 2 * math.tanh(g / 2) * sigmoid(g) * 5 * math.tanh(u / 5)
    ),
}


@pytest.mark.parametrize("kind", CURVES)
def test_a_curve_applies_to_the_gate_or_else_to_up(kind):
    points = torch.tensor(POINTS, dtype=torch.float64)
    expected = [CURVES[kind](point) for point in POINTS]
    assert activate(Activation(kind), None, points).tolist() == pytest.approx(expected)
    gated = activate(Activation(kind), points, torch.full_like(points, -3))
    assert (gated / -3).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("rule", GATED, ids=str)
def test_a_clamped_activation_follows_its_formula(rule):
    pairs = torch.cartesian_prod(*[torch.tensor(POINTS, dtype=torch.float64)] * 2)
    expected = [GATED[rule](gate, up) for gate, up in pairs.tolist()]
    assert activate(rule, *pairs.T).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [
        ("gelu_tanh", "gelu-tanh"),
        ("gelu_pytorch_tanh", "gelu-tanh"),
        ("swiglustep", "swiglu-step"),
        ("swigluoai", "swiglu-oai"),
        ("swigluoai_uninterleave", "swiglu-oai"),
        ("silu_no_mul", "silu"),
        ("gelu_tanh_no_mul", "gelu-tanh"),
        ("relu2_no_mul", "relu2"),
    ],
)
def test_the_servers_spellings_are_accepted(spelling, kind):
    assert Activation(spelling) == Activation(kind)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Activation("relu"), "did you mean 'relu2'"),
        (lambda: Activation(None), "activation is None"),
        (lambda: Activation("gelu", limit=7), "takes no limit"),
        (lambda: Activation("silu", limit=0), "limit is 0; expected a positive"),
        (lambda: Activation("situ", beta=math.nan), "beta is nan"),
        (lambda: resolve_activation("relu2_no_mul", gated=True), "for non-gated experts"),
        (lambda: resolve_activation("situ", gated=False), "needs a gate"),
        (lambda: resolve_activation(Activation("silu", limit=7), gated=False), "needs a gate"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(MoEError, match=message):
        call()
