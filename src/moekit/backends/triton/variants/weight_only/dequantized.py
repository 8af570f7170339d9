"""The weight-only GEMM for Hopper: W4A16 and W8A16, dequantized in registers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from moekit.backends.triton.availability import HOPPER
from moekit.backends.triton.kernel import (
    CallKind,
    GemmCall,
    GroupedKernel,
    busy_load,
    is_read_once,
    power_above,
    register_fault,
    shared_memory_fault,
    usual_block_m,
)
from moekit.backends.triton.precision import weights_of
from moekit.backends.triton.variants import sm90
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.kernels.gemm.sm90.weight_only.mainloop import Mainloop
from moekit.kernels.gemm.tile import Tile
from moekit.sizes import round_up
from moekit.tuning.records import Candidates, KernelConfig, Problem

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.kernels.gemm.projection import Projection
    from moekit.kernels.launcher import Launcher
    from moekit.kernels.operands import MatrixLayout
    from moekit.kernels.prologue import Prologue

# For each `block_m`, the row counts that a tile is rounded up to. Each is a copy of the kernel's
# code. Below 64 rows time goes to dequantizing, so a count between two powers of two gains little.
_WIDTHS = {
    8: (8,),
    16: (8, 16),
    32: (16, 32),
    64: (16, 32, 64),
    96: (32, 64, 80, 96),
    128: (32, 64, 96, 128),
    144: (32, 64, 96, 128, 144),
    256: (64, 128, 256),
    272: (64, 128, 256, 272),
}
# Up to this `block_m`, a third of the down tiles start early. Counting the finished columns of all
# would cost what the overlap gains, and without it the outputs can take the tokens' memory.
_MOST_OVERLAPPED = 64


class WeightOnlyKernel(GroupedKernel):
    name = "weight_only"
    has_run_on = HOPPER
    width_multiple = 64
    choices: ClassVar = {
        "block_m": tuple(_WIDTHS),
        "block_n": (64, 128),
        "block_k": (64, 128, 256),
        "num_stages": tuple(range(2, 9)),
        "num_warps": (4, 8),
        "blocks_per_program": (1, 2, 4, 8, 16),
        "stages_per_fetch": (1, 2, 4),
        "max_registers": (0, 64, 80, 96, 128),
    }

    def declines(self, call: CallKind) -> str | None:
        reasons = (
            sm90.why_unsuited(self.name, call),
            sm90.why_not_16_bit_inputs(call),
            "it needs a hidden size in multiples of 64" if call.layer.hidden_size % 64 else None,
            *(why_not_read(weight, call.dtype) for weight in weights_of(call.layer)),
        )
        return next(filter(None, reasons), None)

    def default(self, problem: Problem, tokens: int) -> KernelConfig:
        load = problem.load(tokens)
        largest = load > 384 and problem.intermediate > 512 and _can_be_largest(problem)
        return self.first_config(problem, 272 if largest else _block_m(problem, load))

    def candidates(self, problem: Problem, tokens: int) -> Candidates:
        load = problem.load(tokens)
        block_ms = sorted({_block_m(problem, load), _block_m(problem, 0.7 * load)})
        largest = load >= 192 and _can_be_largest(problem)
        return Candidates([*block_ms, 272] if largest else block_ms, decisive=True)

    def tiles(self, problem: Problem, block_m: int, *, up: bool) -> Iterator[Tile]:
        size_k = round_up(problem.size_k(up), self.width_multiple)
        line = 1024 // problem.weight_bits  # columns in 128 bytes
        # With a short K, a program takes several blocks of rows, to pay for its start-up.
        short = size_k <= 2 * line and not up
        tiles = _large_tiles if block_m >= 64 else _small_tiles
        return tiles(problem, block_m, size_k, line, short)

    def tile_fault(self, problem: Problem, block_m: int, tile: Any, *, up: bool) -> str | None:
        size_k, scaled = problem.size_k(up), problem.block_scales
        if tile.block_n < 16 * tile.num_warps:
            return f"block_n={tile.block_n} is too small for {tile.num_warps} warps"
        if tile.blocks_per_program > 1 and -(-size_k // tile.block_k) % tile.stages_per_fetch:
            return f"the blocks of ({tile}) do not end with a whole fetch"
        if scaled and block_m.bit_count() > 1:
            return f"block_m is {block_m}; with blocks of scales, expected a power of two"
        if scaled and tile.block_k > 128:
            return f"({tile}) spans more of K than a block of scales"
        # Dequantizing needs half of the registers.
        if fault := register_fault(tile, block_m, 4 if scaled else 2):
            return fault
        loop = _mainloop(tile, [block_m], size_k, _pending(tile, block_m, scaled))
        x = tile.block_k * block_m * problem.value_bits // 8
        # A block of 64 also has two words, of scales and zero points.
        weights = tile.block_k * tile.block_n * (problem.weight_bits + 1) // 8
        needed = loop.stages * x + loop.slots * tile.stages_per_fetch * weights
        return shared_memory_fault(problem, tile, needed)

    def prologue(
        self, pipeline: "Pipeline", x: torch.Tensor, format: Format | None
    ) -> "Prologue | None":
        return pipeline.shuffling_prologue(x)

    def overlaps_gemms(self, config: KernelConfig) -> bool:
        return self._signals_rows(config.block_m)

    def keeps_rows(self, config: KernelConfig) -> bool:
        # Larger tiles do not wait for memory, and are most of a warm-up's time.
        return config.block_m <= 64

    def launch(self, launcher: "Launcher", pipeline: "Pipeline", gemm: GemmCall) -> None:
        source, projection, permutation, out, block_m, tile = gemm
        matrix = pipeline.matrix(source)
        loops = launcher.step("policy").keep(
            lambda: self._mainloops(matrix.layout.value, projection, block_m, tile)
        )
        early = permutation.row_of_route.numel() // 3 if self._signals_rows(block_m) else None
        launch = sm90.device_code(WeightOnlyKernel.name).weight_only_gemm
        launch(launcher, matrix, projection, permutation, out, loops, early, pipeline.gpu.num_sms)

    def _signals_rows(self, block_m: int) -> bool:
        return block_m <= _MOST_OVERLAPPED

    def _mainloops(
        self, source: "MatrixLayout", projection: "Projection", block_m: int, tile: Tile
    ) -> tuple[Mainloop, Mainloop | None]:
        """As `weight_only_gemm` takes them."""
        weights = projection.weights.layout.value
        scaled = weights.scaled_after and weights.group_columns > 0
        widths = [width for width in _WIDTHS[block_m] if not scaled or width.bit_count() == 1]
        loop = mainloop_of(projection, tile, widths, _pending(tile, block_m, scaled))
        small = block_m == 64 and tile.num_stages * tile.block_k <= 256 and tile.num_warps == 4
        if small and loop.pending and not tile.max_registers:
            # For a third program on an SM, as shared memory allows.
            loop = dataclasses.replace(loop, max_registers=168)
        return loop, None


def why_not_read(weight: Weight, dtype: torch.dtype) -> str | None:
    if reason := sm90.why_not_dequantized(weight, dtype):
        return reason
    assert isinstance(weight, QuantizedWeight)
    columns = weight.format.group[1]
    if weight.shape[2] % (multiple := 32 if (columns or 0) <= 32 else 64):
        return f"it needs sizes that are multiples of {multiple}"
    if columns is None:
        return None
    if weight.format.name.startswith("fp8"):
        return None if weight.format.group == (128, 128) else "it needs FP8 blocks of 128"
    parts = [part for part in (weight.scale, weight.zero_point) if part is not None]
    if all(sm90.in_words(part, 1) and 64 * part.element_size() <= 4 * columns for part in parts):
        return None
    return "it needs the scales and zero points of 64 columns side by side in 4 bytes"


def _can_be_largest(problem: Problem) -> bool:
    return problem.weight_bits == 8 and not problem.block_scales


def _block_m(problem: Problem, load: float) -> int:
    """As `usual_block_m`, in finer steps from 64 on."""
    busy = busy_load(load)
    if problem.block_scales or busy <= 64:
        return usual_block_m(load)
    # A tile of 144 has all the widths of one of 128, which would be two more kernels to compile.
    return 96 if busy <= 80 else 144


def _tile(
    block_n: int, block_k: int, stages: int, warps: int, fetch: int = 1, registers: int = 0
) -> Tile:
    return Tile(block_n, block_k, stages, warps, stages_per_fetch=fetch, max_registers=registers)


def _large_tiles(
    problem: Problem, block_m: int, size_k: int, line: int, short: bool
) -> Iterator[Tile]:
    block_m = 64 if block_m == 64 else 128 if block_m < 256 else 256  # which share their tiles
    warps = 8 if block_m * (2 if problem.block_scales else 1) > 128 else 4
    if problem.block_scales:
        yield from (Tile(128, 128, 3, warps, 4 if short else 1), _tile(128, 128, 3, 8, 2))
        return
    if short:
        fetch = math.gcd(line, size_k) // 64
        yield from (Tile(128, 64, 5, warps, blocks, fetch) for blocks in (4, 8))
        if block_m == 128:
            yield Tile(128, 64, 5, 8, 4, fetch, 128)
    usual = [_tile(128, 64, 5 if warps == 8 else 4, warps, line // 64)]
    if block_m <= 128:
        usual += [_tile(128, 64, 4, 8, line // 64, 80 if block_m == 64 else 128)]
    # Two programs of eight warps hide the stalls of 4-bit dequantization.
    yield from reversed(usual) if block_m == 128 and problem.weight_bits == 4 else usual
    if block_m == 64:
        yield from (_tile(128, 128, 3, 4, line // 128), _tile(128, 128, 3, 8, line // 64, 128))


def _small_tiles(
    problem: Problem, block_m: int, size_k: int, line: int, short: bool
) -> Iterator[Tile]:
    block_k = min(line, power_above(size_k))
    if short:
        several = [Tile(64, block_k, 3, 4, 8), Tile(128, block_k, 2, 4, 4)]
        yield from several if problem.weight_bits == 4 else reversed(several)
        yield Tile(128, block_k, 3, 4, 8)
    if size_k <= 4 * line:
        yield from (_tile(128, block_k, 2, 4), _tile(64, block_k, 3, 4))
    if short:
        return
    # Memory serves 256 bytes of a row a tenth faster than 128, where rows straddle its lines.
    # With as many stages as a fetch has steps, their addresses are constants.
    fetch = line // 64
    if block_m < 32 or fetch == 2:
        yield _tile(64, 128, max(3, fetch), 4, fetch)
    yield from (_tile(64, 128, 2, 4, 2), _tile(128, 128, fetch, 8, fetch))
    yield from (_tile(128, 128, 2, 4, 2), _tile(128, line, 2, 4))
    if block_m < 32:
        yield _tile(64, line, 3, 4, 2) if line > 128 else _tile(64, 128, 4, 4, 4)
        yield _tile(64, line, 3, 4)
    else:
        yield from (_tile(64, 128, 3, 4, 2), _tile(128, 128, 2, 4, fetch))
    if problem.weight_bits == 4 and block_m > 8:
        # Dequantizing takes the time here, and more warps on an SM hide its stalls.
        yield from (_tile(64, 128, 2, 4, 2, 80), _tile(128, 64, 4, 4, 4, 128))
        yield _tile(128, 128, 2, 8, 2, 64 if block_m == 16 else 80)


def _pending(tile: Tile, block_m: int, block_scaled: bool) -> int:
    """`block_scaled`: whether each step's MMAs get a scale of their own."""
    return pending_mmas(tile) if block_m >= 64 and not block_scaled else 0


def pending_mmas(tile: Tile) -> int:
    """Each holds its weights' registers. Short of those, ptxas runs every WGMMA alone."""
    return 0 if tile.num_stages <= 2 else 1 if tile.block_n > 16 * tile.num_warps else 2


def mainloop_of(
    projection: "Projection", tile: Tile, widths: Sequence[int], pending: int
) -> Mainloop:
    loop = _mainloop(tile, widths, projection.weights.layout.value.columns, pending)
    return dataclasses.replace(
        loop,
        outputs=tile.block_n // 2 if projection.gated.value else tile.block_n,
        read_once=is_read_once(projection.weights.data, loop.block_m),
    )


def _mainloop(tile: Tile, widths: Sequence[int], size_k: int, pending: int) -> Mainloop:
    steps = -(-size_k // tile.block_k)
    # With WGMMAs pending, the stage just multiplied is still being read and cannot be refilled.
    ahead = min(tile.blocks_per_program * steps, tile.num_stages - bool(pending))
    fetches = tile.blocks_per_program * -(-steps // tile.stages_per_fetch)
    return Mainloop(
        tile=tile,
        block_m=widths[-1],
        outputs=tile.block_n,
        widths=(0, *widths),
        steps=steps,
        pending=pending,
        # With WGMMAs pending, ptxas would run those of a longer batch one at a time.
        batch=1 if pending else 64 * tile.num_warps // tile.block_n,
        ahead=ahead,
        stages=min(steps, tile.num_stages),
        slots=min(fetches, -(-(ahead - 1) // tile.stages_per_fetch) + 1),
        max_registers=tile.max_registers or None,
    )
