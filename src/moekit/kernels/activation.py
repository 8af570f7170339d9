"""`moekit.activation.activate` on fp32 tiles, for Triton and Gluon kernels alike."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _quick_sigmoid(x: tl.tensor) -> tl.tensor:
    """As `sigmoid`, but zero below 2^-126, which spares a division half of its instructions."""
    if cuda_capability_geq(8, 0):
        operands = [1.0 + tl.exp2(x * -1.4426950408889634)]
        y = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", operands, tl.float32, is_pure=True, pack=1
        )
    else:
        y = sigmoid(x)
    return y


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the difference cancels, and the series does not.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0)))
    return tl.where(square < 0.01, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def _at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    # A plain minimum would turn NaN into the limit.
    return tl.where(x > limit, limit, x)


@triton.jit
def _at_least(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x < limit, limit, x)


@triton.jit
def curve(x: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    """The activation of experts that have no gate."""
    if rule.kind == "relu2":
        x = _at_least(x, 0.0)
        y = x * x
    elif rule.kind == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif rule.kind == "gelu-tanh":
        y = x * _quick_sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = x * _quick_sigmoid(x)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    if rule.kind == "situ":
        if rule.limit is not None:
            up = rule.limit * _tanh(up * (1.0 / rule.limit))
        y = rule.beta * _tanh(gate * (1.0 / rule.beta)) * sigmoid(gate) * up
    elif rule.limit is None:
        y = curve(gate, rule) * up
    else:
        up = _at_least(_at_most(up, rule.limit), -rule.limit)
        if rule.kind == "swiglu-step":
            y = _at_most(curve(gate, rule), rule.limit) * up
        elif rule.kind == "swiglu-oai":
            gate = _at_most(gate, rule.limit)
            y = gate * _quick_sigmoid(rule.alpha * gate) * (up + rule.beta)
        else:
            y = curve(_at_most(gate, rule.limit), rule) * up
    return y
