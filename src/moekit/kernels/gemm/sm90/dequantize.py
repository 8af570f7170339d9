"""Dequantizing weights in registers, on their way to an MMA.

A register is an int32 that holds two 16-bit floats. A run is 16 consecutive columns of a row, and
becomes eight registers: the jth of each four holds columns j and j + 4 of its eight. See
`moekit.kernels.shuffle` for how activations meet that order.

An 8-bit or 4-bit float is decoded by moving its fields to their places in a bf16, where it reads
as a power of two too little. That is exact for every code and finite scale:

    E4M3  s eeee mmm   ->   s 0000eeee mmm0000     2^-120 of its value
    E2M1  s ee m       ->   s 000000ee m000000     2^-126 of its value
    INT4  qqqq         ->   the mantissa of 128    128 + q (1024 + q in fp16)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _pair_instruction(operation: str, dtype: gl.dtype) -> str:
    return f"{operation}.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2 $0, $1, $2;"


@gluon.jit
def _pairwise(
    operation: gl.constexpr, a: gl.tensor, b: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    instruction: gl.constexpr = _pair_instruction(operation, dtype)
    return gl.inline_asm_elementwise(instruction, "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _times_power(pair: gl.tensor, exponent: gl.constexpr) -> gl.tensor:
    power = gl.full_like(pair, ((127 + exponent) << 7) * 0x10001)
    return _pairwise("mul.rn", pair, power, gl.bfloat16)


@gluon.constexpr_function
def _permute_instruction(selector: int) -> str:
    return f"prmt.b32 $0, $1, $2, {selector:#x};"


@gluon.jit
def pick_bytes(a: gl.tensor, b: gl.tensor, selector: gl.constexpr) -> gl.tensor:
    """Each hex digit picks one of the eight bytes, or with 8 added, spreads that byte's sign."""
    instruction: gl.constexpr = _permute_instruction(selector)
    return gl.inline_asm_elementwise(instruction, "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def pick_bytes_by(a: gl.tensor, b: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """As `pick_bytes`, by the low half of each lane's own `selector`."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], gl.int32, True, 1
    )


@gluon.jit
def _e4m3(a: gl.tensor, b: gl.tensor, j: gl.constexpr) -> gl.tensor:
    return pick_bytes(a, b, 0xC480 + 0x1111 * j) << 4 & 0x87F087F0 - 2**32


@gluon.jit
def _e2m1(word: gl.tensor, j: gl.constexpr) -> gl.tensor:
    # Two neighbouring codes get their signs and magnitudes the right distance apart at once.
    sizes, signs = (word << 2, word << 8) if j < 2 else (word >> 6, word)
    both = gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, 0x01dc01dc, 0xe4;", "=r,r,r", [sizes, signs], gl.int32, True, 1
    )
    return (both if j % 2 else both << 4) & 0x81C081C0 - 2**32


@gluon.constexpr_function
def _int4_base(dtype: gl.dtype) -> int:
    return 0x43004300 if dtype == gl.bfloat16 else 0x64006400


@gluon.jit
def _int4(word: gl.tensor, j: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    operands = [word >> 4 * j, gl.full_like(word, _int4_base(dtype))]
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, 0x000f000f, $2, 0xea;", "=r,r,r", operands, gl.int32, True, 1
    )


@gluon.constexpr_function
def missing_factor(layout: gl.constexpr) -> float:
    """What the accumulators still lack: NVFP4's scales have room for only 2^118 of its 2^126."""
    return 256.0 if layout.scale_type == "e4m3" else 1.0


@gluon.jit
def widen_pair(bits: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """Two scales, side by side in a word's low bytes, each twice in a register."""
    if layout.scale_type == "e4m3":
        pair = pick_bytes(bits, bits, 0x9180) << 4 & 0x87F087F0 - 2**32
        pair = _times_power(_times_power(pair, 119), 119)
    elif layout.scale_type == "ue8m0":
        pair = pick_bytes(bits, gl.full_like(bits, 0), 0x4140) << 7
        # Byte 0 is 2^-127, which is subnormal.
        pair = _pairwise("max", pair, gl.full_like(bits, 0x00400040), gl.bfloat16)
    else:
        pair = bits
    return gl.inline_asm_elementwise(
        "{ .reg .b16 a, b; mov.b32 {a, b}, $2; mov.b32 $0, {a, a}; mov.b32 $1, {b, b}; }",
        "=r,=r,r",
        [pair],
        (gl.int32,) * 2,
        True,
        1,
    )


@gluon.jit
def widen_scales(stored: gl.tensor, layout: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    """For a lane's two runs."""
    if layout.scale_type == "float":
        stored = stored.to(gl.float32).to(dtype) if stored.dtype != dtype else stored
        stored = stored.to(gl.uint16, bitcast=True)
    first, second = widen_pair(stored.to(gl.int32), layout)
    return first, second if layout.group_columns == 16 else first


@gluon.jit
def widen_words(
    first: gl.tuple,
    second: gl.tuple,
    layout: gl.constexpr,
    stored: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tuple:
    """Two scales of type `stored`, each given as a word and the byte that it starts at."""
    if stored.primitive_bitwidth == 8 or stored == dtype:
        if stored.primitive_bitwidth == 8:
            selector = first[1] + second[1] * 0x10 + 0x40
        else:
            selector = first[1] * 0x11 + second[1] * 0x1100 + 0x5410
        scales = widen_pair(pick_bytes_by(first[0], second[0], selector), layout)
    else:
        scales = ()
        for which in gl.static_range(2):
            word, byte = (first, second)[which]
            if stored.primitive_bitwidth == 16:
                word = (word >> 8 * byte).to(gl.uint16)
            scales += (widen_scales(word.to(stored, bitcast=True), layout, dtype)[0],)
    return scales


@gluon.jit
def decode_register(
    run: gl.tuple,
    index: gl.constexpr,
    scale: gl.tensor,
    zero: gl.tensor,
    layout: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """One of a run's eight registers, from its words, its widened scale and its zero point."""
    if layout.element == "int4":
        offset = gl.full_like(run[0], _int4_base(dtype)) + zero * 0x10001
        pair = _pairwise("sub.rn", _int4(run[index // 4], index % 4, dtype), offset, dtype)
    elif layout.element == "e2m1":
        pair = _e2m1(run[index // 4], index % 4)
        if layout.scale_type == "ue8m0":  # which spans all of bf16's range, with no room to spare
            pair = _times_power(pair, 126)
    else:
        pair = _times_power(_e4m3(run[index // 4 * 2], run[index // 4 * 2 + 1], index % 4), 120)
    if layout.scaled_before:
        pair = _pairwise("mul.rn", pair, scale, dtype)
    return pair
