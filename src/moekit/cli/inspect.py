"""`moekit inspect`."""

import dataclasses
import json
from typing import Any

import torch

from moekit.checkpoints.footprint import footprint_of
from moekit.checkpoints.layers import format_numbers
from moekit.checkpoints.summary import summarize
from moekit.cli import common
from moekit.cli.common import format_bytes
from moekit.cli.gpu_memory import (
    USUAL_LENGTH,
    USUAL_PROMPT,
    GpuMemoryOption,
    fit,
    fit_rows,
    free_bytes,
    parse_size,
)
from moekit.options import Options


def inspect(
    model: common.ModelArgument,
    quantize: common.QuantizeOption = None,
    device: common.DeviceOption = None,
    dtype: common.DtypeOption = None,
    gpu_memory: GpuMemoryOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Print a model's MoE shape, format, memory and backend, without reading its weights.

    Example: moekit inspect ibm-granite/granite-3.1-1b-a400m-instruct --quantize nvfp4
    """
    budget = None if gpu_memory is None else parse_size(gpu_memory)
    checkpoint = common.open_model(model, headers_only=True)
    request = common.make_request(checkpoint, device, dtype, quantize, Options())
    on_meta = dataclasses.replace(request, device=torch.device("meta"))
    summary = summarize(checkpoint, on_meta, request.device)
    if budget is None and request.device.type == "cuda":
        budget = free_bytes(request.device)
    if budget is not None:
        footprint = footprint_of(checkpoint, request, USUAL_PROMPT, USUAL_LENGTH)
        summary["gpu"] = fit(footprint, budget, request.device)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        common.print_rows(_rows(summary))


def _rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    sizes = ("hidden", "latent", "intermediate", "shared")
    gating = "gated" if summary["gated"] else "non-gated"
    rows = [
        ("family", summary["family"]),
        ("MoE layers", f"{len(summary['moe_layers'])} of {summary['num_layers']}"),
        ("experts", f"{summary['num_experts']}, {gating} {summary['activation']}"),
        ("router", f"{summary['scoring']}, top-{summary['top_k']}"),
        ("sizes", ", ".join(f"{one} {size}" for one in sizes if (size := summary[f"{one}_size"]))),
        ("stored", f"{format_bytes(summary['stored_bytes'])}, {summary['dialect'] or 'plain'}"),
        (
            "memory",
            f"{format_bytes(summary['total_bytes'])}, of which routed experts "
            f"{format_bytes(summary['expert_bytes'])}",
        ),
    ]
    for group in summary["groups"]:
        where = f" in layers {format_numbers(tuple(group['layers']))}" * (
            len(summary["groups"]) > 1
        )
        rows.append(("format", group["format"] + where))
        rows.append(("backend", f"{group['backend']} (on {summary['device']})"))
        rows += [("", f"{name} declined: {reason}") for name, reason in group["declined"].items()]
    return rows + fit_rows(summary["gpu"]) if "gpu" in summary else rows
