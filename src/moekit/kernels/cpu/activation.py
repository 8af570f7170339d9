"""`moekit.activation.activate` on vectors. Every lane is computed alike, for batch invariance."""

import math
from collections.abc import Callable, Sequence

from moekit.activation import Activation
from moekit.kernels.cpu.language import (
    F32,
    Value,
    at_least,
    at_most,
    instruction_set,
    load,
    loop,
    multiply_add,
    store,
    where,
)
from moekit.kernels.cpu.vectors import to_integer

# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def activation_kernel(rule: Activation, *, gated: bool) -> Callable[[Value, Value, Value], None]:
    def activate(gate: Value, up: Value, count: Value) -> None:
        """Replace `count` fp32 values of `up`, a whole number of vectors."""
        lanes = instruction_set().lanes
        for offset in loop(0, 4 * count, 4 * lanes):
            values = load(up + offset, F32, lanes)
            if gated:
                store(up + offset, _gated(rule, load(gate + offset, F32, lanes), values))
            else:
                store(up + offset, _curve(rule.kind, values))

    return activate


def _gated(rule: Activation, gate: Value, up: Value) -> Value:
    limit, alpha, beta = rule.limit, rule.alpha or 0.0, rule.beta or 0.0
    if rule.kind == "situ":
        up = up if limit is None else _tanh(up / limit) * limit
        return _tanh(gate / beta) * beta * _sigmoid(gate) * up
    if limit is not None:
        up = at_least(at_most(up, limit), -limit)
        if rule.kind == "swiglu-step":
            return at_most(_curve("silu", gate), limit) * up
        gate = at_most(gate, limit)
    if rule.kind == "swiglu-oai":
        return gate * _sigmoid(gate * alpha) * (up + beta)
    return _curve(rule.kind, gate) * up


def _curve(kind: str, x: Value) -> Value:
    if kind == "silu":
        return x * _sigmoid(x)
    if kind == "relu2":
        return at_least(x, 0.0) * at_least(x, 0.0)
    if kind == "gelu-tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        return x * _sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    if kind == "gelu":
        size = where(x < 0.0, x * -1.0, x) * math.sqrt(0.5)
        series = _polynomial(x.like(1.0) / multiply_add(size, _ERFC_P, 1.0), _ERFC_SERIES)
        tail = series * _exp(size * size * -1.0) * 0.5
        return x * where(x < 0.0, tail, x.like(1.0) - tail)
    raise NotImplementedError(kind)


def _sigmoid(x: Value) -> Value:
    return x.like(1.0) / (_exp(x * -1.0) + 1.0)


def _tanh(x: Value) -> Value:
    # From exp(2x) - 1 without the subtraction, which would cancel near zero.
    power, fraction = _exp_parts(at_most(x, 20.0) * 2.0)
    less_one = multiply_add(power, fraction, power - 1.0)
    return less_one / (less_one + 2.0)


def _exp(x: Value) -> Value:
    power, fraction = _exp_parts(x)
    return power * (fraction + 1.0)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """2^n and f, where exp(x) = 2^n (1 + f). At the clamps, 2^n is zero and infinity."""
    x = at_least(at_most(x, 89.0), -88.0)
    exponent = to_integer(x * (1 / math.log(2)))
    n = exponent.to(F32)
    rest = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    fraction = _polynomial(rest, [0.0, *(1 / math.factorial(power) for power in range(1, 8))])
    return (exponent + 127 << 23).view(F32), fraction


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total
