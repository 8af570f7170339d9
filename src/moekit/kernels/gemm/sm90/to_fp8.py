"""Widening 4-bit weights to FP8 in registers, exactly, on their way to an MMA.

A word holds eight codes and becomes two registers of four bytes. `moekit.kernels.shuffle` has the
order of their columns.

INT4 becomes E4M3, whose bytes 0 to 16 read as that many times 2^-9. E2M1 becomes E5M2, by a table
of its eight magnitudes. E5M2 has room for that table at 27 powers of two, so it can hold a scale.

A byte permutation looks up four codes at once. A code of 8 or more picks its entry's sign in place
of the entry, and every table here has signs of zero. So a result's own sign comes from a table of
halved entries, which is then doubled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.sm90.dequantize import pick_bytes_by
from moekit.kernels.operands import MatrixLayout
from moekit.kernels.shuffle import ALTERNATE, CONSECUTIVE

# E2M1's table at `power` holds its values times -2^(power - UNIT_POWER).
UNIT_POWER, HIGHEST_POWER = gl.constexpr(13), gl.constexpr(26)
# For weights that take no scale with them. Its accumulators stay as small as INT4's.
PLAIN_POWER = gl.constexpr(4)
MAGNITUDES = gl.constexpr(0x77777777)  # of a word of E2M1


def column_order(layout: MatrixLayout) -> str:
    return (ALTERNATE if layout.has_zero_points else CONSECUTIVE).value


@gluon.constexpr_function
def plain_factor(layout: MatrixLayout) -> float:
    """What the accumulators of weights with no scale lack."""
    return -512.0 if layout.element == "e2m1" else 512.0 if layout.has_zero_points else 256.0


@gluon.constexpr_function
def word_of_zeros(layout: MatrixLayout) -> int:
    """With a key of zero."""
    return 0 if layout.element == "e2m1" or layout.has_zero_points else 0x88888888 - 2**32


@gluon.jit
def _in_register(constant: gl.constexpr) -> gl.tensor:
    """ptxas would load a constant that it can see again for each use, or shift in place of it."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 one; mov.b32 one, %lanemask_eq; popc.b32 one, one; mul.lo.s32 $0, one, $1; }",
        "=r,r",
        [gl.to_tensor(constant)],
        gl.int32,
        True,
        1,
    )


@gluon.jit
def _high_half(word: gl.tensor) -> gl.tensor:
    # A shift would queue for the integer unit, which the look-ups keep busy.
    return gl.inline_asm_elementwise(
        "dp2a.lo.u32.u32 $0, $1, 0x100, 0;", "=r,r", [word], gl.int32, True, 1
    )


@gluon.jit
def _minus_eight(codes: gl.tensor, flipped: gl.tensor) -> gl.tensor:
    """Times 2^-8."""
    negative = pick_bytes_by(_in_register(0x45464748), gl.full_like(codes, 0x41424344), codes)
    positive = pick_bytes_by(_in_register(0x06040200), gl.full_like(codes, 0x0E0C0A08), flipped)
    return _in_register(2) * negative + positive


@gluon.jit
def _minus_zero_point(codes: gl.tensor, zeros: gl.tensor) -> gl.tensor:
    """Times 2^-9. Both have a value in each byte."""
    operands = [codes, zeros, gl.full_like(codes, 0)]
    distance = gl.inline_asm_elementwise(
        "vabsdiff4.u32.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, True, 1
    )
    return distance | (codes * _in_register(-1) + (zeros + 0x7F7F7F7F)) & 0x80808080 - 2**32


@gluon.jit
def _negated_e2m1(codes: gl.tensor, magnitudes: gl.tensor, power: gl.tensor) -> gl.tensor:
    """Where `power` is outside 0 to `HIGHEST_POWER`, only zeros are right."""
    low, high = power * 0x04040400 + 0x0A080400, power * 0x04040404 + 0x12100E0C
    half_signs = _in_register(0x40404040)
    signs = _in_register(2) * pick_bytes_by(half_signs, half_signs, codes)
    return signs + pick_bytes_by(low, high, magnitudes)


@gluon.jit
def _bytes(register: gl.tensor) -> gl.tensor:
    """As two last dimensions, the low bit of a byte's index first. No data moves."""
    low = gl.join(register.to(gl.int8), (register >> 8).to(gl.int8))
    return gl.join(low, gl.join((register >> 16).to(gl.int8), (register >> 24).to(gl.int8)))


@gluon.jit
def widen_word(word: gl.tensor, key: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """`key` is the zero point, or the table's power. Registers become a last dimension."""
    if layout.element == "e2m1":
        magnitudes = word & MAGNITUDES
        first = _negated_e2m1(word, magnitudes, key)
        second = _negated_e2m1(_high_half(word), _high_half(magnitudes), key)
    elif layout.has_zero_points:
        first = _minus_zero_point(word & 0x0F0F0F0F, key * 0x01010101)
        second = _minus_zero_point(word >> 4 & 0x0F0F0F0F, key * 0x01010101)
    else:
        flipped = word ^ 0x88888888 - 2**32
        first = _minus_eight(word, flipped)
        second = _minus_eight(_high_half(word), _high_half(flipped))
    dtype: gl.constexpr = gl.float8e5 if layout.element == "e2m1" else gl.float8e4nv
    return gl.join(_bytes(first), _bytes(second)).to(dtype, bitcast=True)
