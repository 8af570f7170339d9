"""`--gpu-memory`: fitting a model into a GPU with an expert cache."""

import dataclasses
import re
import sys
from typing import Annotated, Any

import torch
import typer

from moekit.caching.budget import Footprint, bus_rate
from moekit.checkpoints.layers import Request
from moekit.cli.common import format_bytes
from moekit.errors import MoEError

GpuMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Such as 12GB. Experts that do not fit are fetched from host memory.",
        show_default="the free memory",
    ),
]
# What is planned for where the text is not known yet.
USUAL_PROMPT, USUAL_LENGTH = 2048, 4096
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}
_PCIE_4 = 25e9  # bytes a second that 16 lanes reach


def parse_size(text: str) -> int:
    found = re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", text.strip().lower())
    if found is None:
        raise MoEError(f"--gpu-memory is {text!r}; expected a number and GB, GiB, MB or MiB")
    return int(float(found[1]) * _UNITS[found[2]])


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def with_cache(request: Request, footprint: Footprint, budget: int | None) -> Request:
    """`request`, with an expert cache if the model does not fit the budget or the free memory."""
    free = free_bytes(request.device)
    budget = free if budget is None else min(budget, free)
    if (slots := footprint.slots_within(budget)) is None:
        raise MoEError(
            f"the model needs {format_bytes(footprint.least_bytes())} of GPU memory even with an "
            f"expert cache, and has {format_bytes(budget)}; use --quantize, or a shorter text"
        )
    if slots == footprint.experts:
        return request
    print(
        f"The model needs {format_bytes(footprint.gpu_bytes(footprint.experts))} of GPU memory and "
        f"has {format_bytes(budget)}, so the GPU caches {slots} of each layer's "
        f"{footprint.experts} experts.",
        file=sys.stderr,
    )
    return dataclasses.replace(request, expert_cache=slots)


def fit(footprint: Footprint, budget: int, device: torch.device) -> dict[str, Any]:
    """The "gpu" entry of `inspect`'s summary."""
    slots = footprint.slots_within(budget)
    entry = {
        "budget_bytes": budget,
        "needed_bytes": footprint.gpu_bytes(footprint.experts),
        "least_bytes": footprint.least_bytes(),
        "slots": slots,
    }
    if slots is None or slots == footprint.experts:
        return entry
    is_measured = is_gpu(device)
    rate = bus_rate(device) if is_measured else _PCIE_4
    speed = rate / footprint.fetched_bytes(slots)
    return entry | {"bus_rate": rate, "bus_is_measured": is_measured, "tokens_per_second": speed}


def fit_rows(entry: dict[str, Any]) -> list[tuple[str, str]]:
    budget, needed, least = (
        format_bytes(entry[f"{name}_bytes"]) for name in ("budget", "needed", "least")
    )
    if entry["slots"] is None:
        return [("GPU", f"does not fit {budget}: it needs {least} even with an expert cache")]
    if "bus_rate" not in entry:
        return [("GPU", f"fits {budget}: it needs {needed} for {USUAL_LENGTH} tokens")]
    bus = "this bus" if entry["bus_is_measured"] else "PCIe 4.0 x16"
    return [
        ("GPU", f"needs {needed}; fits {budget} with an expert cache of {entry['slots']} slots"),
        (
            "",
            f"{bus}, at {entry['bus_rate'] / 1e9:.0f} GB/s, allows "
            f"{entry['tokens_per_second']:.0f} tokens/s with uniform routing",
        ),
    ]
