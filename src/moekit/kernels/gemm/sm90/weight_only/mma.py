"""The MMAs: weights dequantized in registers, times activations in shared memory.

Weights are WGMMA's left operand, the only one that may come from registers. Activations are the
right one, so `block_m` can be 8. A thread's two rows of an operand come from the tile's halves.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from moekit.kernels.gemm.sm90.barriers import automatic_barriers
from moekit.kernels.gemm.sm90.dequantize import decode_register


@gluon.jit
def _unpack(
    run: gl.tuple, index: gl.constexpr, layout: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    pair = decode_register(run[0], index, run[1], run[2], layout, dtype)
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16,) * 2, True, 1
    )
    return gl.join(low, high).to(dtype, bitcast=True)


@gluon.jit
def _decode(
    runs: gl.tuple,
    first: gl.constexpr,
    count: gl.constexpr,
    stride: gl.constexpr,
    layout: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """`count` registers of a block's two halves, as last dimensions: [half, register's bits]."""
    if count == 1:
        first_half, second_half = runs
        values = gl.join(
            _unpack(first_half, first, layout, dtype), _unpack(second_half, first, layout, dtype)
        )
    else:
        values = gl.join(
            _decode(runs, first, count // 2, 2 * stride, layout, dtype),
            _decode(runs, first + stride, count // 2, 2 * stride, layout, dtype),
        )
    return values


@gluon.constexpr_function
def mma_layout(block_m: int, bits: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, block_m, 256 // bits])


@gluon.jit
def zeros(block_n: gl.constexpr, tokens: gl.shared_memory_descriptor) -> gl.tensor:
    """The accumulator of a stage's piece of `tokens`."""
    block_m: gl.constexpr = tokens.shape[0]
    mma: gl.constexpr = mma_layout(block_m, tokens.dtype.primitive_bitwidth, gl.num_warps())
    return gl.full([block_n, block_m], 0.0, gl.float32, mma)


@gluon.jit
def wait_mma(accs: gl.tuple, pending: gl.constexpr, alone: gl.constexpr = True) -> gl.tuple:
    """Until only the last `pending` batches are in flight.

    Triton 3.9 follows each wait with a barrier for all warpgroups. One that waits `alone` has none,
    so it must not count on the others being done with shared memory.
    """
    automatic_barriers(not alone)
    waited = hopper.warpgroup_mma_wait(pending * len(accs), accs)
    automatic_barriers(True)
    return (waited,) if len(accs) == 1 else waited


@gluon.jit
def multiply(
    accs: gl.tuple,
    runs: gl.tuple,
    x: gl.tuple,
    layout: gl.constexpr,
    index: gl.constexpr,
    batch: gl.constexpr,
) -> gl.tuple:
    """Start a step's `index`th batch, for each piece of the tokens."""
    rows: gl.constexpr = accs[0].shape[0]
    start: gl.constexpr = index * batch
    halves = (runs[start // 4 * 2], runs[start // 4 * 2 + 1])
    weights = _decode(halves, start % 4 * 2, 2 * batch, 1, layout, x[0][0].dtype)
    # This only names the registers as an operand; no data moves.
    weights = weights.reshape(rows // 16, 8, 4, 2, 2, 2 * batch)
    weights = weights.permute(0, 4, 1, 5, 2, 3).reshape(rows, 16 * batch)
    started = ()
    for piece in gl.static_range(len(accs)):
        acc = accs[piece]
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), True)
        tokens = x[piece][0].permute((1, 0)).slice(16 * start, 16 * batch)
        started += (hopper.warpgroup_mma(operand, tokens, acc, is_async=True),)
    return started
