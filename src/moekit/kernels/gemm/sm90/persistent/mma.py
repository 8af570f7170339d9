"""A consumer's mainloop: its 64 rows of activations times each half of a tile's weight rows.

Each function takes the tile's `steps` stages from `step` on, and gives both halves' accumulators.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from moekit.kernels.gemm.sm90.ring import Ring, release, view, wait_full
from moekit.kernels.triton_compat import reinterpret


@gluon.constexpr_function
def mma_layout(columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.jit
def _start(
    ring: Ring, at: gl.tuple, half: gl.constexpr, acc: gl.tensor, add: gl.constexpr
) -> gl.tensor:
    stage, who = at
    x = ring.x.index(ring.x.shape[0] // ring.full.shape[0] * stage + who)
    weights = ring.weights.index(2 * stage + half).permute((1, 0))
    return hopper.warpgroup_mma(x, weights, acc, use_acc=add, is_async=True)


@gluon.jit
def mma_whole_tile(ring: Ring, step: gl.tensor, steps: gl.constexpr, who: gl.constexpr) -> gl.tuple:
    """For two consumers: one MMA a stage, which runs while the next is started."""
    stages: gl.constexpr = ring.full.shape[0]
    block_k: gl.constexpr = ring.x.shape[2]
    acc = gl.zeros([64, 256], gl.float32, mma_layout(256, ring.x.dtype))
    for k in range(steps):
        stage = wait_full(ring, step + k)
        x = ring.x.index(2 * stage + who)
        weights = view(ring.weights, [stages, 256, block_k], 2).index(stage).permute((1, 0))
        acc = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(x, weights, acc, is_async=True)])
        release(ring, step + k + stages - 1, k > 0)
    acc = hopper.warpgroup_mma_wait(0, [acc])
    release(ring, step + steps - 1)
    left, right = gl.split(acc.reshape(64, 2, 128).permute(0, 2, 1))
    half: gl.constexpr = mma_layout(128, ring.x.dtype)
    return gl.convert_layout(left, half, True), gl.convert_layout(right, half, True)


@gluon.jit
def mma_half_tiles(
    ring: Ring, step: gl.tensor, steps: gl.constexpr, who: gl.constexpr, both: gl.tensor
) -> gl.tuple:
    """For three consumers, which start with too few registers for ptxas to allow a whole-tile MMA.

    The other two keep the tensor cores busy, so each frees its stage before it awaits the next.
    The second half is left out unless `both` have rows.
    """
    left = gl.zeros([64, 128], gl.float32, mma_layout(128, ring.x.dtype))
    right = left
    if both:
        for k in range(steps):
            at = (wait_full(ring, step + k), who)
            started = [_start(ring, at, 0, left, True), _start(ring, at, 1, right, True)]
            left, right = hopper.warpgroup_mma_wait(0, started)
            release(ring, step + k)
    else:
        for k in range(steps):
            at = (wait_full(ring, step + k), who)
            left = hopper.warpgroup_mma_wait(0, [_start(ring, at, 0, left, True)])
            release(ring, step + k)
    return left, right


@gluon.jit
def _promote(acc: gl.tensor, partial: gl.tensor, scale: gl.tensor) -> gl.tensor:
    # Impure, or LLVM sinks these below the next WGMMA, which then needs 64 more registers.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [partial, scale[:, None], acc],
        gl.float32,
        False,
        1,
    )


@gluon.jit
def _scales(
    ring: Ring, at: gl.tuple, of_tokens: gl.constexpr, of_weights: gl.constexpr
) -> gl.tuple:
    stage, who = at
    per_row: gl.constexpr = gl.SliceLayout(1, mma_layout(128, ring.x.dtype))
    left = gl.full([64], 1.0, gl.float32, per_row)
    if of_tokens:
        flat: gl.constexpr = ring.x_scales.layout
        x_scales = reinterpret(ring.x_scales, [2 * ring.full.shape[0], 64], flat)
        left = x_scales.index(2 * stage + who).load(per_row)
    right = left
    if of_weights:
        left *= ring.weight_scales.index(2 * stage).load(per_row)
        right *= ring.weight_scales.index(2 * stage + 1).load(per_row)
    return left, right


@gluon.jit
def mma_block_scaled(
    ring: Ring,
    step: gl.tensor,
    steps: gl.constexpr,
    who: gl.constexpr,
    of_tokens: gl.constexpr,
    of_weights: gl.constexpr,
) -> gl.tuple:
    """For two consumers, where the scales `of_tokens` or `of_weights` change with each stage.

    The halves take turns in one partial accumulator: 128 + 64 registers a thread.
    """
    left = gl.zeros([64, 128], gl.float32, mma_layout(128, ring.x.dtype))
    right, partial = left, left
    for k in range(steps):
        at = (wait_full(ring, step + k), who)
        pending = _start(ring, at, 0, partial, False)
        scales = _scales(ring, at, of_tokens, of_weights)
        partial = hopper.warpgroup_mma_wait(0, [pending])
        left = _promote(left, partial, scales[0])
        partial = hopper.warpgroup_mma_wait(0, [_start(ring, at, 1, partial, False)])
        release(ring, step + k)
        right = _promote(right, partial, scales[1])
    return left, right
