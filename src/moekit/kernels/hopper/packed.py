"""The grouped GEMM for packed weights and 16-bit activations.

Weights are WGMMA's left operand, the only one that may come from registers, where they are decoded.
Tokens are the right one, so a tile can be as narrow as 8. A thread's two rows of an operand come
from two halves of the tile: gate and up, or two runs of rows of one matrix.

The source's columns are in `moekit.kernels.shuffle`'s order. The up projection writes that order
too, by the choice of its weight rows.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, address, global_scale, scale_after
from moekit.kernels.hopper.compatibility import async_load
from moekit.kernels.hopper.registers import decode_register, missing_factor, widen_scale
from moekit.kernels.operands import Layout, Matrix
from moekit.kernels.overlap import await_previous
from moekit.kernels.plan import Plan, locate
from moekit.kernels.projection import Projection, input_weight, source_rows
from moekit.kernels.shuffle import column_at
from moekit.kernels.tile import Tile


class _Rings(NamedTuple):
    words: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    zeros: gl.shared_memory_descriptor


class _Half(NamedTuple):
    """Half of a tile's weight rows, and the stages that they pass through."""

    matrix: Matrix
    expert: gl.tensor
    first: gl.tensor  # output column
    shuffled: gl.constexpr
    rings: _Rings


@gluon.constexpr_function
def _run_words(layout: Layout) -> int:
    return 2 if layout.nibbles else 4


@gluon.constexpr_function
def _copy_layout(width: int, vector: int, warps: int) -> gl.BlockedLayout:
    across = min(32, width // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _lanes(words: int, warps: int) -> gl.BlockedLayout:
    """Lane 4g + c holds the cth `words` words of row g."""
    return gl.BlockedLayout([1, words], [8, 4], [warps, 1], [1, 0])


@gluon.constexpr_function
def _word_swizzle(width: int, block: int) -> gl.SwizzledSharedLayout:
    """The rows that are read together land in different banks."""
    return gl.SwizzledSharedLayout(block, max(1, 32 // width), min(32, width) // block, [1, 0])


@gluon.jit
def _open_rings(layout: gl.constexpr, tile: gl.constexpr) -> _Rings:
    stages: gl.constexpr = min(triton.cdiv(layout.columns, tile.depth), tile.stages)
    block: gl.constexpr = 4 * _run_words(layout)
    width: gl.constexpr = tile.depth // 64 * block
    small: gl.constexpr = [stages, tile.rows // 2, tile.depth // 64]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return _Rings(
        gl.allocate_shared_memory(
            gl.int32, [stages, tile.rows // 2, width], _word_swizzle(width, block)
        ),
        gl.allocate_shared_memory(gl.int32, small, plain),
        gl.allocate_shared_memory(gl.int32, small, plain),
    )


@gluon.jit
def _weight_rows(half: _Half, layout: gl.constexpr) -> gl.tensor:
    """`[rows, 1]`. Past the matrix's end they repeat its last, and are never stored."""
    row = half.first + gl.arange(0, half.rings.words.shape[1], gl.SliceLayout(1, layout))[:, None]
    if half.shuffled:
        row = column_at(row)
    return gl.minimum(row, half.matrix.layout.rows - 1)


@gluon.jit
def _fetch_groups(
    half: _Half,
    ring: gl.shared_memory_descriptor,
    part: gl.constexpr,
    start: gl.tensor,
) -> None:
    """For each row and 64 columns, the aligned word that holds their scales or zero points."""
    layout: gl.constexpr = half.matrix.layout
    copy: gl.constexpr = _copy_layout(ring.shape[1], 1, gl.num_warps())
    column = start + 64 * gl.arange(0, ring.shape[1], gl.SliceLayout(0, copy))[None, :]
    place = address(
        half.matrix, part, half.expert, _weight_rows(half, copy), column // layout.group_columns
    )
    words = (place.to(gl.int64) & ~3).to(gl.pointer_type(gl.int32))
    async_load(ring, gl.multiple_of(words, [4, 4]), column < layout.columns)


@gluon.jit
def _fetch_weights(half: _Half, stage: gl.tensor, start: gl.tensor) -> None:
    layout: gl.constexpr = half.matrix.layout
    per_word: gl.constexpr = 16 // _run_words(layout)
    copy: gl.constexpr = _copy_layout(half.rings.words.shape[2], 4, gl.num_warps())
    word = (
        gl.multiple_of(start // per_word, 8)
        + gl.arange(0, half.rings.words.shape[2], gl.SliceLayout(0, copy))[None, :]
    )
    rows = address(half.matrix, "data", half.expert, _weight_rows(half, copy), 0)
    words = gl.multiple_of(rows.to(gl.pointer_type(gl.int32), bitcast=True), [16, 16]) + word
    async_load(half.rings.words.index(stage), words, word < layout.columns // per_word)
    if layout.scaled_before:
        _fetch_groups(half, half.rings.scales.index(stage), "scale", start)
    if half.matrix.zero_point is not None:
        _fetch_groups(half, half.rings.zeros.index(stage), "zero_point", start)


@gluon.jit
def _unstack(values: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """`[rows, 4, count]`, whose last dimension lies in registers, as `count` of `[rows, 4]`."""
    rows: gl.constexpr = values.shape[0]
    if count == 1:
        parts = (gl.convert_layout(values.reshape(rows, 4), _lanes(1, gl.num_warps()), True),)
    else:
        first, second = gl.split(values.reshape(rows, 4, 2, count // 2).permute(0, 1, 3, 2))
        parts = _unstack(first, count // 2) + _unstack(second, count // 2)
    return parts


@gluon.jit
def _read_groups(
    half: _Half,
    ring: gl.shared_memory_descriptor,
    part: gl.constexpr,
    start: gl.tensor,
) -> gl.tuple:
    """What `_fetch_groups` brought: for each 64 columns, the value of each lane's run."""
    blocks: gl.constexpr = ring.shape[1]
    lanes: gl.constexpr = _lanes(1, gl.num_warps())
    shared: gl.constexpr = gl.BlockedLayout(
        [1, 1, blocks], [8, 4, 1], [gl.num_warps(), 1, 1], [2, 1, 0]
    )
    words = ring.load(gl.SliceLayout(1, shared))[:, None, :].broadcast_to(ring.shape[0], 4, blocks)
    words, found = _unstack(words, blocks), ()
    rows = address(half.matrix, part, half.expert, _weight_rows(half, lanes), 0)
    dtype: gl.constexpr = rows.dtype.element_ty
    run = 16 * gl.arange(0, 4, gl.SliceLayout(0, lanes))[None, :]
    for block in gl.static_range(blocks):
        group = (gl.multiple_of(start, 64) + 64 * block + run).to(
            gl.uint32
        ) // half.matrix.layout.group_columns
        byte = (
            rows.to(gl.int64).to(gl.int32) + group.to(gl.int32) * (dtype.primitive_bitwidth // 8)
            & 3
        )
        bits = words[block] >> 8 * byte
        if dtype.primitive_bitwidth == 8:
            found += (bits.to(gl.uint8),)
        elif dtype.primitive_bitwidth == 16:
            found += (bits.to(gl.uint16).to(dtype, bitcast=True),)
        else:
            found += (bits.to(dtype, bitcast=True),)
    return found


@gluon.jit
def _read_weights(half: _Half, stage: gl.tensor, start: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """For each 64 columns of a stage: each lane's run of words, its scale and its zero point."""
    layout: gl.constexpr = half.matrix.layout
    size: gl.constexpr = _run_words(layout)
    rows: gl.constexpr = half.rings.words.shape[1]
    blocks: gl.constexpr = half.rings.scales.shape[2]
    words = half.rings.words.index(stage).load(_lanes(size, gl.num_warps()))
    words = _unstack(words.reshape(rows, blocks, 4, size).permute(0, 2, 1, 3), blocks * size)
    if layout.scaled_before:
        scales = _read_groups(half, half.rings.scales.index(stage), "scale", start)
    if half.matrix.zero_point is not None:
        zeros = _read_groups(half, half.rings.zeros.index(stage), "zero_point", start)
    runs = ()
    for block in gl.static_range(blocks):
        scale = widen_scale(scales[block], layout, dtype) if layout.scaled_before else 0
        zero = zeros[block].to(gl.int32) if half.matrix.zero_point is not None else 8
        runs += ((words[block * size : block * size + size], scale, zero),)
    return runs


@gluon.jit
def _decode(
    run: gl.tuple, index: gl.constexpr, layout: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    pair = decode_register(run[0], index, run[1], run[2], layout, dtype)
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16,) * 2, True, 1
    )
    return gl.join(low, high).to(dtype, bitcast=True)


@gluon.jit
def _multiply_stage(
    total: gl.tensor,
    halves: gl.tuple,
    x: gl.shared_memory_descriptor,
    stage: gl.tensor,
    start: gl.tensor,
    pending: gl.constexpr,
) -> gl.tensor:
    layout: gl.constexpr = halves[0].matrix.layout
    rows: gl.constexpr = total.shape[0]
    operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    upper = _read_weights(halves[0], stage, start, x.dtype)
    lower = _read_weights(halves[1], stage, start, x.dtype)
    x = x.permute((1, 0))
    for step in gl.static_range(4 * len(upper)):
        quarters = ()
        for index in gl.static_range(step % 4 * 2, step % 4 * 2 + 2):
            above = _decode(upper[step // 4], index, layout, x.dtype)
            quarters += (gl.join(above, _decode(lower[step // 4], index, layout, x.dtype)),)
        # This only names the registers as an operand; no data moves.
        weights = gl.join(quarters[0], quarters[1]).reshape(rows // 16, 8, 4, 2, 2, 2)
        weights = gl.convert_layout(
            weights.permute(0, 4, 1, 5, 2, 3).reshape(rows, 16), operand, True
        )
        total = hopper.warpgroup_mma(weights, x.slice(step * 16, 16), total, is_async=True)
        # Each WGMMA in flight holds the registers of its weights.
        total = hopper.warpgroup_mma_wait(3 if pending else 1, [total])
    if not pending:
        total = hopper.warpgroup_mma_wait(0, [total])
    return total


@gluon.jit
def _finish(values: gl.tensor, half: _Half, factor: gl.tensor) -> gl.tensor:
    row = _weight_rows(half, _lanes(2, gl.num_warps()))
    live = row >= 0
    scale = scale_after(half.matrix, half.expert, row, live, 0) * global_scale(
        half.matrix, half.expert
    )
    return add_bias(
        values * (scale * missing_factor(half.matrix.layout)) * factor,
        half.matrix,
        half.expert,
        row,
        live,
    )


@gluon.jit
def _store(out: gl.tensor, values: gl.tensor, half: _Half, count: gl.tensor) -> None:
    width: gl.constexpr = half.matrix.layout.rows
    values = values.to(out.dtype.element_ty).permute(1, 0)
    layout: gl.constexpr = _copy_layout(values.shape[1], 8, gl.num_warps())
    token = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = (
        gl.multiple_of(half.first, 32)
        + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    )
    live = (token < count) & (column < width)
    gl.store(out + (token * width + column), gl.convert_layout(values, layout), live)


@gluon.jit
def _run_tile(
    source: gl.tensor,
    projection: Projection,
    plan: Plan,
    out: gl.tensor,
    upper: _Half,
    lower: _Half,
    first: gl.tensor,
    count: gl.tensor,
    tokens: gl.constexpr,
    tile: gl.constexpr,
    pending: gl.constexpr,
) -> None:
    layout: gl.constexpr = projection.weights.layout
    columns: gl.constexpr = layout.columns
    steps: gl.constexpr = triton.cdiv(columns, tile.depth)
    stages: gl.constexpr = upper.rings.words.shape[0]
    # With WGMMAs pending, the stage just multiplied is still being read and cannot be refilled.
    ahead: gl.constexpr = min(steps, tile.stages - 1 if pending else tile.stages)
    up: gl.constexpr = projection.activation is not None
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    x = gl.allocate_shared_memory(source.dtype.element_ty, [stages, tokens, tile.depth], swizzled)

    for stage in gl.static_range(ahead):
        _fetch_weights(upper, stage, gl.to_tensor(stage * tile.depth))
        _fetch_weights(lower, stage, gl.to_tensor(stage * tile.depth))
    if not up:
        await_previous()  # the weights above started to move while the up projection drained
    copy: gl.constexpr = _copy_layout(tile.depth, 8, tile.warps)
    token = gl.arange(0, tokens, gl.SliceLayout(1, copy))[:, None]
    within = gl.arange(0, tile.depth, gl.SliceLayout(0, copy))[None, :]
    source += source_rows(projection, plan, first + token, token < count) * columns + within
    within = gl.where(token < count, within, columns)
    for stage in gl.static_range(ahead):
        live = gl.max_constancy(within < columns - stage * tile.depth, [1, 8])
        async_load(x.index(stage), source + stage * tile.depth, live)
        async_copy.commit_group()

    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tokens, 16])
    total = gl.full([tile.rows, tokens], 0.0, gl.float32, mma)
    stage, free = 0, ahead % stages
    for step in range(steps):
        async_copy.wait_group(ahead - 1)
        total = _multiply_stage(
            total, (upper, lower), x.index(stage), stage, step * tile.depth, pending
        )
        if ahead < steps:
            start = (step + ahead) * tile.depth
            _fetch_weights(upper, free, start)
            _fetch_weights(lower, free, start)
            live = gl.max_constancy(within < columns - start, [1, 8])
            async_load(x.index(free), source + start, live)
        async_copy.commit_group()
        stage = gl.where(stage == stages - 1, 0, stage + 1)
        free = gl.where(free == stages - 1, 0, free + 1)
    total = hopper.warpgroup_mma_wait(0, [total])
    async_copy.wait_group(0)
    # The stores below reuse this memory, which must stay reserved until the last copies land.
    x._keep_alive()
    for half in gl.static_range(2):
        (upper, lower)[half].rings.words._keep_alive()
        if layout.scaled_before:
            (upper, lower)[half].rings.scales._keep_alive()
        if projection.weights.zero_point is not None:
            (upper, lower)[half].rings.zeros._keep_alive()

    total = total.reshape(tile.rows // 16, 2, 8, tokens).permute(0, 2, 3, 1)
    above, below = gl.split(total.reshape(tile.rows // 2, tokens, 2))
    above = gl.convert_layout(above, _lanes(2, tile.warps), True)
    below = gl.convert_layout(below, _lanes(2, tile.warps), True)
    token = gl.arange(0, tokens, gl.SliceLayout(0, above.type.layout))[None, :]
    factor = input_weight(projection, plan, first + token, token < count)
    above, below = _finish(above, upper, factor), _finish(below, lower, factor)
    out += first.to(gl.int64) * layout.rows
    if projection.gated:
        below = gated(above, below, projection.activation)
    else:
        if up:
            above, below = curve(above, projection.activation), curve(below, projection.activation)
        _store(out, above, upper, count)
    _store(out, below, lower, count)


@gluon.jit
def _packed_gemm(
    source: gl.tensor,
    projection: Projection,
    plan: Plan,
    out: gl.tensor,
    tokens: gl.constexpr,
    tile: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    if projection.activation is not None:
        await_previous()
    expert, column, first, count = locate(plan, gl.program_id(0), column_tiles, tokens)
    up: gl.constexpr = projection.activation is not None
    if not up:
        if count == 0:
            await_previous()
    start = column * (tile.rows // 2 if projection.gated else tile.rows)
    second = start + (0 if projection.gated else tile.rows // 2)
    # Wide tiles leave WGMMAs pending from one stage to the next, at the cost of a stage.
    pending: gl.constexpr = tokens >= 64 and tile.stages > 2
    # An expert's last tile runs at the narrowest width that holds it.
    widths: gl.constexpr = 3 if tokens >= 64 else 2 if tokens >= 16 else 1
    for halvings in gl.static_range(widths):
        if (count <= tokens >> halvings) & (
            count > (tokens >> halvings + 1 if halvings + 1 < widths else 0)
        ):
            _run_tile(
                source,
                projection,
                plan,
                out,
                _Half(
                    projection.gate, expert, start, up, _open_rings(projection.gate.layout, tile)
                ),
                _Half(
                    projection.weights,
                    expert,
                    second,
                    up,
                    _open_rings(projection.gate.layout, tile),
                ),
                first,
                count,
                tokens >> halvings,
                tile,
                pending,
            )


def packed_gemm(
    source: torch.Tensor,
    projection: Projection,
    plan: Plan,
    out: torch.Tensor,
    tokens: int,
    tile: Tile,
) -> None:
    """A gated tile takes half of `tile.rows` from the gate."""
    columns = triton.cdiv(out.shape[1], tile.rows // 2 if projection.gated else tile.rows)
    _packed_gemm[(len(plan.tiles) // 4 * columns,)](
        source, projection, plan, out, tokens, tile, columns, num_warps=tile.warps, launch_pdl=True
    )
