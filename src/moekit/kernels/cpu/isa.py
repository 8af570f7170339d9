"""The instruction sets that the kernels are compiled for, and which of them a processor has."""

import functools
from dataclasses import dataclass

import torch
from llvmlite import binding


@dataclass(frozen=True)
class InstructionSet:
    """`lanes` counts the fp32 values of a vector. `features` are LLVM's names for what it needs."""

    name: str
    lanes: int
    features: tuple[str, ...]

    def has(self, feature: str) -> bool:
        return feature in self.features


# It uses no processor's own intrinsics. On Arm, LLVM makes each vector a pair of NEON registers.
GENERIC = InstructionSet("generic", 8, ())
AVX2 = InstructionSet("AVX2", 8, ("avx2", "fma", "f16c", "bmi2"))
AVX512 = InstructionSet("AVX-512", 16, (*AVX2.features, "avx512f", "avx512bw", "avx512vl"))
AVX512_VNNI = InstructionSet("AVX-512 VNNI", 16, (*AVX512.features, "avx512dq", "avx512vnni"))
AVX512_BF16 = InstructionSet("AVX-512 BF16", 16, (*AVX512_VNNI.features, "avx512bf16"))
AMX = InstructionSet("AMX", 16, (*AVX512_BF16.features, "amx-tile", "amx-bf16"))

INSTRUCTION_SETS = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX2, GENERIC)


@functools.cache
def supported() -> tuple[InstructionSet, ...]:
    """Those that this processor runs, the fastest first."""
    architecture = binding.get_process_triple().partition("-")[0]
    if architecture in ("aarch64", "arm64"):
        return (GENERIC,)
    # Without F16C, LLVM converts fp16 by calling a compiler's runtime, which may be missing.
    if architecture != "x86_64" or not (host := binding.get_host_cpu_features()).get("f16c"):
        return ()
    found = [isa for isa in INSTRUCTION_SETS if all(map(host.get, isa.features))]
    # Linux gives a process the tile registers only when it asks.
    return tuple(isa for isa in found if isa is not AMX or torch.cpu._init_amx())


def best() -> InstructionSet | None:
    """The fastest that is no wider than torch's own kernels, which ATEN_CPU_CAPABILITY limits."""
    capability = torch.backends.cpu.get_cpu_capability()
    allowed = {"AVX512": INSTRUCTION_SETS, "AVX2": (AVX2, GENERIC)}.get(capability, (GENERIC,))
    return next((isa for isa in supported() if isa in allowed and not _is_slow(isa)), None)


@functools.cache
def _is_slow(isa: InstructionSet) -> bool:
    """Intel's bf16 dot products are slower than its fp32 FMAs. Only AMD's processors have SSE4a."""
    return isa is AVX512_BF16 and not binding.get_host_cpu_features()["sse4a"]
