"""What each of FlashInfer's fused kernels says about itself, and how it is called."""

import abc
from typing import ClassVar, NamedTuple

import torch

from moekit.backends.flashinfer.layout import Arrangement
from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.routing import Routing
from moekit.sizes import round_up

# Limits of the kernel that sorts the routes, which all of them share.
MOST_EXPERTS, LARGEST_TOP_K = 1024, 32
# The most tokens of one call, up to which FlashInfer sizes its buffers and tunes.
MOST_TOKENS = 8192


class PaddedRows(NamedTuple):
    """Contiguous rows in a kernel's format, as wide as its weights."""

    data: torch.Tensor
    block_scale: torch.Tensor | None = None  # [tokens, groups]
    tensor_scale: torch.Tensor | None = None  # an fp32 scalar


class Kernel(abc.ABC):
    """One layer on one kernel."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[int, ...]]
    functions: ClassVar[tuple[str, ...]]  # that it needs of FlashInfer
    weights: ClassVar[Format | None]  # None is bfloat16
    rows: ClassVar[Format | None]  # of both GEMMs' inputs
    takes_relu2: ClassVar[bool] = True
    arrangement: ClassVar[Arrangement]

    def __init__(self, layer: Description) -> None:
        assert layer.repacked is not None
        self.layer, self.tensors = layer, layer.repacked
        self.sizes = self.arrangement.sizes(layer)

    @abc.abstractmethod
    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        """`[tokens, sizes.output]` weighted sums in bf16.

        The ids are int32 indexes into the weights or -1, and none repeats within a token. The
        weights are fp32.
        """

    def describe(self) -> list[str]:
        return [f"{self.name}; activations: {self.rows or 'not quantized'}"]

    def declared_experts(self, top_k: int) -> int:
        """The sort wants a multiple of 4 above `top_k`. The extra experts count as other ranks'."""
        return round_up(max(self.layer.local_experts, top_k + 1), 4)


def bucket(tokens: int) -> int:
    """The top of a range of token counts, all of which FlashInfer gives the same kernel."""
    return 1 << (tokens - 1).bit_length() if tokens <= 256 else round_up(tokens, 256)
