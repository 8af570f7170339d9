"""Reading a tile of any format in plain Triton, for weights and activations alike."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels.operands import Matrix, MatrixLayout

# Triton's own cast takes a slow conversion for each value. This moves sign, exponent and mantissa
# to their bf16 places, and corrects the bias by 2^120. It does not know NaN, which no weight is.
_E4M3_TO_BF16 = tl.constexpr("""{
    .reg .b32 a, b, bias;
    mov.b32 bias, 0x7B807B80;
    prmt.b32 a, $2, 0, 0x9180;  prmt.b32 b, $2, 0, 0xB3A2;
    shl.b32 a, a, 4;            shl.b32 b, b, 4;
    and.b32 a, a, 0x87F087F0;   and.b32 b, b, 0x87F087F0;
    mul.bf16x2 $0, a, bias;     mul.bf16x2 $1, b, bias;
}""")


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to fp32, on any GPU: in these bits of an fp16 a code reads as 2^-8 of its value."""
    bits = codes.to(tl.int32)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    half = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0


@triton.jit
def decode_ue8m0(codes: tl.tensor) -> tl.tensor:
    """Byte 0 is 2^-127, which is subnormal, and byte 255 is NaN."""
    bits = codes.to(tl.int32) << 23
    return tl.where((codes == 0) | (codes == 255), bits | 0x400000, bits).to(
        tl.float32, bitcast=True
    )


@triton.constexpr_function
def strides_of(layout: MatrixLayout, part: str) -> tuple[int, ...]:
    others = layout.scale_strides if part == "scale" else layout.zero_strides
    return layout.strides if part == "data" else others


@triton.jit
def address(
    matrix: Matrix, part: tl.constexpr, expert: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Pointers into a matrix's "data", "scale" or "zero_point"."""
    start = (
        matrix.data if part == "data" else matrix.scale if part == "scale" else matrix.zero_point
    )
    strides: tl.constexpr = strides_of(matrix.layout, part)
    across = column if strides[2] == 1 else tl.cast(column, tl.int64) * strides[2]
    return start + tl.cast(expert, tl.int64) * strides[0] + row.to(tl.int64) * strides[1] + across


@triton.jit
def _within(index: tl.tensor, size: tl.constexpr, whole: tl.constexpr) -> tl.tensor:
    """`index < size`, which costs nothing where tiles are known to be `whole`."""
    return tl.full(index.shape, True, tl.int1) if whole else index < size


@triton.jit
def load_tile(
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    span: tl.constexpr,
    whole: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`[rows, span]` values from column `start` on, but for `scale_after` and the global scale.

    `row` and `live` are `[rows, 1]`. What is not live, or past the last column, is zero.
    """
    layout: tl.constexpr = matrix.layout
    packing: tl.constexpr = 2 if layout.nibbles else 1
    place = start // span * (span // packing) + tl.arange(0, span // packing)[None, :]
    inside = live & _within(place, (layout.columns + packing - 1) // packing, whole)
    values = tl.load(address(matrix, "data", expert, row, place), inside, 0.0)
    if layout.nibbles:
        values = tl.interleave(values & 15, values >> 4).to(tl.int32)
        values = decode_e2m1(values) if layout.element == "e2m1" else values.to(tl.float32)
    elif layout.element == "e4m3" and values.dtype == tl.uint8:
        values = decode_e4m3(values)
    elif layout.element == "e4m3" and dtype == tl.bfloat16 and layout.rows > 0:
        if cuda_capability_geq(9, 0):
            values = tl.inline_asm_elementwise(
                _E4M3_TO_BF16, "=r,=r,r", [values], tl.bfloat16, is_pure=True, pack=4
            )

    if layout.scaled_before:
        size: tl.constexpr = min(span, layout.group_columns)
        group = start // layout.group_columns + tl.arange(0, span // size)[None, :]
        inside = live & _within(group, triton.cdiv(layout.columns, layout.group_columns), whole)
        scale = tl.load(address(matrix, "scale", expert, row, group), inside, 0)
        if layout.scale_type == "ue8m0":
            scale = decode_ue8m0(scale)
        elif layout.scale_type == "e4m3":
            scale = decode_e4m3(scale)
        values = values.to(tl.float32).reshape(row.shape[0], span // size, size)
        if matrix.zero_point is not None:
            zero = address(matrix, "zero_point", expert, row, group)
            values -= tl.load(zero, inside, 0).to(tl.float32)[:, :, None]
        elif layout.element == "int4":
            values -= 8.0
        values = (values * scale.to(tl.float32)[:, :, None]).reshape(row.shape[0], span)
        if layout.columns % 2:
            values = tl.where(start + tl.arange(0, span)[None, :] < layout.columns, values, 0.0)
    return values.to(dtype)


@triton.jit
def scale_after(
    matrix: Matrix, expert: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """What multiplies the accumulators of the group that holds `column`: a scalar, or one a row."""
    layout: tl.constexpr = matrix.layout
    scale = 1.0
    if layout.scaled_after:
        source = matrix.scale + tl.cast(expert, tl.int64) * layout.scale_strides[0]
        if layout.group_columns:
            group = tl.minimum(column, layout.columns - 1) // layout.group_columns
            source += group * layout.scale_strides[2]
        if layout.group_rows:
            scale = tl.load(source + row // layout.group_rows * layout.scale_strides[1], live, 0.0)
        else:
            scale = tl.load(source)
    return scale


@triton.jit
def scale_groups(values: tl.tensor, matrix: Matrix, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """`[rows, span]` values of a stack of one, times any `scale_after` that changes along K."""
    layout: tl.constexpr = matrix.layout
    if layout.scaled_after and layout.group_columns:
        span: tl.constexpr = values.shape[1]
        size: tl.constexpr = min(span, layout.group_columns)
        column = start + tl.arange(0, span // size)[None, :] * size
        scale = scale_after(matrix, 0, row, row < layout.rows, column)
        values = values.reshape(row.shape[0], span // size, size) * scale[:, :, None]
        values = values.reshape(row.shape[0], span)
    return values


@triton.jit
def global_scale(matrix: Matrix, expert: tl.tensor) -> tl.tensor:
    scale = 1.0
    if matrix.global_scale is not None:
        scale = tl.load(matrix.global_scale + expert * matrix.layout.global_stride)
    return scale


@triton.jit
def load_bias(matrix: Matrix, expert: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    bias = 0.0
    if matrix.bias is not None:
        strides: tl.constexpr = matrix.layout.bias_strides
        source = matrix.bias + expert.to(tl.int64) * strides[0] + row * strides[1]
        bias = tl.load(source, live & (row < matrix.layout.rows), 0.0)
    return bias


@triton.jit
def add_bias(
    values: tl.tensor, matrix: Matrix, expert: tl.tensor, row: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if matrix.bias is not None:
        values += load_bias(matrix, expert, row, live).to(tl.float32)
    return values
