"""Folding MXFP4's scales into its FP8 weights, where they cost no multiplication.

E5M2 has room for a range of 27 scales, which starts at a row's `lowest` exponent. A group's power
is its place in that range. Each lane keeps the highest power that it has met, and a tile that has
met one out of range is done again, with no folding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.sm90.to_fp8 import MAGNITUDES
from moekit.kernels.gemm.sm90.weight_only.weights import Half, lane_columns, load_runs, scale_at


@gluon.jit
def folded_run(half: Half, at: gl.tuple, block: gl.constexpr, lowest: gl.tensor) -> gl.tuple:
    """A lane's two words of a block, and their power."""
    word, byte = scale_at(half, at, 64 * block, lane_columns())
    # One dot product picks the scale's byte and subtracts.
    operands = [word, 1 << 8 * byte, -lowest]
    power = gl.inline_asm_elementwise(
        "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, True, 1
    )
    return load_runs(half, at[0])[2 * block : 2 * block + 2], power


@gluon.jit
def raise_highest(highest: gl.tensor, run: gl.tuple) -> gl.tensor:
    """Unsigned, so a power below the range counts too. That of a run of zeros does not."""
    words, power = run
    raised = gl.maximum(highest, power.to(gl.uint32))
    return gl.where((words[0] | words[1]) & MAGNITUDES != 0, raised, highest)
