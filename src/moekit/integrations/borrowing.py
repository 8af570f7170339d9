"""Experts on a host's own tensors, which the host may move or replace between calls."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

import torch

from moekit.errors import MoEError
from moekit.formats.format import GROUP_SIZES, Format
from moekit.formats.gate_up import split_gate_up
from moekit.formats.weights import Weight

Built = TypeVar("Built")


class Loan(torch.nn.Module, Generic[Built]):
    """Keeps what was built on a host's tensors, for as long as they stay where they are.

    It is a module so that, as a child, it hears of `.to()` and lets the old memory go. It has no
    state of its own to save, copy or move.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: tuple[object, Built] | None = None

    def get(
        self, tensors: Iterable[torch.Tensor | None], settings: object, build: Callable[[], Built]
    ) -> Built:
        key = ([tensor.data_ptr() for tensor in tensors if tensor is not None], settings)
        if self._kept is None or self._kept[0] != key:
            self.release()
            # Or the first call's mode would decide what later calls may write to.
            with torch.inference_mode(False), torch.no_grad():
                self._kept = key, build()
        return self._kept[1]

    def release(self) -> None:
        self._kept = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.release()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}


def first_projections(
    weight: Weight, bias: torch.Tensor | None, *, gated: bool, interleaved: bool = False
) -> dict[str, Any]:
    """`Experts`' gate and up arguments, as views of one weight with the gate's rows first."""
    if not gated:
        return {"gate": None, "up": weight, "gate_bias": None, "up_bias": bias}
    gate, up = split_gate_up(weight, interleaved=interleaved)
    biases = (None, None) if bias is None else split_gate_up(bias, interleaved=interleaved)
    return {"gate": gate, "up": up, "gate_bias": biases[0], "up_bias": biases[1]}


def block_format(block: Iterable[int]) -> Format:
    rows, columns = block
    if rows != columns:
        raise MoEError(f"the FP8 blocks are {rows} x {columns}; expected square ones")
    return Format("fp8-block", group=rows)


def integer_format(bits: int, group: int, zero_points: bool) -> Format:
    """A `group` of -1 is a whole row."""
    if (bits, group, zero_points) == (8, -1, False):
        return Format("int8")
    if group not in GROUP_SIZES or bits not in ((4,) if zero_points else (4, 8)):
        kind = "asymmetric" if zero_points else "symmetric"
        raise MoEError(f"its weights are {kind} INT{bits} with a group size of {group}")
    return Format(f"int{bits}", group=group, zero_points=zero_points)
