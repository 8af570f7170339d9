"""The persistent GEMM for Hopper: many tokens, as W16A16 or W8A8."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.triton.availability import HOPPER
from moekit.backends.triton.kernel import CallKind, GemmCall, GroupedKernel, shared_memory_fault
from moekit.backends.triton.precision import (
    GROUP128,
    TENSOR,
    compute_bound_formats,
    is_coarse_fp8,
    multiplies_fp8,
    weights_of,
)
from moekit.backends.triton.variants import sm90
from moekit.formats.format import Format
from moekit.formats.weights import format_of
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.prologue import Prologue


class PersistentKernel(GroupedKernel):
    name = "persistent"
    has_run_on = HOPPER
    first_row = 64  # which keeps the coordinates of its ragged TMA maps from going negative
    choices: ClassVar = {
        "block_m": (128, 192),
        "block_n": (256,),
        "block_k": (128,),
        "num_stages": (3, 4),
        "num_warps": (4,),
        "stages_per_fetch": (1, 2),
        "l2_hints": (0, 1, 2),
    }

    def declines(self, call: CallKind) -> str | None:
        if reason := sm90.why_unsuited(self.name, call):
            return reason
        layer = call.layer
        tokens, hidden = compute_bound_formats(layer, call.gpu, call.dtype)
        tokens = call.rows or tokens
        if all(format_of(weight) is None for weight in weights_of(layer)):
            suits = tokens is None and hidden is None
        else:
            # A tile sees 128 of a row's activations, so it cannot find a scale that spans more.
            fused = hidden == GROUP128 or (hidden == TENSOR and layer.down_input_scale is not None)
            suits = multiplies_fp8(layer) and is_coarse_fp8(tokens) and fused
        return None if suits else "it needs both operands in 16 bits, or both in FP8"

    def default(self, problem: Problem, tokens: int) -> KernelConfig | None:
        load = problem.load(tokens)
        if load <= 24:
            return None
        if load > 128:
            return self.first_config(problem, 128 if problem.scales_along_k else 192)
        config = self.first_config(problem, 128)
        # While experts fill one tile, time goes to reading weights, and longer runs read faster.
        up, down = (
            dataclasses.replace(tile, stages_per_fetch=2) if tile.num_stages == 4 else tile
            for tile in (config.up, config.down)
        )
        up = dataclasses.replace(up, l2_hints=1)
        # With room to spare in a tile, no weight is read twice, and L2 is better left to the rows.
        down = dataclasses.replace(down, l2_hints=int(load <= 64))
        return dataclasses.replace(config, up=up, down=down)

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        load = problem.load(tokens)
        block_ms = [128, 192] if load > 96 and not problem.scales_along_k else [128]
        return Candidates(block_ms if load >= 8 else [], decisive=load > 40)

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        def tile(stages: int, per_fetch: int = 1, hints: int = 0) -> Tile:
            return Tile(256, 128, stages, 4, stages_per_fetch=per_fetch, l2_hints=hints)

        if block_m > 128:
            yield from (tile(3, hints=hints) for hints in range(3 if up else 1))
            return
        # With a short K a tile is mostly stores, which get the memory of a stage.
        short = problem.size_k(up) <= 256
        per_fetch = 1 if short else 2
        yield from (tile(3 if short else 4), tile(4, per_fetch), tile(4, per_fetch, 1))
        if up:
            yield from (tile(4, 1, 1), tile(4, 2, 2))

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        needed = tile.num_stages * (256 + block_m) * 128 + block_m * 256 + (3 << 10)
        return shared_memory_fault(problem, tile, needed)

    def takes(self, problem: Problem, config: KernelConfig) -> bool:
        # Three consumers have no registers for the partial accumulator of a block's scales.
        return not (config.block_m == 192 and problem.scales_along_k)

    def is_compute_bound(self, config: KernelConfig) -> bool:
        return True

    def prologue(
        self, pipeline: "Pipeline", x: torch.Tensor, format: Format | None
    ) -> "Prologue | None":
        return None if format is None else pipeline.quantizing_prologue(x, format)

    def quantizes_in_epilogue(
        self, pipeline: "Pipeline", config: KernelConfig, format: Format
    ) -> bool:
        return True

    def overlaps_gemms(self, config: KernelConfig) -> bool:
        return True

    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        source, projection, permutation, out, block_m, tile = gemm
        sm90.device_code(self.name).persistent_gemm(
            *(launcher, pipeline.matrix(source), projection, permutation, pipeline.matrix(out)),
            *(block_m, tile, pipeline.gpu.num_sms),
            early=pipeline.sizes.value.local_experts // 2,
        )
