"""The GEMV for 4-bit weights on AVX2 and VNNI, where decoding to fp32 is slower than reading them.

The codes stay bytes, four to a 32-bit lane. Eight neighbouring activations share a
power-of-two unit, and each becomes a signed 22-bit integer in three digits of a byte. That is
within a few bits of fp32, so it serves every dtype. A step's packed activations are eight vectors:

    0 to 5    each digit, of the even columns and of the odd ones
    6         the sum of each eight integers, for the codes' zero point
    7         their unit
"""

import functools
import operator

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import WeightStep, step_columns
from moekit.kernels.cpu.gemv import Gemv
from moekit.kernels.cpu.language import (
    F32,
    I8,
    I16,
    I32,
    Value,
    at_least,
    at_most,
    constant,
    instruction_set,
    load,
    loop,
    multiply_add,
    store,
    zeros,
)

DIGITS, DIGIT_BITS = 3, 7
_BITS = DIGITS * DIGIT_BITS  # besides the sign
_SUMS, _UNITS = 6, 7
_EXPONENT = 0xFF << 23
# Twice an E2M1 value is an integer, and adding this makes it unsigned.
_E2M1_ZERO = 12


class IntegerGemv(Gemv):
    def pack(
        self, values: Value, columns: Value, route: Value, routes: Value, packed: Value
    ) -> None:
        row = packed + route * self.packed_stride(columns)
        step = step_columns(instruction_set())
        for column in loop(0, columns, step):
            natural = load(values + 4 * column, F32, step)
            # Lane i of each vector belongs to the step's i-th eight columns.
            x = [natural.shuffle(range(j, step, 8)) for j in range(8)]
            exponents = [one.view(I32) & _EXPONENT for one in x]
            # The floor keeps the unit and its reciprocal normal.
            power = at_least(functools.reduce(at_least, exponents), _BITS + 1 << 23).view(F32)
            # The difference is NaN for activations that are not finite, and so are their sums.
            unit = power * 2.0 ** (1 - _BITS) + (power - power)
            inverse = unit.like(1.0) / unit
            integers = [at_most(vectors.to_integer(one * inverse), 2**_BITS - 1) for one in x]
            parts = [_digits(integers[odd::2], digit) for digit in range(DIGITS) for odd in (0, 1)]
            total = sum(integers[1:], integers[0])
            if self.encoding.element == "e2m1":
                total, unit = total * _E2M1_ZERO, unit * 0.5
            elif not self.encoding.zero_points:
                total *= 8
            for index, vector in [*enumerate(parts), (_SUMS, total), (_UNITS, unit)]:
                store(row + 4 * (column + index * total.lanes), vector)

    def add_step(self, step: WeightStep, activations: Value, total: Value) -> Value:
        lanes = total.lanes
        groups = [8 * lane // self.encoding.group_columns for lane in range(lanes)]
        codes = step.nibbles()
        if self.encoding.element == "e2m1":
            table = constant([int(2 * value) + _E2M1_ZERO for value in self.encoding.table], I8)
            codes = [vectors.look_up_bytes(table, one) for one in codes]
        packed = [load(activations + 4 * lanes * index, I8, 4 * lanes) for index in range(8)]
        offsets = packed[_SUMS].view(I32)
        if self.encoding.zero_points:
            offsets *= step.zero_points.shuffle(groups)
        sums = _dot_digits(codes, [packed[2 * one : 2 * one + 2] for one in range(DIGITS)])
        products = (sums - offsets).to(F32) * packed[_UNITS].view(F32)
        return multiply_add(products, step.group_scales.shuffle(groups), total)


def _dot_digits(codes: list[Value], digits: list[list[Value]]) -> Value:
    """Each lane's eight codes times its eight integers. Both come as even and odd columns."""
    sums = zeros(instruction_set().lanes, I32)
    for place, digit in reversed(list(enumerate(digits))):
        if instruction_set().has("avx512vnni"):
            sums <<= DIGIT_BITS
            for pair in zip(codes, digit, strict=True):
                sums = vectors.dot_quads(*pair, sums)
        else:
            even, odd = map(vectors.dot_bytes, codes, digit)
            sums += vectors.dot_words(even + odd, constant([1 << place * DIGIT_BITS] * 16, I16))
    return sums


def _digits(integers: list[Value], digit: int) -> Value:
    """That digit of four vectors, as the bytes of each lane. The last digit keeps the sign."""
    mask = 0xFF if digit == DIGITS - 1 else 2**DIGIT_BITS - 1
    placed = [(one >> digit * DIGIT_BITS & mask) << 8 * byte for byte, one in enumerate(integers)]
    return functools.reduce(operator.or_, placed)
