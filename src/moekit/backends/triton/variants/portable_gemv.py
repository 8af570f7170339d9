"""The portable GEMV: a token or a few, with no permutation, on any GPU from sm_80."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.interface import Description
from moekit.backends.triton.availability import HOPPER, INTERPRETER
from moekit.backends.triton.kernel import (
    CallKind,
    UnpermutedKernel,
    gemm_module,
    is_read_once,
    power_above,
    shared_memory_fault,
)
from moekit.backends.triton.precision import weights_of
from moekit.backends.triton.variants.portable import planes_of, weight_planes
from moekit.backends.triton.variants.sm90 import in_vectors, why_not_16_bit_inputs
from moekit.formats.tensors import QuantizedWeight
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.permutation import Routes
    from moekit.kernels.topk import Logits

_MOST_ROUTES = 32  # of a token
_LONG_K = 4096  # of `down`, from which its few outputs need small programs to fill the GPU


class PortableGemvKernel(UnpermutedKernel):
    name = "portable_gemv"
    has_run_on = (*HOPPER, INTERPRETER)
    choices: ClassVar = {
        "block_m": (1,),
        "block_n": (2, 4, 8, 16, 32),
        "block_k": (64, 128, 256, 512),
        "num_stages": tuple(range(1, 9)),
        "num_warps": (1, 2, 4, 8),
    }

    def declines(self, call: CallKind) -> str | None:
        if call.dtype.itemsize != 2:
            return "it needs 16-bit activations"
        if call.layer.options.batch_invariant:
            return "it is not batch invariant"
        if call.top_k > _MOST_ROUTES:
            return f"it takes a top_k of up to {_MOST_ROUTES}"
        for weight in weights_of(call.layer):
            if not in_vectors(weight):
                return "it needs rows of weights in whole, aligned runs of 16 bytes"
            if isinstance(weight, QuantizedWeight) and weight_planes(weight, call.dtype) == 1:
                return f"it does not dequantize these {weight.format} weights"
        return why_not_16_bit_inputs(call)

    def default(self, problem: Problem, tokens: int) -> KernelConfig | None:
        # It reads and dequantizes an expert again for each route.
        sparse = tokens <= 4 and problem.load(tokens) <= (0.1 if problem.weight_bits == 4 else 0.3)
        return self.first_config(problem, 1) if tokens == 1 or sparse else None

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        # A warp takes 16 rows, which are `block_n` outputs for each lane.
        lanes = _lanes(problem, up)
        sizes = [(4, 128, 4), (2, 128, 4), (1, 128, 4), (4, 128, 6), (4, 256, 3)]
        if problem.weight_bits == 16:
            warps = 2 if up else 1 if problem.intermediate > _LONG_K else 4
            sizes.insert(0, (warps, 128, 4 if warps == 1 else 3))
        for warps, block_k, stages in sizes:
            yield Tile(max(2, 16 * warps // lanes), block_k, stages, warps)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        weights = tile.block_n * (2 if up and problem.gated else 1) * problem.weight_bits
        stage = _lanes(problem, up) * tile.block_k * (weights + problem.value_bits) // 8
        return shared_memory_fault(problem, tile, max(1, tile.num_stages - 1) * stage)

    def routes_itself(self, layer: Description, top_k: int) -> bool:
        # Plain Triton would repeat the top-k in every warp, which takes longer than a launch.
        return False

    def launch(
        self,
        launcher: "Launcher",
        pipeline: "Pipeline",
        x: torch.Tensor,
        routing: "tuple[Logits, Routes]",
        config: KernelConfig,
    ) -> torch.Tensor:
        up, down = pipeline.up.weights, pipeline.down.weights
        return gemm_module("portable.gemv").portable_gemv(
            *(launcher, x, pipeline.up, down, routing[1], (config.up, config.down)),
            planes=planes_of(pipeline, x.dtype),
            read_once=(is_read_once(up.data, 1), is_read_once(down.data, 1)),
            weight_on_input=pipeline.layer.weight_on_input,
        )


def _lanes(problem: Problem, up: bool) -> int:
    return 8 if up else max(8, power_above(problem.top_k))
