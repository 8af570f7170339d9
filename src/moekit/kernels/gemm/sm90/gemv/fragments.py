"""Dot products of one token with weights that pass from global memory straight to registers.

A tensor's last dimension is a warp's 32 lanes. An item is 16 bytes a lane from each of two rows, an
upper and a lower. Neighbouring lanes share their rows, four to 32 of them, and each lane holds the
token's columns that match its bytes. `mma.sync` multiplies every four lanes' weights with every
four lanes' columns, and the diagonal of the accumulator has the dot products that are wanted.

Kernels fetch the next items inside an `if`. In straight code, ptxas saves registers by moving those
loads down to their first use, and nothing is in flight while a warp computes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.decoders import address, scale_after
from moekit.kernels.gemm.sm90.dequantize import decode_register, widen_scales
from moekit.kernels.operands import Matrix, MatrixLayout


@gluon.constexpr_function
def lane_columns(layout: MatrixLayout) -> int:
    return 32 if layout.nibbles else 8 if layout.element == "float" else 16


@gluon.constexpr_function
def _load_instruction(streamed: bool) -> str:
    if streamed:
        # Weights are read once. Leaving L2 first, they spare the rows and the kernels' own code.
        start = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        hints, policy = ".nc.L1::no_allocate.L2::cache_hint.L2::128B", ", policy"
    else:
        start, hints, policy = "".join(f"mov.b32 ${word}, 0;" for word in range(4)), "", ""
    load = f"@p ld.global{hints}.v4.b32 {{$0, $1, $2, $3}}, [$4]{policy};"
    return f"{{ .reg .pred p; setp.ne.b32 p, $5, 0; {start} {load} }}"


@gluon.jit
def load_words(pointer: gl.tensor, live: gl.tensor, streamed: gl.constexpr) -> gl.tuple:
    """Where not `live`, streamed words hold anything, and others zero."""
    operands = [pointer.to(gl.int64), live.to(gl.int32)]
    return gl.inline_asm_elementwise(
        _load_instruction(streamed), "=r,=r,=r,=r,l,r", operands, (gl.int32,) * 4, False, 1
    )


@gluon.jit
def fetch(
    matrix: Matrix, expert: gl.tensor, row: gl.tensor, column: gl.tensor, live: gl.tensor
) -> gl.tuple:
    """A lane's four words, the fp32 factor of their accumulators, and their scales and zero point.

    Past the last column it repeats the row's end, where the token's columns are zeros.
    """
    layout: gl.constexpr = matrix.layout
    column = gl.minimum(column, layout.columns - lane_columns(layout)).to(gl.uint32)
    source = address(matrix, "data", expert, row, column // 2 if layout.nibbles else column)
    words = load_words(source, live, True)
    scales, zero = 0, 8
    if layout.scaled_before:
        group = column // layout.group_columns
        source = address(matrix, "scale", expert, row, group)
        if layout.group_columns == 16:  # a lane's two at once
            source = source.to(gl.pointer_type(gl.uint16), bitcast=True)
        scales = gl.load(source)
        if matrix.zero_point is not None:
            zero = gl.load(address(matrix, "zero_point", expert, row, group))
    return words, scale_after(matrix, expert + row * 0, row, row >= 0, column), scales, zero


@gluon.jit
def _decode(fetched: gl.tuple, layout: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    words, _, stored, zero = fetched
    registers = words
    if layout.element != "float":
        scales = widen_scales(stored, layout, dtype) if layout.scaled_before else (0, 0)
        registers = ()
        for index in gl.static_range(16 if layout.nibbles else 8):
            run, scale = words[index // 8 * 2 :], scales[index // 8]
            registers += (decode_register(run, index % 8, scale, zero.to(gl.int32), layout, dtype),)
    return registers


@gluon.constexpr_function
def _mma_instruction(dtype: gl.dtype) -> str:
    name = "bf16" if dtype == gl.bfloat16 else "f16"
    return (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )


@gluon.jit
def multiply(
    fetched: gl.tuple, token: gl.tuple, lane: gl.tensor, layout: gl.constexpr, dtype: gl.constexpr
) -> gl.tuple:
    """The upper and lower accumulators. They lack the global scale and `missing_factor`."""
    above, below = _decode(fetched[0], layout, dtype), _decode(fetched[1], layout, dtype)
    constraints: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    accs = (gl.full_like(above[0], 0.0, dtype=gl.float32),) * 4
    for i in gl.static_range(0, len(above), 2):
        operands = (above[i], below[i], above[i + 1], below[i + 1]) + token[i : i + 2] + accs
        accs = gl.inline_asm_elementwise(
            _mma_instruction(dtype), constraints, operands, (gl.float32,) * 4, False, 1
        )
    odd = (lane & 4) != 0
    upper, lower = gl.where(odd, accs[1], accs[0]), gl.where(odd, accs[3], accs[2])
    return upper * fetched[0][1], lower * fetched[1][1]


@gluon.jit
def from_lane(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    operands = [values.to(gl.int32, bitcast=True), lane]
    instruction: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    bits = gl.inline_asm_elementwise(instruction, "=r,r,r", operands, gl.int32, False, 1)
    return bits.to(values.dtype, bitcast=True)


@gluon.jit
def reduce_rows(
    upper: gl.tensor, lower: gl.tensor, lane: gl.tensor, width: gl.constexpr
) -> gl.tuple:
    """Each row's sum over all items, in every one of the `width` lanes that share it."""
    halves, totals = gl.split(gl.sum(gl.join(upper, lower), 1)), ()
    for half in gl.static_range(2):
        values = gl.convert_layout(halves[half].reshape(upper.shape[0], 1, 32), lane.type.layout)
        values = from_lane(values, lane & ~3 | lane >> 3)
        for step in gl.static_range(3):
            if 4 << step < width:
                values += from_lane(values, lane ^ 4 << step)
        totals += (values,)
    return totals
