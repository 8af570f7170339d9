"""Weights in a backend's own layout, and their way back to the standard one."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from moekit.errors import MoEError

Tensors = Mapping[str, torch.Tensor]


class WeightLayout(abc.ABC):
    """A lossless rearrangement of one layer's weights, made for one `Description`.

    The standard tensors have their names in `Experts.state_dict()`, such as "up_weight" and
    "down_scale". On both sides, every tensor's first dimension is the experts.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def repack(self, standard: Tensors) -> Tensors:
        """New tensors, of any names, shapes and dtypes, in place of some of `standard`."""

    @abc.abstractmethod
    def restore(self, repacked: Tensors) -> Tensors:
        """Bit for bit, the standard tensors that `repack` replaced. The others stay as they are."""


@dataclass(frozen=True, eq=False)
class Repacked:
    """What a layer holds in place of its standard tensors."""

    backend: str
    layout: WeightLayout
    tensors: dict[str, torch.Tensor]
    # For each tensor that was replaced, its shape, dtype and device, with no memory.
    placeholders: dict[str, torch.Tensor]

    def standard(self) -> dict[str, torch.Tensor]:
        with torch.inference_mode(False), torch.no_grad():
            # A view of a repacked tensor would be overwritten while `rewrite` reads it.
            return {name: _copy(one) for name, one in self.layout.restore(self.tensors).items()}

    @torch.inference_mode()  # the only mode that can write a tensor made in it
    def rewrite(self, standard: Tensors) -> None:
        """In place, so that captured graphs stay valid."""
        for name, tensor in self.layout.repack(standard).items():
            self.tensors[name].copy_(tensor)


@torch.no_grad()
def repack(backend: str, layout: WeightLayout, standard: Tensors) -> Repacked:
    """The standard tensors are about to be freed, so a layout that loses a bit is refused."""
    tensors = dict(layout.repack(standard))
    restored = layout.restore(tensors)
    for name, tensor in restored.items():
        if name not in standard or not _same_bits(tensor, standard[name]):
            raise MoEError(
                f"the {layout.name} layout of backend {backend!r} does not give {name} back; "
                "expected restore to undo repack"
            )
    placeholders = {name: _placeholder(tensor) for name, tensor in restored.items()}
    return Repacked(backend, layout, tensors, placeholders)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _same_bits(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.equal(*(_copy(one).view(-1).view(torch.uint8) for one in (found, expected)))


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    """All ones are NaN in every type of float and scale, so reading it is never silent."""
    ones = torch.full((like.itemsize,), 0xFF, dtype=torch.uint8, device=like.device)
    return ones.view(like.dtype).expand(like.shape)
