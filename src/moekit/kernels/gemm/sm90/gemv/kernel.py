"""A whole layer in two launches, for so few tokens that they rarely share an expert.

Time goes to latency here, so weights pass from global memory straight to registers, and nothing is
permuted: each program can work out its token's routing. The down kernel does that too, which lets
it fetch its first weights while the up kernel still runs.

Tensors are `[blocks of rows, items, lanes]`: see `fragments`. The warps of a block share its items.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import global_scale, load_bias
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.dequantize import missing_factor
from moekit.kernels.gemm.sm90.gemv.activations import (
    in_order,
    load_placed,
    load_staged,
    load_tokens,
    padded_columns,
    place_of,
    stage,
)
from moekit.kernels.gemm.sm90.gemv.fragments import (
    fetch,
    from_lane,
    lane_columns,
    multiply,
    reduce_rows,
)
from moekit.kernels.gemm.tile import GemvTile
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait
from moekit.kernels.permutation import Routes, local_expert
from moekit.kernels.topk import Logits, choose
from moekit.kernels.triton_compat import reinterpret


@gluon.jit
def _indexes(tile: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    sharing: gl.constexpr = tile.num_warps // tile.warps_n
    layout: gl.constexpr = gl.BlockedLayout(
        [tile.blocks_per_warp, tile.unroll_k, 1], [1, 1, 32], [tile.warps_n, sharing, 1], [2, 1, 0]
    )
    block = gl.arange(
        0, tile.warps_n * tile.blocks_per_warp, gl.SliceLayout(1, gl.SliceLayout(2, layout))
    )
    item = gl.arange(0, tile.unroll_k * sharing, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    lane = gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    return block[:, None][:, :, None], item[None, :][:, :, None], lane[None, :][:, None, :]


@gluon.jit
def _from_warp(values: gl.tensor, warp: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One warp's lanes, in all of them."""
    rows = values.broadcast_to(gl.num_warps(), 1, 32).reshape(gl.num_warps() * 32)
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffer = gl.allocate_shared_memory(rows.dtype, rows.shape, flat, rows)
    row = reinterpret(buffer, [gl.num_warps(), 32], flat).index(warp)
    return row.load(gl.SliceLayout(0, gl.SliceLayout(1, like.type.layout)))[None, :][:, None, :]


@gluon.jit
def _choose(
    logits: Logits, token: gl.tensor, ranks: gl.tensor, like: gl.tensor, weighted: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """One warp chooses for all, as thousands that did the same would wait for each other."""
    warps: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1] * 3, [1, 1, 32], [warps, 1, 1], [2, 1, 0])
    lanes: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, layout))
    part = gl.arange(0, logits.topk.parts, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    lane = gl.arange(0, logits.topk.lanes, lanes)[None, :][:, None, :]
    slot = gl.arange(0, 32, lanes)[None, :][:, None, :]
    ids, weights = slot * 0, gl.full_like(slot, 0.0, dtype=gl.float32)
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)
    warp = from_lane(thread >> 5, 0)  # which tells ptxas that all lanes take the same branch
    # Programs take turns, which spreads the work over an SM's four schedulers.
    chooser = gl.program_id(1) % warps
    if warp == chooser:
        ids, weights = choose(logits, token, part[None, :][:, :, None], lane, slot, ranks, ".cg")
    ids = _from_warp(ids, chooser, like)
    return ids, _from_warp(weights, chooser, like) if weighted else gl.full_like(ids, 1)


@gluon.jit
def _routing(
    logits: Logits,
    routes: Routes,
    token: gl.tensor,
    lane: gl.tensor,
    ranks: gl.tensor,
    weighted: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The token's local experts, and their weights or else ones, a slot in each lane."""
    top_k: gl.constexpr = routes.sizes.top_k
    if logits.raw is None:
        route = token * top_k + lane
        ids = gl.load(routes.ids + route, lane < top_k, -1, cache_modifier=".cg")
        weights = gl.full_like(ids, 1)
        if weighted:
            weights = gl.load(routes.weights + route, lane < top_k, 0.0, cache_modifier=".cg")
    else:
        ids, weights = _choose(logits, token, ranks, lane, weighted)
    return local_expert(routes, ids, lane < top_k), weights.to(gl.float32)


@gluon.jit
def _fetch_both(
    upper: Matrix, lower: Matrix, expert: gl.tensor, rows: gl.tuple, column: gl.tensor
) -> gl.tuple:
    live, expert = expert >= 0, gl.maximum(expert, 0)
    last: gl.constexpr = upper.layout.rows - 1
    return (
        fetch(upper, expert, gl.minimum(rows[0], last), column, live),
        fetch(lower, expert, gl.minimum(rows[1], last), column, live),
    )


@gluon.jit
def _last_terms(matrix: Matrix, expert: gl.tensor, row: gl.tensor, biased: gl.tensor) -> gl.tuple:
    """The global scale and the bias. Load them with the weights, to hide their latency."""
    overall = global_scale(matrix, gl.maximum(expert, 0))
    return overall, load_bias(matrix, expert, row, biased & (expert >= 0))


@gluon.jit
def _finish(values: gl.tensor, matrix: Matrix, expert: gl.tensor, terms: gl.tuple) -> gl.tensor:
    values *= terms[0] * missing_factor(matrix.layout)
    if matrix.bias is not None:
        values += terms[1].to(gl.float32)
    return gl.where(expert >= 0, values, 0.0)


@gluon.jit(do_not_specialize=["down_width"])
def _gemv_up(
    x: gl.tensor,
    logits: Logits,
    routes: Routes,
    projection: Projection,
    hidden: gl.tensor,
    weighted: gl.constexpr,
    tile: gl.constexpr,
    down_layout: gl.constexpr,
    down_width: gl.tensor,
) -> None:
    """Channels of one route: gate above and up below, or twice as many where there is no gate."""
    layout: gl.constexpr = projection.weights.layout
    width: gl.constexpr = 64 // tile.block_n
    step: gl.constexpr = tile.block_n // 2 if projection.gated else tile.block_n
    block, item, lane = _indexes(tile)
    route = gl.program_id(0)
    token, slot = route // projection.top_k, route % projection.top_k
    upper_row = (gl.program_id(1) * block.shape[0] + block) * step + lane // width
    rows = (upper_row, upper_row + (step - tile.block_n // 2))
    pdl_wait()
    # The first slots know their expert soonest, and keep memory busy while the others still choose.
    experts, shares = _routing(
        logits, routes, token, lane, projection.top_k if weighted else slot + 1, weighted
    )
    expert = from_lane(experts, lane * 0 + slot)

    column = (item * width + lane % width) * lane_columns(layout)
    stride: gl.constexpr = item.shape[1] * width * lane_columns(layout)
    upper = gl.full_like(column + block, 0.0, dtype=gl.float32)
    lower = upper
    fetched = _fetch_both(projection.gate, projection.weights, expert, rows, column)
    upper_terms = _last_terms(projection.gate, expert, rows[0], lane >= 0)
    lower_terms = _last_terms(projection.weights, expert, rows[1], lane >= 0)
    x += token.to(gl.int64) * layout.columns
    staging: gl.constexpr = tile.num_stages > 1
    if staging:
        staged = stage(x, layout, item.shape[1], width)
    else:
        words = load_tokens(x, column, layout)
    for stop in range(stride, layout.columns + stride, stride):
        weights = fetched
        if not staging:
            registers = in_order(words, layout)
        if stop < layout.columns:
            fetched = _fetch_both(projection.gate, projection.weights, expert, rows, stop + column)
            if not staging:
                words = load_tokens(x, stop + column, layout)
        if staging:
            registers = load_staged(staged, stop // stride - 1, column, layout, tile)
        accs = multiply(weights, registers, lane, layout, x.dtype.element_ty)
        upper, lower = upper + accs[0], lower + accs[1]

    upper, lower = reduce_rows(upper, lower, lane, width)
    if weighted:
        share = from_lane(shares, lane * 0 + slot)
        upper, lower = upper * share, lower * share
    upper = _finish(upper, projection.gate, expert, upper_terms)
    lower = _finish(lower, projection.weights, expert, lower_terms)
    hidden += route.to(gl.int64) * padded_columns(down_layout)
    if projection.gated:
        lower = gated(upper, lower, projection.activation)
    else:
        upper, lower = curve(upper, projection.activation), curve(lower, projection.activation)
        place = place_of(rows[0], down_layout, down_width)
        gl.store(hidden + place, upper, (lane % width == 0) & (rows[0] < layout.rows))
    place = place_of(rows[1], down_layout, down_width)
    gl.store(hidden + place, lower, (lane % width == 0) & (rows[1] < layout.rows))


@gluon.jit
def _down_items(
    item: gl.tensor,
    lane: gl.tensor,
    experts: gl.tensor,
    layout: gl.constexpr,
    top_k: gl.constexpr,
    width: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Items run through one slot's columns, then the next's: their slots, experts and columns."""
    steps: gl.constexpr = triton.cdiv(layout.columns, width * lane_columns(layout))
    slot = (item.to(gl.uint32) // steps).to(gl.int32) + lane * 0
    expert = gl.where(slot < top_k, from_lane(experts, slot), -1)
    return slot, expert, ((item - slot * steps) * width + lane % width) * lane_columns(layout)


@gluon.jit
def _fetch_down(weights: Matrix, rows: gl.tuple, items: gl.tuple) -> gl.tuple:
    _, expert, column = items
    fetched = _fetch_both(weights, weights, expert, rows, column)
    biased = column < 4 * lane_columns(weights.layout)  # the lanes of a row's first MMA
    upper = _last_terms(weights, expert, rows[0], biased)
    return fetched, (upper, _last_terms(weights, expert, rows[1], biased))


@gluon.jit
def _load_hidden(
    hidden: gl.tensor, items: gl.tuple, layout: gl.constexpr, width: gl.constexpr
) -> gl.tuple:
    slot, expert, column = items
    hidden += slot * padded_columns(layout)
    return load_placed(hidden, column, expert >= 0, layout, width)


@gluon.jit
def _gemv_down(
    hidden: gl.tensor,
    logits: Logits,
    routes: Routes,
    weights: Matrix,
    out: gl.tensor,
    weighted: gl.constexpr,
    tile: gl.constexpr,
) -> None:
    """Outputs of one token, summed over its routes."""
    layout: gl.constexpr = weights.layout
    top_k: gl.constexpr = routes.sizes.top_k
    width: gl.constexpr = 64 // tile.block_n
    count: gl.constexpr = top_k * triton.cdiv(layout.columns, width * lane_columns(layout))
    block, item, lane = _indexes(tile)
    token = gl.program_id(0)
    row = (gl.program_id(1) * block.shape[0] + block) * tile.block_n + lane // width
    rows = (row, row + tile.block_n // 2)
    experts, shares = _routing(logits, routes, token, lane, top_k, weighted)
    hidden += token.to(gl.int64) * (top_k * padded_columns(layout))

    items = _down_items(item, lane, experts, layout, top_k, width)
    fetched, terms = _fetch_down(weights, rows, items)
    upper = gl.full_like(items[0] + block, 0.0, dtype=gl.float32)
    lower = upper
    words = (items[0],) * (lane_columns(layout) // 2)  # a stand-in, until the up kernel is done
    size: gl.constexpr = item.shape[1]
    for stop in range(size, count + size, size):
        current, last = fetched, terms
        slot, expert, column = items
        if stop < count:
            items = _down_items(stop + item, lane, experts, layout, top_k, width)
            fetched, terms = _fetch_down(weights, rows, items)
        if stop == size:
            pdl_wait()
        if tile.num_stages == 1 or stop == size:
            words = _load_hidden(hidden, (slot, expert, column), layout, width)
        registers = words
        if tile.num_stages > 1 and stop < count:
            words = _load_hidden(hidden, items, layout, width)
        accs = multiply(current, registers, lane, layout, hidden.dtype.element_ty)
        share = gl.where(expert >= 0, from_lane(shares, slot), 0.0)
        upper += share * _finish(accs[0], weights, expert, last[0])
        lower += share * _finish(accs[1], weights, expert, last[1])

    totals = reduce_rows(upper, lower, lane, width)
    out += token.to(gl.int64) * layout.rows
    for half in gl.static_range(2):
        gl.store(out + rows[half], totals[half], (lane % width == 0) & (rows[half] < layout.rows))


class GemvLayer:
    """One layer's two launches."""

    def __init__(
        self,
        up: Projection,
        down: Matrix,
        up_tile: GemvTile,
        down_tile: GemvTile,
        *,
        weight_on_input: bool,
    ) -> None:
        self.up, self.down, self.weight_on_input = up, down, weight_on_input
        self.up_tile, self.down_tile = up_tile, down_tile
        layout, outputs = down.layout.value, _rows(up_tile) // (2 if up.gated else 1)
        self._padded = padded_columns(layout)
        # The up kernel stores its output in the order that the down kernel's lanes read.
        self._order = (down.layout, 64 // down_tile.block_n)
        self._programs = (-(-layout.columns // outputs), -(-layout.rows // _rows(down_tile)))
        self._options = (_options(up_tile), _options(down_tile))

    def run(
        self, launcher: Launcher, x: torch.Tensor, logits: Logits, routes: Routes
    ) -> torch.Tensor:
        """From `logits`, or else from `routes`. Every tensor is `dense`."""
        tokens, programs, options = x.shape[0], self._programs, self._options
        num_routes = tokens * self.up.top_k.value
        hidden, out = x.new_empty(num_routes, self._padded), torch.empty_like(x)
        # Weights that it does not use would make a variant of it for each of their types.
        first = routes if self.weight_on_input else Routes(routes.ids, None, *routes[2:])
        up = (x, logits, first, self.up, hidden, self.weight_on_input, self.up_tile, *self._order)
        launcher.start(_gemv_up, (num_routes, programs[0]), *up, **options[0])
        down = (hidden, logits, routes, self.down, out, not self.weight_on_input, self.down_tile)
        launcher.start(_gemv_down, (tokens, programs[1]), *down, **options[1])
        return out


def _rows(tile: GemvTile) -> int:
    return tile.warps_n * tile.blocks_per_warp * tile.block_n


def _options(tile: GemvTile) -> dict[str, int | None]:
    return {"num_warps": tile.num_warps, "maxnreg": tile.max_registers or None, "launch_pdl": True}
