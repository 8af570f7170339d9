"""What tiles are chosen for, what is chosen, and what tuning asks of a kernel."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 90 for sm_90
    num_sms: int
    shared_bytes: int  # that one program may use


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Weights that are not loaded yet count as being on the current GPU."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda")
    if device.type != "cuda" or not torch.cuda.is_available():
        return Gpu("no GPU", 0, 1, 99 << 10)
    found = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    shared = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(found.name, architecture, found.multi_processor_count, shared)


@dataclass(frozen=True)
class Problem:
    """One layer's experts, their GPU and the kind of call, as far as they bear on speed."""

    gpu: Gpu
    experts: int  # on this GPU
    top_k: int
    hidden: int
    intermediate: int
    gated: bool
    format: str  # of the weights, and of the activations where that is not "auto"
    weight_bits: int
    value_bits: int  # of the layer's dtype
    kernels: tuple[str, ...]  # that can run it, in the order of preference
    scales_along_k: bool = False  # whether W8A8 MMAs would meet scales that change along K

    @property
    def block_scales(self) -> bool:
        return "fp8-block" in self.format

    def size_k(self, up: bool) -> int:
        """Of the up GEMM, or else of the down GEMM."""
        return self.hidden if up else self.intermediate

    def load(self, tokens: int) -> float:
        """The rows of an average expert."""
        return tokens * self.top_k / self.experts


@dataclass(frozen=True)
class KernelConfig:
    kernel: str
    block_m: int
    up: Any  # each of the kernel's `tile_type`
    down: Any

    def __str__(self) -> str:
        return f"{self.kernel}, block_m={self.block_m}, up ({self.up}), down ({self.down})"


class Candidates(NamedTuple):
    """What a kernel wants tried for one token count."""

    block_ms: list[int]
    decisive: bool = False  # no kernel after it in the order of preference can win


class Tunable(Protocol):
    """The part of a `GemmKernel` that files and the search use."""

    name: ClassVar[str]
    tile_type: ClassVar[type]
    runs_everything: ClassVar[bool]

    def candidates(self, problem: Problem, tokens: int) -> Candidates: ...

    def legal_tiles(self, problem: Problem, block_m: int, *, up: bool) -> list[Any]: ...

    def config_fault(self, problem: Problem, config: KernelConfig) -> str | None: ...


Kernels = Mapping[str, Tunable]
