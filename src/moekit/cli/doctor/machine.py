"""The versions and the hardware that a report is about. It holds no name of a host or a user."""

import dataclasses
import platform
from importlib import metadata
from typing import Any

import torch

import moekit
from moekit.cli.common import format_bytes
from moekit.tuning.records import gpu_of

# By the name that each is imported under, since several distributions may provide one.
_LIBRARIES = (
    *("triton", "llvmlite", "transformers", "vllm", "sglang"),
    *("deep_gemm", "flashinfer", "deep_ep", "mooncake"),
)


def versions() -> dict[str, str]:
    """Of what is installed. No library is imported for it."""
    found = {
        "moekit": moekit.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    providers = metadata.packages_distributions()
    names = (name for library in _LIBRARIES for name in providers.get(library, ()))
    return found | {name: metadata.version(name) for name in names}


def hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        more = {"memory_bytes": memory, "count": torch.cuda.device_count()}
        return {"type": device.type, **dataclasses.asdict(gpu_of(device)), **more}
    if device.type != "cpu":
        return {"type": device.type}
    from moekit.kernels.cpu import isa  # which loads LLVM

    kernels = isa.best()
    return {"type": "cpu", "kernels": kernels and kernels.name, "threads": torch.get_num_threads()}


def describe(hardware: dict[str, Any]) -> str:
    if hardware["type"] == "cuda":
        return (
            f"{hardware['name']}: sm_{hardware['architecture']}, {hardware['num_sms']} SMs, "
            f"{format_bytes(hardware['memory_bytes'])}; {hardware['count']} visible"
        )
    if hardware["type"] == "cpu":
        return f"cpu, with {hardware['kernels'] or 'no'} kernels; threads: {hardware['threads']}"
    return hardware["type"]
