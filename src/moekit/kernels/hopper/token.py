"""A whole layer in two launches, for so few tokens that they rarely share an expert.

Time goes to latency here, so weights pass from global memory straight to registers, and nothing is
planned: each warp can work out its token's routing. The down kernel does that too, which lets it
fetch its first weights while the up kernel still runs.

Tensors are `[items, 32 lanes]`. An item is 64 bytes from each of 16 rows, eight upper and eight
lower: lane 4g + c holds the cth 16 bytes of both gth rows. Warps share a program's items. One
`mma.sync`, with the token in all its columns, does the dot products of four lanes at a time.
"""

from collections.abc import Hashable
from typing import Any

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, address, global_scale, scale_after
from moekit.kernels.hopper.registers import decode_register, missing_factor, pick_bytes, widen_scale
from moekit.kernels.operands import Layout, Matrix
from moekit.kernels.overlap import await_previous
from moekit.kernels.plan import Routes, local_expert
from moekit.kernels.projection import Projection
from moekit.kernels.router import Logits, choose
from moekit.kernels.tile import Tile


@gluon.constexpr_function
def _lane_columns(layout: Layout) -> int:
    return 32 if layout.nibbles else 8 if layout.element == "float" else 16


@gluon.constexpr_function
def _load_instruction(hints: str) -> str:
    clear = "".join(f"mov.b32 ${word}, 0;" for word in range(4))
    load = f"@p ld.global{hints}.v4.b32 {{$0, $1, $2, $3}}, [$4];"
    return f"{{ .reg .pred p; setp.ne.b32 p, $5, 0; {clear} {load} }}"


@gluon.jit
def _load_words(pointer: gl.tensor, live: gl.tensor, hints: gl.constexpr) -> gl.tuple:
    operands = [pointer.to(gl.int64), live.to(gl.int32)]
    return gl.inline_asm_elementwise(
        _load_instruction(hints), "=r,=r,=r,=r,l,r", operands, (gl.int32,) * 4, False, 1
    )


@gluon.constexpr_function
def _mma_instruction(dtype: gl.dtype) -> str:
    name = "bf16" if dtype == gl.bfloat16 else "f16"
    return (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )


@gluon.jit
def _from_lane(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    operands = [values.to(gl.int32, bitcast=True), lane]
    instruction: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    bits = gl.inline_asm_elementwise(instruction, "=r,r,r", operands, gl.int32, False, 1)
    return bits.to(values.dtype, bitcast=True)


@gluon.jit
def _indexes(tile: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = gl.BlockedLayout([tile.depth, 1], [1, 32], [tile.warps, 1], [1, 0])
    item = gl.arange(0, tile.depth * tile.warps, gl.SliceLayout(1, layout))[:, None]
    return item, gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _routing(
    logits: Logits, routes: Routes, token: gl.tensor, lane: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The token's local experts and weights, a slot in each lane."""
    top_k: gl.constexpr = routes.sizes.top_k
    if logits.raw is None:
        pair = token * top_k + lane
        ids = gl.load(routes.ids + pair, lane < top_k, -1, cache_modifier=".cg")
        weights = gl.load(routes.weights + pair, lane < top_k, 0.0, cache_modifier=".cg")
    else:
        layout: gl.constexpr = gl.BlockedLayout(
            [1] * 3, [1, 1, 32], [gl.num_warps(), 1, 1], [2, 1, 0]
        )
        parts: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, layout))
        lanes: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, layout))
        ids, weights = choose(
            logits,
            token,
            gl.arange(0, logits.contest.parts, parts)[None, :][:, :, None],
            gl.arange(0, logits.contest.lanes, lanes)[None, :][:, None, :],
            gl.arange(0, 32, lanes)[None, :][:, None, :],
            ".cg",
        )
        ids = gl.convert_layout(ids.reshape(1, 32), lane.type.layout)
        weights = gl.convert_layout(weights.reshape(1, 32), lane.type.layout)
    return local_expert(routes, ids, lane < top_k), weights.to(gl.float32)


@gluon.jit
def _fetch(matrix: Matrix, expert: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A lane's four words, the fp32 factor of their product, and its runs' scales and zero."""
    layout: gl.constexpr = matrix.layout
    live = (expert >= 0) & (row < layout.rows) & (column < layout.columns)
    expert = gl.maximum(expert, 0)
    source = address(matrix, "data", expert, row, column // 2 if layout.nibbles else column)
    words = _load_words(source, live, ".nc.L1::no_allocate.L2::128B")
    factor = scale_after(matrix, expert + row * 0, row, live, column) * global_scale(matrix, expert)
    scales, zero = (0, 0), 8
    if layout.scaled_before:
        group = column // layout.group_columns
        source = address(matrix, "scale", expert, row, group)
        first = gl.load(source, live, 0)
        second = (
            gl.load(source + layout.scale_strides[2], live, 0)
            if layout.group_columns == 16
            else first
        )
        scales = (first, second)
        if matrix.zero_point is not None:
            zero = gl.load(address(matrix, "zero_point", expert, row, group), live, 0)
    return words, factor, scales, zero


@gluon.jit
def _registers(fetched: gl.tuple, layout: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    words, _, scales, zero = fetched
    registers = words
    if layout.element != "float":
        registers = ()
        for run in gl.static_range(2 if layout.nibbles else 1):
            scale = widen_scale(scales[run], layout, dtype) if layout.scaled_before else 0
            for index in gl.static_range(8):
                registers += (
                    decode_register(
                        words[2 * run :], index, scale, zero.to(gl.int32), layout, dtype
                    ),
                )
    return registers


@gluon.jit
def _dots(
    fetched: gl.tuple, x: gl.tensor, live: gl.tensor, layout: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The items' upper and lower rows times `x`, which points at each lane's first column."""
    dtype: gl.constexpr = x.dtype.element_ty
    values = ()
    for eight in gl.static_range(_lane_columns(layout) // 8):
        words = _load_words(x + 8 * eight, live, "")
        if layout.element == "float":
            values += words
        else:
            for j in gl.static_range(4):
                values += (pick_bytes(words[j // 2], words[j // 2 + 2], 0x5410 + j % 2 * 0x2222),)
    upper, lower = _registers(fetched[0], layout, dtype), _registers(fetched[1], layout, dtype)
    sums = (gl.full_like(upper[0], 0.0, dtype=gl.float32),) * 4
    for i in gl.static_range(0, len(values), 2):
        operands = (upper[i], lower[i], upper[i + 1], lower[i + 1], values[i], values[i + 1]) + sums
        sums = gl.inline_asm_elementwise(
            _mma_instruction(dtype),
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            operands,
            (gl.float32,) * 4,
            False,
            1,
        )
    return sums[0] * fetched[0][1], sums[2] * fetched[1][1]


@gluon.jit
def _token_up(
    x: gl.tensor,
    logits: Logits,
    routes: Routes,
    projection: Projection,
    hidden: gl.tensor,
    weighted: gl.constexpr,
    tile: gl.constexpr,
) -> None:
    """Eight channels of one route, gate above and up below, or 16 where there is no gate."""
    layout: gl.constexpr = projection.weights.layout
    span: gl.constexpr = _lane_columns(layout)
    item, lane = _indexes(tile)
    pair, token = gl.program_id(0), gl.program_id(0) // projection.top_k
    upper_row = gl.program_id(1) * (8 if projection.gated else 16) + lane // 4
    lower_row = upper_row + (0 if projection.gated else 8)
    await_previous()
    experts, shares = _routing(logits, routes, token, lane)
    slot = gl.full_like(lane, 0) + pair % projection.top_k
    expert = _from_lane(experts, slot)

    column = (item * 4 + lane % 4) * span
    stride: gl.constexpr = item.shape[0] * 4 * span
    x += token.to(gl.int64) * layout.columns
    upper = gl.full_like(column, 0.0, dtype=gl.float32)
    lower = upper
    fetched = (
        _fetch(projection.gate, expert, upper_row, column),
        _fetch(projection.weights, expert, lower_row, column),
    )
    for _ in range(triton.cdiv(layout.columns, stride) - 1):
        ahead = column + stride
        following = (
            _fetch(projection.gate, expert, upper_row, ahead),
            _fetch(projection.weights, expert, lower_row, ahead),
        )
        sums = _dots(fetched, x + column, column < layout.columns, layout)
        upper, lower, fetched, column = upper + sums[0], lower + sums[1], following, ahead
    sums = _dots(fetched, x + column, column < layout.columns, layout)

    factor = missing_factor(layout)
    if weighted:
        factor *= _from_lane(shares, slot)
    upper, lower = gl.split(gl.sum(gl.join(upper + sums[0], lower + sums[1]), 0))
    upper = gl.convert_layout(upper.reshape(1, 32), lane.type.layout) * factor
    lower = gl.convert_layout(lower.reshape(1, 32), lane.type.layout) * factor
    upper = add_bias(upper, projection.gate, expert, upper_row, expert >= 0)
    lower = add_bias(lower, projection.weights, expert, lower_row, expert >= 0)
    hidden += pair.to(gl.int64) * layout.rows
    if projection.gated:
        lower = gated(upper, lower, projection.activation)
    else:
        upper, lower = curve(upper, projection.activation), curve(lower, projection.activation)
        gl.store(hidden + upper_row, upper, (lane % 4 == 0) & (upper_row < layout.rows))
    gl.store(hidden + lower_row, lower, (lane % 4 == 0) & (lower_row < layout.rows))


@gluon.jit
def _down_items(
    item: gl.tensor, lane: gl.tensor, experts: gl.tensor, layout: gl.constexpr, top_k: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Items run through one slot's columns, then the next's: their slots, experts and columns."""
    steps: gl.constexpr = triton.cdiv(layout.columns, 4 * _lane_columns(layout))
    slot = item // steps + lane * 0
    expert = gl.where(slot < top_k, _from_lane(experts, slot), -1)
    return slot, expert, (item % steps * 4 + lane % 4) * _lane_columns(layout)


@gluon.jit
def _down_sums(
    fetched: gl.tuple,
    items: gl.tuple,
    shares: gl.tensor,
    hidden: gl.tensor,
    weights: Matrix,
    row: gl.tensor,
) -> gl.tensor:
    layout: gl.constexpr = weights.layout
    slot, expert, column = items
    live = (expert >= 0) & (column < layout.columns)
    upper, lower = _dots(fetched, hidden + slot * layout.columns + column, live, layout)
    first = live & (column == 0)
    upper = add_bias(upper * missing_factor(layout), weights, expert, row, first)
    lower = add_bias(lower * missing_factor(layout), weights, expert, row + 8, first)
    share = gl.where(expert >= 0, _from_lane(shares, slot), 0.0)
    return gl.join(upper * share, lower * share)


@gluon.jit
def _token_down(
    hidden: gl.tensor,
    logits: Logits,
    routes: Routes,
    weights: Matrix,
    out: gl.tensor,
    weighted: gl.constexpr,
    tile: gl.constexpr,
) -> None:
    """16 outputs of one token, summed over its routes."""
    layout: gl.constexpr = weights.layout
    top_k: gl.constexpr = routes.sizes.top_k
    count: gl.constexpr = top_k * triton.cdiv(layout.columns, 4 * _lane_columns(layout))
    item, lane = _indexes(tile)
    token, row = gl.program_id(0), gl.program_id(1) * 16 + lane // 4
    experts, shares = _routing(logits, routes, token, lane)
    if not weighted:
        shares = gl.full_like(shares, 1.0)
    hidden += token.to(gl.int64) * (top_k * layout.columns)

    items = _down_items(item, lane, experts, layout, top_k)
    fetched = (
        _fetch(weights, items[1], row, items[2]),
        _fetch(weights, items[1], row + 8, items[2]),
    )
    await_previous()
    total = gl.full_like(items[0], 0.0, dtype=gl.float32)
    total = gl.join(total, total)
    for first in range(item.shape[0], count, item.shape[0]):
        ahead = _down_items(first + item, lane, experts, layout, top_k)
        following = (
            _fetch(weights, ahead[1], row, ahead[2]),
            _fetch(weights, ahead[1], row + 8, ahead[2]),
        )
        total += _down_sums(fetched, items, shares, hidden, weights, row)
        fetched, items = following, ahead
    total += _down_sums(fetched, items, shares, hidden, weights, row)

    halves = gl.split(gl.sum(total, 0))
    out += token.to(gl.int64) * layout.rows
    for half in gl.static_range(2):
        values = gl.convert_layout(halves[half].reshape(1, 32), lane.type.layout)
        gl.store(out + row + 8 * half, values, (lane % 4 == 0) & (row + 8 * half < layout.rows))


class TokenLayer:
    """One layer's two launches. A tile's `depth` is the items that a warp holds at once."""

    def __init__(self, up: Projection, down: Matrix, *, weight_on_input: bool) -> None:
        self.up, self.down, self.weight_on_input = up, down, weight_on_input
        self._compiled: dict[Hashable, Any] = {}

    def run(
        self, x: torch.Tensor, logits: Logits, routes: Routes, up_tile: Tile, down_tile: Tile
    ) -> torch.Tensor:
        """From `logits`, or else from `routes`. Every tensor is `dense`."""
        (tokens, width), channels = x.shape, self.down.layout.value.columns
        pairs = tokens * self.up.top_k.value
        hidden, out = x.new_empty(pairs, channels), torch.empty_like(x)
        up_grid = (pairs, -(-channels // (8 if self.up.gated else 16)), 1)
        up = (x, logits, routes, self.up, hidden, self.weight_on_input, up_tile)
        down_grid = (tokens, -(-width // 16), 1)
        down = (hidden, logits, routes, self.down, out, not self.weight_on_input, down_tile)

        # Triton's own look-up takes longer than these kernels run. A contest is never freed.
        varying = (x, logits.raw, logits.bias, logits.ids, routes.ids, routes.weights)
        dtypes = [None if tensor is None else tensor.dtype for tensor in varying]
        key = (id(logits.contest), up_tile, down_tile, *dtypes)
        if compiled := self._compiled.get(key):
            compiled[0][up_grid](*up)
            compiled[1][down_grid](*down)
        else:
            self._compiled[key] = (
                _token_up[up_grid](*up, **_launch_options(up_tile)),
                _token_down[down_grid](*down, **_launch_options(down_tile)),
            )
        return out


def _launch_options(tile: Tile) -> dict[str, int]:
    # With no limit of its own, ptxas saves registers by making the loads wait for each other.
    registers = min(2048 // tile.warps, 48 + 32 * tile.depth, 255)
    return {"num_warps": tile.warps, "maxnreg": registers, "launch_pdl": True}
