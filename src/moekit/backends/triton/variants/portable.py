"""The portable GEMM: any GPU from sm_80, and any size, strides and pair of formats."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.interface import Rows
from moekit.backends.triton.availability import HOPPER, INTERPRETER
from moekit.backends.triton.kernel import (
    CallKind,
    GemmCall,
    GroupedKernel,
    gemm_module,
    is_read_once,
    register_fault,
    shared_memory_fault,
    usual_block_m,
)
from moekit.backends.triton.precision import GROUP128, multiplies_fp8, weight_bits, weights_of
from moekit.backends.triton.variants.portable_tiles import (
    INVARIANT_BLOCK_M,
    block_m_for,
    default_tile,
    invariant_tile,
    other_tiles,
    shared_bytes,
)
from moekit.backends.triton.variants.sm90 import in_vectors
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.prologue import Prologue

_IN_PLANES = ("fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "int8", "int4")
_PLANES = weakref.WeakKeyDictionary["Pipeline", dict[torch.dtype, tuple[int, int]]]()


class PortableKernel(GroupedKernel):
    name = "portable"
    has_run_on = (*HOPPER, INTERPRETER)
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
        return self.first_config(problem, block_m_for(problem, tokens))

    def invariant_config(self, problem: Problem, tokens: int) -> KernelConfig:
        block_m = max(INVARIANT_BLOCK_M, block_m_for(problem, tokens))
        up, down = (invariant_tile(problem, block_m, up) for up in (True, False))
        return KernelConfig(self.name, block_m, up, down)

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        load = problem.load(tokens)
        usual = {usual_block_m(load), usual_block_m(0.7 * load)}
        return Candidates(sorted({block_m_for(problem, tokens), *usual}))

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        yield default_tile(problem, block_m, up)
        yield from other_tiles(problem, block_m, up)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        if fault := register_fault(tile, block_m, 2 if up and problem.gated else 1):
            return fault
        # Activations may be quantized.
        value_bits = 8 if problem.weight_bits == 8 else problem.value_bits
        needed = shared_bytes(problem, block_m, tile, up, value_bits)
        return shared_memory_fault(problem, tile, needed)

    def is_compute_bound(self, config: KernelConfig) -> bool:
        return config.block_m >= 64

    def prologue(
        self, pipeline: "Pipeline", x: torch.Tensor, format: Format | None
    ) -> "Prologue | None":
        if format is not None:
            return pipeline.quantizing_prologue(x, format)
        planes, _ = planes_of(pipeline, x.dtype)
        return pipeline.shuffling_prologue(x, planes) if planes > 1 else None

    def quantizes_in_epilogue(
        self, pipeline: "Pipeline", config: KernelConfig, format: Format
    ) -> bool:
        # A group's 128 columns must be in one tile, and the tokens must fill an MMA's left side.
        in_fp8 = pipeline.gpu.architecture >= 89 and multiplies_fp8(pipeline.layer)
        return in_fp8 and format == GROUP128 and config.block_m >= 64 and config.up.block_n == 128

    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        source, projection, permutation, out, block_m, tile = gemm
        up, down = planes_of(pipeline, source.dtype)
        planes = (down, 1) if projection.activation is None else (up, down)
        # Rows that are quantized, or are about to be, keep the order of their columns.
        gemm_module("portable.grouped").portable_gemm(
            *(launcher, pipeline.matrix(source), projection, permutation, pipeline.matrix(out)),
            *(block_m, tile, source.dtype),
            planes=(_if_plain(source, planes[0]), _if_plain(out, planes[1])),
            read_once=is_read_once(projection.weights.data, block_m),
        )


def planes_of(pipeline: "Pipeline", dtype: torch.dtype) -> tuple[int, int]:
    """`weight_planes` of the up GEMM and of the down GEMM. It is kept, as every call asks."""
    known = _PLANES.setdefault(pipeline, {})
    if dtype not in known:
        up, *gate, down = (weight_planes(one, dtype) for one in weights_of(pipeline.layer))
        known[dtype] = (min([up, *gate]), down)
    return known[dtype]


def weight_planes(weight: Weight, dtype: torch.dtype) -> int:
    """The planes that `weight` is decoded in, or 1 if it is not quantized or needs `load_tile`."""
    if not isinstance(weight, QuantizedWeight) or dtype.itemsize != 2:
        return 1
    format, scale = weight.format, weight.scale
    if format.name not in _IN_PLANES or not in_vectors(weight) or weight.shape[2] % 32:
        return 1
    if format.name.startswith("fp8") or format.element == "int8":
        return 2
    # Scales that multiply the codes are read in words, and fp16 has the range only of its own.
    parts = [part for part in (scale, weight.zero_point) if part is not None]
    in_words = all(part.stride(2) == 1 and part.data_ptr() % 4 == 0 for part in parts)
    return 16 // weight_bits(weight) if in_words and dtype in (torch.bfloat16, scale.dtype) else 1


def _if_plain(rows: Rows, planes: int) -> int:
    return planes if isinstance(rows, torch.Tensor) and rows.dtype.itemsize == 2 else 1
