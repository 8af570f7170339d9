"""The MMAs of W4A8: 4-bit weights widened to FP8 in registers, times FP8 activations.

A step is 128 columns. FP8 has no room for INT4's scales, so each group's MMAs go to a partial
accumulator, which is scaled and added: a promotion. The activations' scales along K need one too.
MXFP4's groups are too short for that to pay, so its scales are folded.

`runs` has, for each block of 64 columns and each half, a lane's two words and their key for
`widen_word`. `x` has each piece's tokens and their scales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from moekit.kernels.decoders import decode_ue8m0
from moekit.kernels.gemm.sm90.barriers import await_turn, pass_turn
from moekit.kernels.gemm.sm90.to_fp8 import PLAIN_POWER, widen_word, word_of_zeros
from moekit.kernels.gemm.sm90.weight_only.folding import folded_run, raise_highest
from moekit.kernels.gemm.sm90.weight_only.mma import mma_layout, wait_mma
from moekit.kernels.gemm.sm90.weight_only.weights import (
    Half,
    lane_columns,
    load_runs,
    scale_at,
    zero_at,
)


@gluon.jit
def _share(values: gl.tensor, share: gl.constexpr, shares: gl.constexpr) -> gl.tensor:
    """One of one or two runs of rows. No data moves."""
    if shares > 1:
        both = gl.split(values.reshape(2, values.shape[0] // 2, values.shape[1]).permute(1, 2, 0))
        values = gl.convert_layout(both[share], values.type.layout, True)
    return values


@gluon.jit
def _rejoin(shares: gl.tuple) -> gl.tensor:
    whole = shares[0]
    if len(shares) > 1:
        rows: gl.constexpr = 2 * whole.shape[0]
        joined = gl.join(shares[0], shares[1]).permute(2, 0, 1).reshape(rows, whole.shape[1])
        whole = gl.convert_layout(joined, whole.type.layout, True)
    return whole


@gluon.jit
def _share_of_run(run: gl.tuple, share: gl.constexpr, shares: gl.constexpr) -> gl.tuple:
    words, key = run
    key = _share(gl.full_like(words[0], 0) + key, share, shares)
    return (_share(words[0], share, shares), _share(words[1], share, shares)), key


@gluon.jit
def _operand(runs: gl.tuple, word: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """`[rows, 32]`, from a word of each half."""
    above, below = runs[word // 2]
    values = gl.join(
        widen_word(above[0][word % 2], above[1], layout),
        widen_word(below[0][word % 2], below[1], layout),
    )
    rows: gl.constexpr = 2 * values.shape[0]
    values = values.reshape(rows // 16, 8, 4, 2, 2, 2, 2).permute(0, 6, 1, 5, 2, 4, 3)
    return values.reshape(rows, 32)


@gluon.jit
def _start(
    accs: gl.tuple, weights: gl.tensor, x: gl.tuple, column: gl.constexpr, add: gl.constexpr
) -> gl.tuple:
    """One MMA for each piece, from the step's `column` on."""
    started = ()
    for piece in gl.static_range(len(accs)):
        operand = gl.convert_layout(
            weights,
            gl.DotOperandLayout(0, mma_layout(x[piece][0].shape[0], 8, gl.num_warps()), 4),
            True,
        )
        tokens = x[piece][0].permute((1, 0)).slice(column, 32)
        started += (hopper.warpgroup_mma(operand, tokens, accs[piece], use_acc=add, is_async=True),)
    return started


@gluon.jit
def _add_scaled(acc: gl.tensor, partial: gl.tensor, scale: gl.tensor) -> gl.tensor:
    # Impure, or LLVM sinks these below the next WGMMA, which then needs another accumulator.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], gl.float32, False, 1
    )


@gluon.jit
def _promote(
    accs: gl.tuple,
    runs: gl.tuple,
    scales: gl.tensor | None,
    x: gl.tuple,
    column: gl.constexpr,
    layout: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """Add the MMAs of `runs`, times the rows' `scales` and any that `x` has along K."""
    partials = [gl.full_like(acc, 0.0) for acc in accs]
    for word in gl.static_range(2 * len(runs)):
        weights = _operand(runs, word, layout)
        if mainloop.specialized and word == 0:
            await_turn()
        partials = _start(partials, weights, x, column + 32 * word, word > 0)
    if mainloop.specialized:
        pass_turn()
    partials = wait_mma(partials, 0)
    added = ()
    for piece in gl.static_range(len(accs)):
        partial = partials[piece]
        if scales is not None:
            scale = gl.convert_layout(scales, gl.SliceLayout(1, partial.type.layout), True)[:, None]
        if mainloop.token_groups:
            if scales is not None:
                partial *= scale
            scale = x[piece][1].load(gl.SliceLayout(0, partial.type.layout))[None, :]
        added += (_add_scaled(accs[piece], partial, scale),)
    return added


@gluon.jit
def _group_scale(half: Half, at: gl.tuple, column: gl.constexpr) -> gl.tensor:
    word, byte = scale_at(half, at, column, 0)
    stored: gl.constexpr = half.matrix.scale.dtype.element_ty
    if stored.primitive_bitwidth == 8:
        scale = decode_ue8m0(word >> 8 * byte & 0xFF)
    elif stored.primitive_bitwidth == 16:
        scale = (word >> 8 * byte).to(gl.uint16).to(stored, bitcast=True).to(gl.float32)
    else:
        scale = word.to(stored, bitcast=True)
    return scale


@gluon.jit
def _group_run(half: Half, at: gl.tuple, block: gl.constexpr, column: gl.constexpr) -> gl.tuple:
    """What a lane has in `block` of the group that starts at `column`."""
    layout: gl.constexpr = half.matrix.layout
    words = load_runs(half, at[0])[2 * block : 2 * block + 2]
    key = zero_at(half, at, column, 0) if layout.element == "int4" else PLAIN_POWER
    if layout.group_columns < 64:
        # An MMA spans two groups, so the other's lanes get zeros.
        inside, zeros = lane_columns() // 32 == column // 32 % 2, word_of_zeros(layout)
        words = (gl.where(inside, words[0], zeros), gl.where(inside, words[1], zeros))
        key = gl.where(inside, key, 0)
    return words, key


@gluon.jit
def _by_groups(
    accs: gl.tuple,
    halves: gl.tuple,
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    share: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    layout: gl.constexpr = halves[0].matrix.layout
    shares: gl.constexpr = mainloop.tile.block_n // accs[0].shape[0]
    size: gl.constexpr = layout.group_columns
    first: gl.constexpr = 64 * blocks.start
    stop: gl.constexpr = 64 * blocks.stop
    for column in gl.static_range(first, stop, size):
        runs = ()
        for block in gl.static_range(column // 64, (min(column + size, stop) + 63) // 64):
            above = _share_of_run(_group_run(halves[0], at, block, column), share, shares)
            below = _share_of_run(_group_run(halves[1], at, block, column), share, shares)
            runs += ((above, below),)
        scales = gl.join(
            _share(_group_scale(halves[0], at, column), share, shares),
            _share(_group_scale(halves[1], at, column), share, shares),
        )
        scales = scales.reshape(scales.shape[0] // 8, 8, 2).permute(0, 2, 1).reshape(scales.numel)
        accs = _promote(accs, runs, scales, x, column // 64 * 64 - first, layout, mainloop)
    return accs


@gluon.jit
def _folded(
    state: gl.tuple,
    halves: gl.tuple,
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    share: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    accs, highest, lowest = state
    layout: gl.constexpr = halves[0].matrix.layout
    shares: gl.constexpr = mainloop.tile.block_n // accs[0].shape[0]
    first: gl.constexpr = blocks.start
    stop: gl.constexpr = blocks.stop
    runs = ()
    for block in gl.static_range(first, stop):
        above = _share_of_run(folded_run(halves[0], at, block, lowest[0]), share, shares)
        below = _share_of_run(folded_run(halves[1], at, block, lowest[1]), share, shares)
        highest = raise_highest(raise_highest(highest, above), below)
        runs += ((above, below),)
    if mainloop.token_groups:
        accs = _promote(accs, runs, None, x, 0, layout, mainloop)
    else:
        pending: gl.constexpr = mainloop.pending
        for word in gl.static_range(2 * len(runs)):
            accs = _start(accs, _operand(runs, word, layout), x, 32 * word, True)
            if pending:
                accs = wait_mma(accs, pending)
        if not pending:
            accs = wait_mma(accs, 0)
    return accs, highest


@gluon.jit
def fp8_step(
    state: gl.tuple,
    halves: gl.tuple,
    x: gl.tuple,
    at: gl.tuple,
    blocks: gl.constexpr,
    mainloop: gl.constexpr,
) -> gl.tuple:
    """Some `blocks` of a fetch. It gives the accumulators, and the highest powers."""
    accs, highest, lowest = state
    # A wide tile has registers for half of a partial accumulator, so its rows go in two shares.
    wide: gl.constexpr = accs[0].shape[1] * len(accs) > 64
    shares: gl.constexpr = (
        accs[0].shape[0] // (16 * gl.num_warps()) if wide and mainloop.promotes else 1
    )
    done, highests = (), ()
    for share in gl.static_range(shares):
        some, high = [_share(acc, share, shares) for acc in accs], _share(highest, share, shares)
        if mainloop.folded:
            some, high = _folded((some, high, lowest), halves, x, at, blocks, share, mainloop)
        else:
            some = _by_groups(some, halves, x, at, blocks, share, mainloop)
        done, highests = done + (some,), highests + (high,)
    accs = ()
    for piece in gl.static_range(len(x)):
        accs += (_rejoin([one[piece] for one in done]),)  # type: ignore[var-annotated]
    return accs, _rejoin(highests)
