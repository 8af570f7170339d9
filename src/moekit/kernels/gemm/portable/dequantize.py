"""Dequantizing weights in registers, a plane at a time. `moekit.kernels.planes` has the order.

Triton keeps a tile packed in shared memory, and decodes it in the MMA's own layout, only if all
that lies between the loads and the `tl.dot` is elementwise and starts from loads or constants.
It pipelines only loads of 4 bytes or more, so scales and zero points are read as aligned words.

The PTX decodes two words at once, and is exact for every code and finite scale. A float's fields
are moved to their places in a 16-bit float, and a power of two then corrects the exponent's bias.
An integer becomes the mantissa of a float, whose leading one is subtracted.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels.decoders import decode_e2m1, decode_e4m3, decode_ue8m0, strides_of
from moekit.kernels.operands import Matrix, MatrixLayout


@triton.constexpr_function
def _decoder(
    element: str, plane: int, dtype: tl.dtype, powers: tuple[int, ...], scaled: bool
) -> str:
    """PTX for codes in `$1`, a scale in `$2` and a zero point in `$3`."""
    kind, mantissa, bias = ("bf16", 7, 127) if dtype == tl.bfloat16 else ("f16", 10, 15)

    def twice(bits: int) -> str:
        return hex(bits * 0x10001)

    def times(factor: str) -> str:
        # sm_80 has no other bf16 arithmetic than this. Adding minus zero changes nothing.
        return f"mov.b32 b, {factor}; mov.b32 c, 0x80008000; fma.rn.{kind}x2 a, a, b, c;"

    def minus(offset: str) -> str:
        return f"mov.b32 b, {twice(0x8000 | bias << mantissa)}; fma.rn.{kind}x2 a, {offset}, b, a;"

    lead = bias + mantissa << mantissa  # the float whose last bit is worth one
    if element == "e4m3":
        steps = [
            f"prmt.b32 a, $1, 0, {0xA280 + 0x1111 * plane:#x}; shl.b32 a, a, {mantissa - 3};",
            f"and.b32 a, a, {twice(0x8000 | 0x7F << mantissa - 3)};",
        ]
    elif element == "e2m1":
        # Two neighbouring codes get their signs and magnitudes the right distance apart at once.
        steps = [
            "shl.b32 a, $1, 2;" if plane < 2 else "shr.b32 a, $1, 6;",
            f"shl.b32 b, $1, {8 if plane < 2 else 0};",
            "lop3.b32 a, a, b, 0x01dc01dc, 0xe4;",
            f"shl.b32 a, a, {0 if plane % 2 else 4}; and.b32 a, a, 0x81c081c0;",
        ]
    elif element == "int4":
        steps = [
            f"shr.b32 a, $1, {4 * plane}; lop3.b32 a, a, 0x000f000f, {twice(lead)}, 0xea;",
            f"or.b32 c, $3, {twice(lead)};",
            minus("c"),
        ]
    else:
        # Seven bits are added to the leading one, and the sign's 128 is subtracted with it.
        steps = [
            f"shr.b32 a, $1, {8 * plane}; lop3.b32 c, a, 0x00800080, {twice(lead)}, 0xea;",
            f"lop3.b32 a, a, 0x007f007f, {twice(lead)}, 0xea;",
            minus("c"),
        ]
    steps += [times(twice(bias + power << mantissa)) for power in powers]
    steps += [times("$2")] if scaled else []
    return f"{{ .reg .b32 a, b, c; {' '.join(steps)} mov.b32 $0, a; }}"


@triton.constexpr_function
def _powers(layout: MatrixLayout, dtype: tl.dtype) -> tuple[int, ...]:
    """What corrects the codes' bias. NVFP4's scales carry 2^118 of it: see `missing_factor`."""
    if layout.element == "e4m3":
        return (120 if dtype == tl.bfloat16 else 8,)
    return (126,) if layout.scale_type == "ue8m0" else ()


@triton.jit
def missing_factor(matrix: Matrix, mma: tl.constexpr) -> tl.tensor:
    """What the accumulators of these weights still lack."""
    in_ptx: tl.constexpr = mma.planes > 1 and cuda_capability_geq(8, 0)
    return 256.0 if in_ptx and matrix.layout.scale_type == "e4m3" else 1.0


@triton.constexpr_function
def _per_word(layout: MatrixLayout, part: str, size: int, most: int) -> int:
    """How many scales or zero points of `size` bytes always lie in one aligned word."""
    counts = (*strides_of(layout, part)[:2], -(-layout.columns // layout.group_columns), most)
    return next(n for n in (4 // size, 2 // size, 1) if n and not any(one % n for one in counts))


@triton.jit
def _as_loaded(values: tl.tensor, anywhere: tl.tensor) -> tl.tensor:
    """`values`, as the result of a load that reads nothing, and that ptxas then removes."""
    never = tl.program_id(0) < 0
    # Triton takes equal addresses to give equal values, and neighbouring ones for a vector.
    source = anywhere.to(tl.pointer_type(tl.int16)) + values * 2
    return tl.load(source, never, values.to(tl.int16)).to(tl.int32)


@triton.jit
def _load_groups(
    matrix: Matrix,
    part: tl.constexpr,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    chunk: tl.tensor,
    mma: tl.constexpr,
) -> tl.tensor:
    """`[rows, groups]` words, each with a "scale" or a "zero_point" in its lowest bits."""
    layout: tl.constexpr = matrix.layout
    start = matrix.scale if part == "scale" else matrix.zero_point
    strides: tl.constexpr = strides_of(layout, part)
    size: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    groups: tl.constexpr = max(1, mma.span // layout.group_columns)
    count: tl.constexpr = _per_word(layout, part, size, groups)
    if mma.span < layout.group_columns:
        first = chunk // (layout.group_columns // mma.span)
    else:
        first = chunk * groups
    in_row = first + tl.arange(0, groups // count)[None, :] * count
    if not mma.whole:
        live &= in_row < triton.cdiv(layout.columns, layout.group_columns)
    before = tl.cast(expert, tl.int64) * strides[0] + row.to(tl.int64) * strides[1]
    aligned: tl.constexpr = strides[0] * size % 4 == 0 and strides[1] * size % 4 == 0
    past = 0 if aligned else (before * size & 3).to(tl.int32)
    source = start.to(tl.pointer_type(tl.int32)) + (before * size >> 2)
    words = tl.load(source + (past + in_row * size >> 2), live, 0)
    if count > 1:
        words = tl.broadcast_to(words[:, :, None], (row.shape[0], groups // count, count))
        words = words.reshape(row.shape[0], groups)
    if size < 4:
        group = tl.arange(0, groups)[None, :]
        byte = _as_loaded((group if groups * size % 4 == 0 else first + group) * size, start)
        if not aligned:
            byte += _as_loaded(past, start)
        words >>= (byte & 3) * 8
    return words


@triton.jit
def _spread(groups: tl.tensor, width: tl.constexpr) -> tl.tensor:
    shape: tl.constexpr = (groups.shape[0], groups.shape[1], width // groups.shape[1])
    return tl.broadcast_to(groups[:, :, None], shape).reshape(groups.shape[0], width)


@triton.jit
def _widen_scales(words: tl.tensor, matrix: Matrix, dtype: tl.constexpr) -> tl.tensor:
    stored: tl.constexpr = matrix.scale.dtype.element_ty
    if matrix.layout.scale_type == "float":
        bits = words if stored == tl.float32 else words.to(tl.int16)
        scale = bits.to(stored, bitcast=True)
        scale = scale if stored == dtype else scale.to(tl.float32).to(dtype)
    elif not cuda_capability_geq(8, 0):
        codes = words.to(tl.uint8)
        scale = decode_e4m3(codes) if matrix.layout.scale_type == "e4m3" else decode_ue8m0(codes)
    elif matrix.layout.scale_type == "e4m3":
        decoder: tl.constexpr = _decoder("e4m3", 0, dtype, (119, 119), False)
        codes = words.to(tl.int16)
        scale = tl.inline_asm_elementwise(decoder, "=r,r", [codes], dtype.value, True, 2)
    else:
        # Byte 0 is 2^-127, which is subnormal.
        scale = tl.maximum(words << 7 & 0x7F80, 0x40).to(tl.int16).to(dtype, bitcast=True)
    return scale


@triton.jit
def _decode(
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    layout: tl.constexpr,
    plane: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    if cuda_capability_geq(8, 0):
        decoder: tl.constexpr = _decoder(
            layout.element, plane, dtype, _powers(layout, dtype), layout.scaled_before
        )
        operands = [words, scale, zero]
        values = tl.inline_asm_elementwise(decoder, "=r,r,r,r", operands, dtype.value, True, 2)
    else:  # the interpreter
        if layout.element == "int4":
            values = ((words >> 4 * plane & 15) - zero).to(tl.float32)
        elif layout.element == "e2m1":
            values = decode_e2m1(words.to(tl.int32) >> 4 * plane)
        elif layout.element == "e4m3":
            values = decode_e4m3((words >> 8 * plane).to(tl.uint8))
        else:
            values = (words >> 8 * plane).to(tl.int8).to(tl.float32)
        values = (values * scale.to(tl.float32) if layout.scaled_before else values).to(dtype)
    return values


@triton.jit
def load_planes(
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    chunk: tl.tensor,
    mma: tl.constexpr,
) -> tl.tuple:
    """As `load_tile`, in planes, for the `chunk`th `mma.span` columns."""
    layout: tl.constexpr = matrix.layout
    width: tl.constexpr = mma.span // mma.planes
    place = chunk * width + tl.arange(0, width)[None, :]
    source = matrix.data.to(tl.pointer_type(tl.int16))
    source += tl.cast(expert, tl.int64) * (layout.strides[0] // 2)
    source += row.to(tl.int64) * (layout.strides[1] // 2)
    inside = live if mma.whole else live & (place < layout.columns // mma.planes)
    words = tl.load(source + place, inside, 0)
    zero = tl.full(words.shape, 8, tl.int16)
    scale = zero
    if layout.scaled_before:
        scale = _load_groups(matrix, "scale", expert, row, live, chunk, mma)
        scale = _spread(_widen_scales(scale, matrix, mma.dtype), width)
    if matrix.zero_point is not None:
        zero = _load_groups(matrix, "zero_point", expert, row, live, chunk, mma)
        zero = _spread((zero & 255).to(tl.int16), width)
    planes = ()
    for plane in tl.static_range(tl.constexpr(mma.planes)):
        planes += (_decode(words, scale, zero, layout, plane, mma.dtype),)
    return planes
