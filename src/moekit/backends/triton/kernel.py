"""What a GEMM kernel answers. `variants/` has one answer for each kernel.

These files import without Triton, so a kernel imports its device code when it first launches.
"""

import abc
import dataclasses
import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from moekit.backends.interface import Description, Rows
from moekit.formats.format import Format
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Candidates, Gpu, KernelConfig, Problem
from moekit.tuning.version_1 import stored_name

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.gemm.projection import Projection
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.permutation import Permutation, Routes
    from moekit.kernels.prologue import Prologue
    from moekit.kernels.topk import Logits


class CallKind(NamedTuple):
    """All that decides whether a kernel can run a call."""

    layer: Description
    gpu: Gpu
    top_k: int
    dtype: torch.dtype
    rows: Format | None  # of input that arrives quantized


class GemmCall(NamedTuple):
    """One grouped GEMM of a call: `out = projection(source)`."""

    source: Rows
    projection: "Projection"
    permutation: "Permutation"
    out: Rows
    block_m: int
    tile: Any


class GemmKernel(abc.ABC):
    """One kernel's policy. Subclass `GroupedKernel` or `UnpermutedKernel`, which launch it."""

    name: ClassVar[str]
    tile_type: ClassVar[type] = Tile
    # The legal values of `block_m` and of its tiles' fields. Any other field keeps its default.
    choices: ClassVar[Mapping[str, tuple[int, ...]]]
    runs_everything: ClassVar[bool] = False  # it never declines, and is the last resort
    # Where its tests have passed, by `platform_of`. Anywhere else its first use is checked.
    has_run_on: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def declines(self, call: CallKind) -> str | None:
        """Why it cannot run such calls, or None if it can."""

    @abc.abstractmethod
    def default(self, problem: Problem, tokens: int) -> KernelConfig | None:
        """Its config where there is no tuned file, or None if a later kernel is faster."""

    @abc.abstractmethod
    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        """The values of `block_m` that the tuner tries."""

    @abc.abstractmethod
    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Any]:
        """The likeliest tile for one of the two GEMMs, and then those worth trying."""

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        """Why a tile of legal `choices` cannot run, if it cannot."""
        return None

    def takes(self, problem: Problem, config: KernelConfig) -> bool:
        """Whether a tuned config suits these calls. One file serves calls of several kinds."""
        return True

    def is_compute_bound(self, config: KernelConfig) -> bool:
        """Whether FP8 activations pay. A small tile waits for its weights, and gains nothing."""
        return False

    def invariant_config(self, problem: Problem, tokens: int) -> KernelConfig:
        """Of the last resort, for `batch_invariant`: a row has the same bits for any `tokens`."""
        raise NotImplementedError

    def legal_tiles(self, problem: Problem, block_m: int, *, up: bool) -> list[Any]:
        tiles = dict.fromkeys(self.tiles(problem, block_m, up=up))
        return [tile for tile in tiles if not self._fault(problem, block_m, tile, up)]

    def first_config(self, problem: Problem, block_m: int) -> KernelConfig:
        up, down = (self.legal_tiles(problem, block_m, up=up)[0] for up in (True, False))
        return KernelConfig(self.name, block_m, up, down)

    def serves(self, problem: Problem, config: KernelConfig) -> bool:
        return self.name in problem.kernels and self.takes(problem, config)

    def config_fault(self, problem: Problem, config: KernelConfig) -> str | None:
        """Why `config` is illegal. One that it does not serve is passed over, and has no fault."""
        if not self.serves(problem, config):
            return None
        up = self._fault(problem, config.block_m, config.up, True)
        return up or self._fault(problem, config.block_m, config.down, False)

    def _fault(self, problem: Problem, block_m: int, tile: Any, up: bool) -> str | None:
        defaults = {field.name: (field.default,) for field in dataclasses.fields(tile)}
        for name, value in {"block_m": block_m, **vars(tile)}.items():
            allowed = self.choices.get(name) or defaults[name]
            if type(value) is not int or value not in allowed:
                return (
                    f"the {self.name} kernel's {name} is {value!r} ({stored_name(name)!r} in a "
                    f"file); expected one of {allowed}"
                )
        return self.tile_fault(problem, block_m, tile, up=up)


class GroupedKernel(GemmKernel):
    """A grouped GEMM over routes sorted by expert. The pipeline launches it for up and for down."""

    first_row: ClassVar[int] = 0  # unused rows that it needs in front of the permutation's
    width_multiple: ClassVar[int] = 1  # that it pads the activations between the GEMMs to

    @abc.abstractmethod
    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        """Start one GEMM."""

    def prologue(
        self, pipeline: "Pipeline", x: torch.Tensor, format: Format | None
    ) -> "Prologue | None":
        """What the permutation's launch should do to the tokens, which are wanted in `format`."""
        return None

    def quantizes_in_epilogue(
        self, pipeline: "Pipeline", config: KernelConfig, format: Format
    ) -> bool:
        """Whether the up GEMM itself writes FP8 rows in `format` for the down GEMM."""
        return False

    def column_order(self, projection: "Projection") -> str:
        """Which order of `kernels.shuffle` it wants quantized activations in, if any."""
        return ""

    def unquantized_dtype(self, config: KernelConfig) -> torch.dtype:
        """Of the up GEMM's outputs, on their way to being quantized by a launch of its own."""
        return torch.float32

    def overlaps_gemms(self, config: KernelConfig) -> bool:
        """Whether down tiles can start while up tiles still read the tokens."""
        return False

    def keeps_rows(self, config: KernelConfig) -> bool:
        """Whether a small call keeps its rows in L2. Both GEMMs may then be compiled twice."""
        return True


class UnpermutedKernel(GemmKernel):
    """The whole layer, route by route. It only gives weighted sums, and a hole costs it time."""

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        sparse = tokens <= 16 and is_sparse(problem, tokens)
        return Candidates([1] if tokens == 1 or sparse else [], decisive=tokens == 1)

    @abc.abstractmethod
    def routes_itself(self, layer: Description, top_k: int) -> bool:
        """Whether it takes a single token's logits, in place of a routing."""

    @abc.abstractmethod
    def launch(
        self,
        launcher: "Launcher",
        pipeline: "Pipeline",
        x: torch.Tensor,
        routing: "tuple[Logits, Routes]",
        config: KernelConfig,
    ) -> torch.Tensor:
        """`[tokens, hidden]`."""


@functools.cache
def gemm_module(module: str) -> ModuleType:
    """A module of `kernels.gemm`. Importing it needs Triton."""
    return importlib.import_module(f"moekit.kernels.gemm.{module}")


def power_above(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def is_sparse(problem: Problem, tokens: int) -> bool:
    """Whether few routes share an expert."""
    return problem.load(tokens) <= 0.5


def busy_load(load: float) -> float:
    """Enough rows for nearly every expert, as a second tile reads the weights again."""
    return load + 1.5 * math.sqrt(load)


def usual_block_m(load: float) -> int:
    return min(128, max(8, power_above(busy_load(load))))


def is_read_once(weights: torch.Tensor, block_m: int) -> bool:
    """Larger tiles are for experts that fill several, and rows that share 64 bytes share a read."""
    return block_m <= 64 and weights.stride(1) * weights.element_size() % 64 == 0


def register_fault(tile: Tile, block_m: int, copies: int) -> str | None:
    """`copies` is the registers that each value of the tile's accumulator takes."""
    rows = 1 << block_m.bit_length() - 1  # less a remainder, which fits beside them
    if copies * tile.block_n * rows > 256 * 32 * tile.num_warps:
        return f"the accumulators of ({tile}) with block_m={block_m} do not fit in registers"
    return None


def shared_memory_fault(problem: Problem, tile: Tile, needed: int) -> str | None:
    """`needed` is an estimate. The compiler has the last word."""
    if needed > (most := problem.gpu.shared_bytes):
        return f"({tile}) needs {needed} bytes of shared memory; the GPU has {most}"
    return None
