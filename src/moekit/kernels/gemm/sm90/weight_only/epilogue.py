"""The epilogue: scales, bias, activation and the store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import global_scale, load_bias, scale_after
from moekit.kernels.gemm.projection import Projection, input_weight
from moekit.kernels.gemm.sm90.weight_only.weights import (
    Half,
    copy_layout,
    first_row,
    lanes,
    padded,
    weight_rows,
)
from moekit.kernels.permutation import Permutation
from moekit.kernels.shuffle import column_at


@gluon.jit
def row_terms(half: Half, skipped: gl.tensor) -> gl.tuple:
    """A half's last scales and its bias. Load them before the MMAs, to hide their latency."""
    row = weight_rows(half, skipped, lanes(2, gl.num_warps()))
    live, scale = row >= 0, 1.0
    if not half.matrix.layout.group_columns:
        scale = scale_after(half.matrix, half.expert, row, live, 0)
    overall = global_scale(half.matrix, half.expert)
    return overall, scale, load_bias(half.matrix, half.expert, row, live)


@gluon.jit
def _finish(values: gl.tensor, half: Half, terms: gl.tuple, factor: gl.tensor) -> gl.tensor:
    overall, scale, bias = terms
    values = values * (factor * overall) * scale
    if half.matrix.bias is not None:
        values += bias.to(gl.float32)
    return values


@gluon.jit
def _store(
    out: gl.tensor,
    values: gl.tensor,
    half: Half,
    at: gl.tuple,
    staged: gl.constexpr,
    eviction: gl.constexpr,
) -> None:
    skipped, count = at
    width: gl.constexpr = padded(half.matrix.layout.rows)
    values = values.to(out.dtype.element_ty).permute(1, 0)
    across: gl.constexpr = values.shape[1]
    vector: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    layout: gl.constexpr = copy_layout(across, vector, gl.num_warps())
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, across, gl.SliceLayout(0, layout))[None, :]
    start = gl.multiple_of(half.first + skipped, 32)
    if across > 64:  # a half that can lie partly past the last row
        column += gl.multiple_of(first_row(half, skipped), 32)
        live = (token < count) & (column >= start)
    else:
        column += start
        live = (token < count) & (column < width)
    if staged and vector == 8:
        # All at once. A conversion of layouts goes in small rounds, with two barriers each.
        swizzled: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
        staging = gl.allocate_shared_memory(values.dtype, values.shape, swizzled, values)
        values = staging.load(layout)
    values = gl.convert_layout(values, layout)
    if half.matrix.layout.rows < width:
        values = gl.where(column_at(column) < half.matrix.layout.rows, values, 0.0)
    gl.store(out + (token * width + column), values, live, eviction_policy=eviction)


@gluon.jit
def write(
    acc: gl.tensor,
    projection: Projection,
    permutation: Permutation,
    halves: gl.tuple,
    terms: gl.tuple,
    out: gl.tensor,
    at: gl.tuple,
    mainloop: gl.constexpr,
) -> None:
    """`at` is a piece's scales, its first row of `out`, its rows, and the weight rows skipped."""
    scales, first, count, skipped = at
    rows: gl.constexpr = acc.shape[0]
    block_m: gl.constexpr = acc.shape[1]
    staged: gl.constexpr = mainloop.specialized
    acc = acc.reshape(rows // 16, 2, 8, block_m).permute(0, 2, 3, 1)
    above, below = gl.split(acc.reshape(rows // 2, block_m, 2))
    above = gl.convert_layout(above, lanes(2, gl.num_warps()), True)
    below = gl.convert_layout(below, lanes(2, gl.num_warps()), True)
    token = gl.arange(0, block_m, gl.SliceLayout(0, above.type.layout))[None, :]
    factor = input_weight(projection, permutation, first + token, token < count)
    if mainloop.in_fp8 and not mainloop.token_groups:
        factor *= scales.load(gl.SliceLayout(0, above.type.layout))[None, :]
    above = _finish(above, halves[0], terms[0], factor)
    below = _finish(below, halves[1], terms[1], factor)
    out += first.to(gl.int64) * padded(projection.weights.layout.rows)
    if projection.gated:
        below = gated(above, below, projection.activation)
    else:
        if projection.activation is not None:
            above, below = curve(above, projection.activation), curve(below, projection.activation)
        _store(out, above, halves[0], (skipped, count), staged, projection.eviction)
    _store(out, below, halves[1], (skipped, count), staged, projection.eviction)
