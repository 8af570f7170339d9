"""The GEMV for Hopper: a token or a few, with the whole layer in two launches."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.interface import Description
from moekit.backends.triton.availability import HOPPER
from moekit.backends.triton.kernel import CallKind, UnpermutedKernel, is_sparse, power_above
from moekit.backends.triton.precision import weight_bits, weights_of
from moekit.backends.triton.variants import sm90
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.kernels.gemm.tile import GemvTile
from moekit.tuning.records import KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.permutation import Routes
    from moekit.kernels.topk import Logits

_LANES = 32
_MOST_STAGED = 16384  # columns of a token in shared memory
_TRIED_BOTH_WAYS = 6  # tiles, with one stage and with two
# From this many steps along K of `down`, a second warp pays however many blocks there are.
_LONG_K = 32
# From this many steps for each of four warps, more warps pay where blocks are few.
_MANY_STEPS = 6
# A permutation and a combine take about as long as reading this many bytes.
_GROUPING_BYTES = 32 << 20
# By the weights' bits: the time of a byte, where a grouped GEMM's is 1.
_BYTE_COST = {4: 1.25, 8: 1.05, 16: 1.0}
# Each program repeats a fused top-k, which compares every expert for each slot. Beyond this many
# comparisons a launch of its own is faster. 4-bit weights leave fewer cycles to spare.
_MOST_COMPARED = {4: 2048, 8: 5120, 16: 5120}


class GemvKernel(UnpermutedKernel):
    name = "gemv"
    has_run_on = HOPPER
    tile_type = GemvTile
    choices: ClassVar = {
        "block_m": (1,),
        "block_n": (2, 4, 8, 16),
        "unroll_k": (1, 2, 4),
        "num_stages": (1, 2),
        "num_warps": (1, 2, 4, 8, 16),
        "warps_n": (1, 2, 4, 8, 16),
        "blocks_per_warp": (1, 2, 4),
        "max_registers": (0, 64, 80, 96, 128),
    }

    def declines(self, call: CallKind) -> str | None:
        reasons = (
            sm90.why_unsuited(self.name, call),
            sm90.why_not_16_bit_inputs(call),
            f"it takes a top_k of up to {_LANES}" if call.top_k > _LANES else None,
            *(_why_not_read(weight, call.dtype) for weight in weights_of(call.layer)),
        )
        return next(filter(None, reasons), None)

    def default(self, problem: Problem, tokens: int) -> KernelConfig | None:
        wins = tokens <= 8 and is_sparse(problem, tokens) and _beats_grouping(problem, tokens)
        return self.first_config(problem, 1) if tokens == 1 or wins else None

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[GemvTile]:
        tiles = list(dict.fromkeys(_shapes(problem, up)))
        # Only quantized weights meet more of a token than L1 can supply. An unrolled tile has no
        # registers to spare for the next step's rows.
        twice = [problem.weight_bits < 16 if up else tile.unroll_k == 1 for tile in tiles]
        for tile, second in zip(tiles, twice, strict=True):
            yield dataclasses.replace(tile, num_stages=1 + second)
        for tile, second in zip(tiles[:_TRIED_BOTH_WAYS], twice, strict=False):
            yield dataclasses.replace(tile, num_stages=2 - second)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        if up and tile.num_stages > 1 and problem.hidden > _MOST_STAGED:
            return f"({tile}) stages its token, which can have up to {_MOST_STAGED} columns"
        return f"({tile}) has more blocks than warps" if tile.warps_n > tile.num_warps else None

    def routes_itself(self, layer: Description, top_k: int) -> bool:
        compared = top_k * power_above(layer.global_experts)
        return compared <= _MOST_COMPARED[weight_bits(layer.up)]

    def launch(
        self,
        launcher: "Launcher",
        pipeline: "Pipeline",
        x: torch.Tensor,
        routing: "tuple[Logits, Routes]",
        config: KernelConfig,
    ) -> torch.Tensor:
        layer = launcher.keep(
            lambda: sm90.device_code(self.name).GemvLayer(
                *(pipeline.up, pipeline.down.weights, config.up, config.down),
                weight_on_input=pipeline.layer.weight_on_input,
            )
        )
        return layer.run(launcher, x, *routing)


def _beats_grouping(problem: Problem, tokens: int) -> bool:
    """It saves launches, but reads and dequantizes an expert again for each route."""
    reached = problem.experts * (1 - (1 - problem.load(1)) ** tokens)
    extra = tokens * problem.top_k * _BYTE_COST[problem.weight_bits] - reached
    weights = (3 if problem.gated else 2) * problem.hidden * problem.intermediate
    return extra * weights * problem.weight_bits / 8 <= _GROUPING_BYTES


def _why_not_read(weight: Weight, dtype: torch.dtype) -> str | None:
    if not isinstance(weight, QuantizedWeight):
        return None
    format = weight.format
    if format.name.startswith("fp8") and format.group[1] == 32:
        return "four lanes' 64 bytes share an accumulator, so FP8 blocks must be at least 64 wide"
    if format.name == "nvfp4" and not sm90.in_words(weight.scale, 2):
        return "it needs NVFP4 scales in aligned pairs"
    return sm90.why_not_dequantized(weight, dtype)


def _shapes(problem: Problem, up: bool) -> Iterator[GemvTile]:
    def tile(rows: int, unroll: int, split: int = 1, warps: int = 4, blocks: int = 1) -> GemvTile:
        outputs = problem.top_k * problem.intermediate if up else problem.hidden
        row_blocks = outputs * (2 if up and problem.gated else 1) / (rows * blocks)
        items = -(-size * rows // 1024) * (1 if up else problem.top_k)
        # Warps split K until there are enough of them to keep memory busy.
        wanted = (9 if up else 13) * problem.gpu.num_sms
        most = 8 if items >= 4 * _MANY_STEPS * unroll else 4
        warps_k = min(most, power_above(wanted / row_blocks), power_above(items / unroll))
        if not up and items >= _LONG_K * unroll:
            warps_k = max(2, warps_k)
        warps = max(warps, warps_k * split)
        return GemvTile(rows, unroll, 1, warps, warps // (warps_k * split), blocks)

    size, nibbles = problem.size_k(up) * problem.weight_bits // 8, problem.weight_bits == 4
    # The longest runs of a row that leave few lanes idle. Longer ones load more of the token.
    choices = (2, 4, 8) if up and not nibbles else (4, 8)
    rows = next((rows for rows in choices if -size % (1024 // rows) <= size / 8), 16)
    # A program has whole rows, and every SM needs one.
    while not up and rows > 4 and problem.hidden < rows * problem.gpu.num_sms:
        rows //= 2
    unroll = 1 if nibbles else 2
    yield from (tile(rows, unroll), tile(rows, unroll, 2), tile(rows, unroll, warps=8))
    yield from (tile(2 * rows, unroll), tile(2 * rows, 3 - unroll), tile(rows, 2 * unroll))
    yield GemvTile(16, 1 if up else 2, 1, 4 if up else 8)
    if up:
        yield from (GemvTile(8, 2, 1, 4, 4), GemvTile(2, 1, 1, 4, 2))
    else:
        yield from (GemvTile(8, 2, 1, 4), GemvTile(4, 1, 1, 4))
    yield from (tile(rows, 1), tile(rows, 1, 2), tile(2 * rows, unroll, 2))
    yield from (tile(rows, 1, blocks=2), tile(rows, 1, 2, blocks=2), tile(2 * rows, 1, blocks=2))
    yield tile(max(2, rows // 2), 1, 2, blocks=2) if nibbles else tile(rows, 1, blocks=4)
    # ptxas can take too many registers for one wave, or too few to keep loads in flight.
    for one in (tile(rows, 1, blocks=2),) if nibbles else (tile(rows, 2), tile(rows, 2, 2)):
        yield dataclasses.replace(one, max_registers=80 if problem.weight_bits == 16 else 96)
