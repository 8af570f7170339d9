"""The portable GEMM: any GPU from sm_80, and any size, strides and pair of formats."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from moekit.backends.triton.availability import HOPPER, INTERPRETER
from moekit.backends.triton.kernel import (
    CallKind,
    GemmCall,
    GroupedKernel,
    gemm_module,
    is_read_once,
    power_above,
    register_fault,
    shared_memory_fault,
    usual_block_m,
)
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher


class PortableKernel(GroupedKernel):
    name = "portable"
    has_run_on = (HOPPER, INTERPRETER)
    runs_everything = True
    choices: ClassVar = {
        "block_m": (8, 16, 32, 64, 128, 256),
        "block_n": (16, 32, 64, 128, 256),
        "block_k": (32, 64, 128, 256, 512),
        "num_stages": tuple(range(1, 9)),
        "num_warps": (1, 2, 4, 8),
        "blocks_per_program": (1, 2, 4, 8, 16),
    }

    def declines(self, call: CallKind) -> str | None:
        return None

    def default(self, problem: Problem, tokens: int) -> KernelConfig:
        return self.first_config(problem, usual_block_m(problem.load(tokens)))

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        load = problem.load(tokens)
        return Candidates(sorted({usual_block_m(load), usual_block_m(0.7 * load)}))

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        size_k, block_n = problem.size_k(up), 64 if up and problem.gated else 128
        block_k = min(128, max(32, power_above(size_k)))
        others: list[tuple[int, ...]]
        if block_m > 32:
            block_k = 32 if problem.value_bits == 32 else 128 if problem.weight_bits == 8 else 64
            first = Tile(block_n, block_k, 4, 8 if block_m > 64 else 4)
            others = [(64, 128, 3, 4), (64, 64, 4, 4), (128, 64, 4, 8), (128, 128, 3, 8)]
        elif size_k <= 512:
            # With a short K, a program takes several blocks of rows, to pay for its start-up.
            size_n = problem.size_k(not up)
            blocks = power_above(min(4, 512 // power_above(size_k), size_n // 256))
            first = Tile(block_n, block_k, 3, 4, blocks)
            others = [(128, block_k, 3, 4, 1), (128, block_k, 3, 4, 4), (64, block_k, 4, 4, 4)]
        else:
            first = Tile(32, 256, 3, 2) if block_m <= 16 else Tile(64, 128, 3, 4)
            others = [(16, 512, 3, 1), (32, 256, 3, 2), (64, 128, 3, 4), (64, 128, 4, 4)]
        yield _fitted(first, problem, block_m, up)
        yield from (Tile(*sizes) for sizes in others)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        if fault := register_fault(tile, block_m, 2 if up and problem.gated else 1):
            return fault
        if problem.weight_bits == 8:  # as the activations may be quantized
            problem = dataclasses.replace(problem, value_bits=8)
        return shared_memory_fault(problem, tile, _shared_bytes(problem, block_m, tile, up))

    def is_compute_bound(self, config: KernelConfig) -> bool:
        return config.block_m >= 64

    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        source, projection, permutation, out, block_m, tile = gemm
        gemm_module("portable").portable_gemm(
            *(launcher, pipeline.matrix(source), projection, permutation, out),
            *(block_m, tile, source.dtype),
            read_once=is_read_once(projection.weights.data, block_m),
        )


def _shared_bytes(problem: Problem, block_m: int, tile: Tile, up: bool) -> int:
    x = tile.block_k * block_m * problem.value_bits // 8
    weights = tile.block_k * tile.block_n * problem.weight_bits // 8
    steps = -(-problem.size_k(up) // tile.block_k) * tile.blocks_per_program
    return min(tile.num_stages, steps) * (x + weights * (2 if up and problem.gated else 1))


def _fitted(tile: Tile, problem: Problem, block_m: int, up: bool) -> Tile:
    # Dequantized operands and the output pass through shared memory too.
    while _shared_bytes(problem, block_m, tile, up) > problem.gpu.shared_bytes * 3 // 4:
        if tile.num_stages > 3 or tile.block_k <= 64:
            tile = dataclasses.replace(tile, num_stages=tile.num_stages - 1)
        else:
            tile = dataclasses.replace(tile, block_k=tile.block_k // 2)
    return tile
