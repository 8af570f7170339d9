"""FlashInfer's weight layouts: gate and up as one matrix, padded, with its rows reordered.

    step         rows afterwards, with u for up's and g for gate's
    pad          u0 u1 ... 0 0    g0 g1 ... 0 0      columns are padded too
    interleave   u0 g0 u1 g1 ...                     here in runs of 1, with up first
    shuffle      0 4 8 ... 28 1 5 ... 29 2 ... 31    within each 32 rows

Down is padded and shuffled, or cut along its columns into `[experts, slices, rows, columns]`.
Scales go through the same steps as their weights, and NVFP4's are then swizzled into 128x4 tiles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moekit.backends.interface import Description
from moekit.backends.repacking import Tensors, WeightLayout
from moekit.formats.scales import swizzle, unswizzle
from moekit.formats.weights import format_of
from moekit.sizes import round_up

TILE = 128


class PaddedSizes(NamedTuple):
    """A layer's sizes, padded."""

    hidden: int  # the columns of gate and up
    intermediate: int
    output: int  # the rows of down
    slices: int  # of the intermediate size


@dataclass(frozen=True)
class Arrangement:
    """What a kernel asks of its weights."""

    order: tuple[str, str] = ("up", "gate")
    run: int | None = 1  # the rows of one before the other's follow; None is all of them
    shuffled: bool = False
    hidden_multiple: int = TILE
    intermediate_multiple: int = TILE
    output_multiple: int = TILE
    widest_slice: int | None = None  # in channels; a slice is the widest that divides the size

    def sizes(self, layer: Description) -> PaddedSizes:
        intermediate = round_up(layer.intermediate_size, self.intermediate_multiple)
        return PaddedSizes(
            round_up(layer.hidden_size, self.hidden_multiple),
            intermediate,
            round_up(layer.hidden_size, self.output_multiple),
            intermediate // math.gcd(intermediate, self.widest_slice or intermediate),
        )


class _Part(NamedTuple):
    """The weights' codes, or their scales."""

    name: str
    rows: int  # of the weight, that one entry covers
    columns: int
    fill: int = 0
    swizzled: bool = False


class FusedLayout(WeightLayout):
    """It makes "gemm1_weight" and "gemm2_weight", and their "_scale" for block-scaled formats.

    Scales that span a matrix stay where they are.
    """

    name = "flashinfer"

    def __init__(self, layer: Description, arrangement: Arrangement) -> None:
        self._arrangement, self._sizes = arrangement, arrangement.sizes(layer)
        fused = arrangement.order if layer.gate is not None else ("up",)
        self._projections = {"gemm1": fused, "gemm2": ("down",)}
        self._shapes = {name: one.shape[1:] for name, one in layer.held_tensors().items()}
        format = format_of(layer.up)
        is_fp4 = format is not None and format.element == "e2m1"
        self._parts = [_Part("weight", 1, 2 if is_fp4 else 1)]
        if format is not None and (rows := format.group[0]) and (columns := format.group[1]):
            self._parts.append(_Part("scale", rows, columns, fill=1, swizzled=is_fp4))

    def repack(self, standard: Tensors) -> Tensors:
        repacked = {}
        for gemm, names in self._projections.items():
            for part in self._parts:
                shape = self._padded_shape(gemm, part)
                pieces = [pad(standard[f"{name}_{part.name}"], shape, part.fill) for name in names]
                fused = interleave(pieces, self._run(gemm, part))
                fused = shuffle(fused) if self._arrangement.shuffled else fused
                fused = slice_columns(fused, self._sizes.slices) if self._sliced(gemm) else fused
                repacked[f"{gemm}_{part.name}"] = swizzle(fused) if part.swizzled else fused
        return repacked

    def restore(self, repacked: Tensors) -> Tensors:
        standard = {}
        for gemm, names in self._projections.items():
            for part in self._parts:
                fused = repacked[f"{gemm}_{part.name}"]
                fused = unswizzle(fused, *fused.shape[1:]) if part.swizzled else fused
                fused = fused.transpose(1, 2).flatten(2) if self._sliced(gemm) else fused
                fused = unshuffle(fused) if self._arrangement.shuffled else fused
                pieces = deinterleave(fused, len(names), self._run(gemm, part))
                for name, piece in zip(names, pieces, strict=True):
                    rows, columns = self._shapes[f"{name}_{part.name}"]
                    standard[f"{name}_{part.name}"] = piece[:, :rows, :columns]
        return standard

    def _sliced(self, gemm: str) -> bool:
        """A slice of the first matrix is a range of its rows, so that needs no reordering."""
        return gemm == "gemm2" and self._sizes.slices > 1

    def _padded_shape(self, gemm: str, part: _Part) -> tuple[int, int]:
        hidden, intermediate, output, _ = self._sizes
        rows, columns = (intermediate, hidden) if gemm == "gemm1" else (output, intermediate)
        return rows // part.rows, columns // part.columns

    def _run(self, gemm: str, part: _Part) -> int:
        if (run := self._arrangement.run) is None or gemm == "gemm2":
            return self._padded_shape(gemm, part)[0]
        return -(-run // part.rows)


def pad(tensor: torch.Tensor, shape: tuple[int, int], fill: int = 0) -> torch.Tensor:
    """`tensor`, contiguous and aligned, with its last two dimensions grown to `shape`."""
    if tensor.shape[-2:] == shape and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    padded = tensor.new_full((*tensor.shape[:-2], *shape), fill)
    padded[..., : tensor.shape[-2], : tensor.shape[-1]] = tensor
    return padded


def interleave(pieces: Sequence[torch.Tensor], run: int) -> torch.Tensor:
    """A new tensor, in whose second dimension the pieces take turns."""
    return torch.stack([piece.unflatten(1, (-1, run)) for piece in pieces], 2).flatten(1, 3)


def deinterleave(fused: torch.Tensor, count: int, run: int) -> list[torch.Tensor]:
    return [piece.flatten(1, 2) for piece in fused.unflatten(1, (-1, count, run)).unbind(2)]


def slice_columns(tensor: torch.Tensor, slices: int) -> torch.Tensor:
    return tensor.unflatten(2, (slices, -1)).transpose(1, 2).contiguous()


def shuffle(tensor: torch.Tensor) -> torch.Tensor:
    """Along the second dimension, the order in which TRT-LLM's epilogue reads its accumulators."""
    return tensor.unflatten(1, (-1, 8, 4)).transpose(2, 3).flatten(1, 3)


def unshuffle(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1, 3)
