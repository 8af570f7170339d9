"""The block-scaled GEMM: W4A4, W8A8 and W4A8 on Blackwell's FP4 and MX tensor cores."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from moekit.backends.triton.availability import triton_release
from moekit.backends.triton.kernel import (
    CallKind,
    GemmCall,
    GroupedKernel,
    gemm_module,
    register_fault,
    shared_memory_fault,
    usual_block_m,
)
from moekit.backends.triton.precision import weights_of
from moekit.formats.tensors import QuantizedWeight
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher

# (weights, activations) that each generation multiplies natively. For any other pair Triton would
# fall back to bf16 with no word, and be slower than the kernels that were written for that.
_ALIKE = {("nvfp4", "nvfp4"), ("mxfp8", "mxfp8")}
NATIVE_PAIRS = {10: {*_ALIKE, ("mxfp4", "mxfp8")}, 12: _ALIKE}
FIRST_TRITON = (3, 8)  # 3.6 cannot compile it for sm_100


class BlockScaledKernel(GroupedKernel):
    name = "block_scaled"
    choices: ClassVar = {
        "block_m": (16, 32, 64, 128),
        "block_n": (128,),
        "block_k": (128, 256),
        "num_stages": (2, 3, 4),
        "num_warps": (4, 8),
    }

    def declines(self, call: CallKind) -> str | None:
        layer, activations = call.layer, call.layer.named_input_format
        if (native := NATIVE_PAIRS.get(call.gpu.architecture // 10)) is None:
            return "it needs sm_100 or sm_120"
        if triton_release() < FIRST_TRITON:
            return "it needs Triton 3.8 or later"
        if layer.options.batch_invariant:
            return "it is not batch invariant"
        if activations is None or call.rows not in (None, activations):
            return "it needs an input_format of nvfp4 or mxfp8, and rows of no other"
        for weight in weights_of(layer):
            if not isinstance(weight, QuantizedWeight):
                return "it is for quantized weights"
            if (weight.format.name, activations.name) not in native:
                return f"this GPU does not multiply {weight.format} by {activations} natively"
            if weight.shape[2] % 32 or weight.data.stride(2) != 1:
                return "it needs contiguous rows of weights, in multiples of 32 columns"
        return None

    def default(self, problem: Problem, tokens: int) -> KernelConfig:
        return self.first_config(problem, _block_m(problem, problem.load(tokens)))

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        loads = (share * problem.load(tokens) for share in (0.7, 1))
        return Candidates(sorted({_block_m(problem, load) for load in loads}))

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        warps = 8 if block_m > 32 else 4
        for num_stages in (3, 2, 4):
            yield from (Tile(128, block_k, num_stages, warps) for block_k in (128, 256))

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        halves = 2 if up and problem.gated else 1
        # Each column has at most a byte of activations, and a sixteenth of one of scales.
        rows = halves * tile.block_n * (problem.weight_bits + 0.5) / 8 + block_m * 17 / 16
        needed = int(tile.num_stages * tile.block_k * rows)
        return register_fault(tile, block_m, halves) or shared_memory_fault(problem, tile, needed)

    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        gemm_module("block_scaled").block_scaled_gemm(
            launcher, pipeline.matrix(gemm.source), *gemm[1:]
        )


def _block_m(problem: Problem, load: float) -> int:
    """sm_120 keeps its accumulators in registers, which spill with 128 rows."""
    return min(max(16, usual_block_m(load)), 64 if problem.gpu.architecture >= 120 else 128)
