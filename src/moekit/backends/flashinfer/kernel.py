"""What each of FlashInfer's fused kernels says about itself, and how it is called."""

import abc
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import torch

from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.layout import Arrangement
from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.routing import Routing
from moekit.sizes import round_up

# The limit of the kernel that sorts the routes, which all of them share.
LARGEST_TOP_K = 32
# The most tokens of one call, up to which FlashInfer sizes its buffers and tunes.
MOST_TOKENS = 8192


class PaddedRows(NamedTuple):
    """Contiguous rows in a kernel's format, as wide as its weights."""

    data: torch.Tensor
    block_scale: torch.Tensor | None = None  # [tokens, groups]
    tensor_scale: torch.Tensor | None = None  # an fp32 scalar

    def repeated(self, times: int) -> "PaddedRows":
        """Each row, `times` times in a row."""
        if times == 1:
            return self
        # PyTorch copies an element at a time, so wider elements are faster.
        data = self.data.view(torch.int64).repeat_interleave(times, 0).view(self.data.dtype)
        scale = None if self.block_scale is None else self.block_scale.repeat_interleave(times, 0)
        return PaddedRows(data, scale, self.tensor_scale)


class Kernel(abc.ABC):
    """One layer on one kernel."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[int, ...]]
    functions: ClassVar[tuple[str, ...]]  # that it needs of FlashInfer
    weights: ClassVar[Format | None]  # None is bfloat16
    rows: ClassVar[Format | None]  # of both GEMMs' inputs
    takes_relu2: ClassVar[bool] = True
    most_experts: ClassVar[int] = 1024  # counting each slice as one
    arrangement: ClassVar[Arrangement]

    def __init__(self, layer: Description) -> None:
        assert layer.repacked is not None
        self.layer, self.tensors = layer, layer.repacked
        self.sizes = self.arrangement.sizes(layer)

    @classmethod
    def declines(cls, layer: Description) -> str | None:
        """A reason of its own, beyond those that follow from its attributes."""
        return None

    @abc.abstractmethod
    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        """`[tokens, sizes.output]` weighted sums in bf16, for the result of `local_routes`."""

    def route_bytes(self) -> int:
        """A bound on the temporaries of `run`, for each route."""
        return 16 * (self.sizes.hidden + self.sizes.intermediate)

    def variant(self, tokens: int, top_k: int) -> Hashable:
        """Calls with the same value need one warm-up between them."""
        return bucket(tokens)

    def describe(self) -> list[str]:
        return [f"{self.name}; activations: {self.rows or 'not quantized'}"]

    def declared_experts(self, top_k: int) -> int:
        """The sort wants a multiple of 4 above `top_k`. The extra experts count as other ranks'."""
        return round_up(max(self.layer.local_experts, top_k + 1), 4)

    def activation_type(self) -> int:
        types = library.module("tllm_enums").ActivationType
        return int(types.Relu2 if self.layer.gate is None else types.Swiglu)


def bucket(tokens: int) -> int:
    """The top of a range of token counts, all of which FlashInfer gives the same kernel."""
    if 256 < tokens <= 4096:
        return round_up(tokens, 256 if tokens <= 2048 else 512)
    return 1 << (tokens - 1).bit_length()
