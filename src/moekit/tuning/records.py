"""What tiles are chosen for, and what is chosen."""

import functools
from dataclasses import dataclass

import torch

from moekit.kernels.tile import Tile


@dataclass(frozen=True)
class Card:
    name: str
    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # that one program may use


@functools.cache
def card_of(device: torch.device) -> Card:
    """Weights that are not loaded yet count as being on the current card."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda")
    if device.type != "cuda" or not torch.cuda.is_available():
        return Card("no GPU", 0, 1, 99 << 10)
    found = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    shared = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(found.name, architecture, found.multi_processor_count, shared)


@dataclass(frozen=True)
class Problem:
    """One layer's experts and the kind of call, as far as they bear on speed."""

    experts: int  # on this card
    top_k: int
    hidden: int
    intermediate: int
    gated: bool
    format: str  # of the weights, and of the activations where that is not "auto"
    weight_bits: int
    value_bits: int  # of the layer's dtype
    kernels: tuple[str, ...]  # that can run it
    stepwise: bool = False  # whether the wide kernel would meet scales that change along a row

    @property
    def block_scales(self) -> bool:
        return "fp8-block" in self.format

    def takes(self, config: "Config") -> bool:
        """One tuned file serves calls that can use different kernels, such as bf16 and fp32."""
        crowded = config.kernel == "wide" and config.tokens == 192 and self.stepwise
        return config.kernel in self.kernels and not crowded

    def columns(self, up: bool) -> int:
        """Of the up projection's weights, or else the down projection's."""
        return self.hidden if up else self.intermediate

    def load(self, tokens: int) -> float:
        """The rows of an average expert."""
        return tokens * self.top_k / self.experts


@dataclass(frozen=True)
class Config:
    kernel: str  # "portable", or on Hopper "token", "packed" or "wide"
    tokens: int  # of a tile
    up: Tile
    down: Tile

    def __str__(self) -> str:
        return f"{self.kernel}, {self.tokens} tokens a tile, up {self.up}, down {self.down}"
