"""The weight-only GEMM as W4A8, for Hopper: INT4 and MXFP4 weights on the FP8 tensor cores."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.triton.kernel import CallKind, gemm_module, shared_memory_fault, usual_block_m
from moekit.backends.triton.precision import is_coarse_fp8, weights_of
from moekit.backends.triton.variants import sm90
from moekit.backends.triton.variants.weight_only.dequantized import (
    WeightOnlyKernel,
    mainloop_of,
    pending_mmas,
    why_not_read,
)
from moekit.formats.format import Format
from moekit.formats.weights import format_of
from moekit.kernels.gemm.sm90.weight_only.mainloop import SPECIALIZED_BLOCK_N, Mainloop
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.gemm.projection import Projection
    from moekit.kernels.operands import MatrixLayout
    from moekit.kernels.prologue import Prologue

# For each `block_m`, the row counts that a tile is rounded up to.
_WIDTHS = {8: (8,), 16: (16,), 32: (16, 32), 64: (32, 64), 96: (64, 80, 96), 128: (32, 64, 128)}
_MOST_TILED = 64  # the `block_m` of the plain form, which has few registers
_STEP = 128  # columns


class W4A8Kernel(WeightOnlyKernel):
    name = "w4a8"
    choices: ClassVar = {
        "block_m": tuple(_WIDTHS),
        "block_n": (64, 128, SPECIALIZED_BLOCK_N),
        "block_k": (_STEP,),
        "num_stages": tuple(range(3, 7)),
        "num_warps": (4, 8),
        "stages_per_fetch": (2, 4),
        "max_registers": (0, 128),
    }

    def declines(self, call: CallKind) -> str | None:
        weights, named = weights_of(call.layer), call.layer.named_input_format
        suits = all(
            format and format.name in ("int4", "mxfp4") for format in map(format_of, weights)
        )
        if not (suits and is_coarse_fp8(named) and is_coarse_fp8(call.rows or named)):
            return "it needs INT4 or MXFP4 weights, and fp8-token, -tensor or -group128 by name"
        in_blocks = all(weight.shape[2] % 64 == 0 for weight in weights)
        # The weights never take the layer's dtype, so either 16-bit one will do.
        reasons = (
            sm90.why_unsuited(WeightOnlyKernel.name, call),
            None if in_blocks else "it needs sizes that are multiples of 64",
            *(why_not_read(weight, torch.bfloat16) for weight in weights),
        )
        return next(filter(None, reasons), None)

    def default(self, problem: Problem, tokens: int) -> KernelConfig:
        return self.first_config(problem, _block_m(problem, problem.load(tokens)))

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        block_ms = {_block_m(problem, share * problem.load(tokens)) for share in (0.7, 1)}
        if max(block_ms) > _MOST_TILED:
            block_ms |= {96, 128}
        return Candidates(sorted(block_ms), decisive=True)

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        def tile(block_n: int, stages: int, warps: int, fetch: int = 2, registers: int = 0) -> Tile:
            return Tile(block_n, _STEP, stages, warps, 1, fetch, registers)

        narrow, broad = tile(64, 4, 4, 4), tile(128, 3, 4)
        if block_m < 32:
            yield from (narrow, broad)
        elif block_m == 32:
            yield from (broad, narrow, tile(SPECIALIZED_BLOCK_N, 6, 8))
        else:
            most = {64: 6, 96: 5, 128: 4}[block_m]
            yield from (tile(SPECIALIZED_BLOCK_N, stages, 8) for stages in range(most, 3, -1))
            yield tile(128, 3, 8, registers=128)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        if tile.block_n < 16 * tile.num_warps:
            return f"block_n={tile.block_n} is too small for {tile.num_warps} warps"
        if tile.block_n != SPECIALIZED_BLOCK_N:
            too_wide = block_m > _MOST_TILED
            return f"block_m={block_m} needs block_n={SPECIALIZED_BLOCK_N}" if too_wide else None
        if (tile.num_warps, tile.stages_per_fetch, tile.max_registers) != (8, 2, 0):
            return f"({tile}) needs 8 warps, 2 stages a fetch and no limit on registers"
        if (rows := problem.size_k(not up)) < tile.block_n // 2:
            return f"half of ({tile}) is more than the weights' {rows} rows"
        # Each row has up to 32 bytes of scales and zero points, and half of the tile is staged.
        slot = tile.block_n * (_STEP + 32)
        needed = (tile.num_stages * _STEP + tile.block_n) * block_m + _slots(tile) * slot
        return shared_memory_fault(problem, tile, needed)

    def column_order(self, projection: "Projection") -> str:
        return gemm_module("sm90.to_fp8").column_order(projection.weights.layout.value)

    def unquantized_dtype(self, config: KernelConfig) -> torch.dtype:
        # In large batches, fp32 would add a twentieth to the time.
        return torch.bfloat16 if config.block_m > _MOST_TILED else torch.float32

    def prologue(
        self, pipeline: "Pipeline", x: torch.Tensor, format: Format | None
    ) -> "Prologue | None":
        assert format is not None
        return pipeline.quantizing_prologue(x, format, self.column_order(pipeline.up))

    def _signals_rows(self, block_m: int) -> bool:
        return False  # a launch that quantizes lies between the GEMMs

    def _mainloops(
        self, source: "MatrixLayout", projection: "Projection", block_m: int, tile: Tile
    ) -> tuple[Mainloop, Mainloop | None]:
        groups, folded = source.group_columns > 0, projection.weights.layout.value.element == "e2m1"

        def mainloop(tile: Tile, block_m: int, pending: int, folded: bool) -> Mainloop:
            loop = mainloop_of(projection, tile, _WIDTHS[block_m], pending)
            return dataclasses.replace(loop, in_fp8=True, token_groups=groups, folded=folded)

        pending = pending_mmas(tile) if folded and not groups and block_m >= 64 else 0
        loop = mainloop(tile, block_m, pending, folded)
        if loop.specialized:
            # Its rings run on from tile to tile. Its warpgroups launch with equal registers.
            loop = dataclasses.replace(
                loop, stages=tile.num_stages, slots=_slots(tile), max_registers=168
            )
        least = Tile(16 * tile.num_warps, _STEP, 1, tile.num_warps)
        return loop, mainloop(least, 16, 0, False) if folded else None


def _slots(tile: Tile) -> int:
    """Enough that the specialized form's producer waits only for stages."""
    return tile.num_stages // 2 + 1


def _block_m(problem: Problem, load: float) -> int:
    block_m = usual_block_m(load)
    if min(problem.hidden, problem.intermediate) < SPECIALIZED_BLOCK_N // 2:
        return min(block_m, _MOST_TILED)
    # Folding MXFP4's scales leaves too few registers for 128.
    return min(block_m, 96) if "mxfp4" in problem.format else block_m
