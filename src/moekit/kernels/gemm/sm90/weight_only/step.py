"""What both forms of the kernel do with operands that have arrived: the MMAs, and the store.

A tile's state is an accumulator for each piece of its tokens, and for `folding`, each lane's
highest power and each half's lowest exponents.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.decoders import decode_ue8m0, scale_after
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.dequantize import missing_factor
from moekit.kernels.gemm.sm90.to_fp8 import HIGHEST_POWER, UNIT_POWER, plain_factor
from moekit.kernels.gemm.sm90.weight_only.epilogue import write
from moekit.kernels.gemm.sm90.weight_only.fp8_mma import fp8_step
from moekit.kernels.gemm.sm90.weight_only.mma import multiply, wait_mma, zeros
from moekit.kernels.gemm.sm90.weight_only.weights import Half, lanes, read
from moekit.kernels.permutation import Permutation


@gluon.constexpr_function
def blocks_of(part: int, depth: int, columns: int) -> range:
    """A step's blocks of 64, in a fetch that has `columns`. The scales of others may be NaN."""
    return range(part * depth // 64, min(part * depth + depth, columns) // 64)


@gluon.jit
def next_of(index: gl.tensor, count: gl.constexpr) -> gl.tensor:
    """In a ring."""
    return gl.where(index == count - 1, 0, index + 1)


@gluon.jit
def start_tile(x: gl.tuple, firsts: gl.tuple, mainloop: gl.constexpr) -> gl.tuple:
    """The state. For folding, a row's range is centred on its first scale, which is in `firsts`."""
    block_n: gl.constexpr = mainloop.tile.block_n
    highest = gl.full([block_n // 2, 4], 0, gl.uint32, lanes(1, gl.num_warps()))
    lowest = (firsts[0] - UNIT_POWER, firsts[1] - UNIT_POWER)
    return [zeros(block_n, piece[0]) for piece in x], highest, lowest


@gluon.jit
def _multiply(
    accs: gl.tuple, runs: gl.tuple, x: gl.tuple, layout: gl.constexpr, mainloop: gl.constexpr
) -> gl.tuple:
    pending: gl.constexpr = mainloop.pending
    for index in gl.static_range(2 * len(runs) // mainloop.batch):
        accs = multiply(accs, runs, x, layout, index, mainloop.batch)
        accs = wait_mma(accs, pending if pending else 1)
    if not pending:
        accs = wait_mma(accs, 0)
    return accs


@gluon.jit
def _block_scale(half: Half, skipped: gl.tensor, start: gl.tensor) -> gl.tensor:
    """A half lies within one block of rows, and a step within one block of columns."""
    row = gl.minimum(half.first + skipped, half.matrix.layout.rows - 1)
    return scale_after(half.matrix, half.expert, row, True, start)


@gluon.jit
def run_step(
    state: gl.tuple,
    halves: gl.tuple,
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """Some `blocks` of the fetch that began at column `start`. `x` has each piece's two buffers."""
    accs, highest, lowest = state
    slot, skipped, start = at
    layout: gl.constexpr = halves[0].matrix.layout
    if mainloop.in_fp8:
        accs, highest = fp8_step(state, halves, x, (slot, start), blocks, mainloop)
    elif layout.scaled_after and layout.group_columns:
        runs = read(halves, (slot, start), blocks, x[0][0].dtype)
        start += 64 * blocks.start
        scales = (_block_scale(halves[0], skipped, start), _block_scale(halves[1], skipped, start))
        acc = accs[0]
        row = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None]
        partial = _multiply((gl.full_like(acc, 0.0),), runs, x, layout, mainloop)
        accs = (acc + partial[0] * gl.where(row & 8 == 0, scales[0], scales[1]),)
    else:
        runs = read(halves, (slot, start), blocks, x[0][0].dtype)
        accs = _multiply(accs, runs, x, layout, mainloop)
    return accs, highest, lowest


@gluon.jit
def _with_missing_factor(
    terms: gl.tuple, lowest: gl.tensor, layout: gl.constexpr, mainloop: gl.constexpr
) -> gl.tuple:
    """A half's `row_terms`, and what decoding left out of its weights."""
    overall, scale, bias = terms
    if mainloop.folded:
        lowest = gl.convert_layout(lowest, lanes(2, gl.num_warps()), True)
        overall, scale = -overall, decode_ue8m0(lowest + UNIT_POWER)
    elif mainloop.in_fp8:
        overall *= plain_factor(layout)
    else:
        overall *= missing_factor(layout)
    return overall, scale, bias


@gluon.jit
def end_tile(
    state: gl.tuple,
    projection: Projection,
    permutation: Permutation,
    halves: gl.tuple,
    terms: gl.tuple,
    out: gl.tensor,
    at: gl.tuple,
    mainloop: gl.constexpr,
) -> gl.tensor:
    """Store it, once its MMAs are done. It says whether a scale was out of range for folding.

    `at` is each piece's buffers, the first row of `out`, the number of rows, and the weight rows
    that were skipped.
    """
    accs, highest, lowest = state
    x, first, count, skipped = at
    layout: gl.constexpr = projection.weights.layout
    terms = (
        _with_missing_factor(terms[0], lowest[0], layout, mainloop),
        _with_missing_factor(terms[1], lowest[1], layout, mainloop),
    )
    for piece in gl.static_range(len(accs)):
        rows = (x[piece][1], first, count, skipped)
        write(accs[piece], projection, permutation, halves, terms, out, rows, mainloop)
        first, count = first + accs[piece].shape[1], count - accs[piece].shape[1]
    out_of_range = False
    if mainloop.folded:
        out_of_range = gl.max(gl.max(highest, 1), 0) > HIGHEST_POWER
    return out_of_range
