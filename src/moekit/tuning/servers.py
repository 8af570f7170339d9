"""The tuned files of vLLM and SGLang, as tiles for the kernel that runs everything."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from moekit.errors import MoEError
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import KernelConfig, Kernels, Problem

# Their tags for our formats: a dtype, then a block shape or a per-channel flag.
_TAGS = {
    "16-bit": ("",),
    "32-bit": (",dtype=float32",),
    "fp8-tensor": (",dtype=fp8_w8a8",),
    "fp8-tensor+none": (",dtype=fp8_w8a16",),
    "fp8-channel": (",dtype=fp8_w8a8,per_channel_quant=True", ",dtype=fp8_w8a8"),
    "fp8-channel+none": (",dtype=fp8_w8a16",),
    "int8": (",dtype=int8_w8a16",),
    "int8+int8-token": (",dtype=int8_w8a8,per_channel_quant=True", ",dtype=int8_w8a8"),
}


def find(folder: Path, problem: Problem, triton: str) -> list[Path]:
    """Best first: this Triton's folder, those of others from the newest on, then no version."""
    gpu = problem.gpu.name
    devices = {gpu.replace(" ", "_")} | ({"NVIDIA_H200"} if "H200" in gpu else set())
    # SGLang counts INT4's intermediate size in bytes.
    sizes = [
        problem.intermediate,
        *([problem.intermediate // 2] * problem.format.startswith("int4")),
    ]
    names = [
        f"E={problem.experts},N={size},device_name={device}{tag}.json"
        for size in sizes
        for device in sorted(devices)
        for tag in _tags(problem.format)
    ]
    versioned = [*folder.glob("triton_*"), *folder.glob("configs/triton_*")]

    def rank(path: Path) -> tuple[bool, list[int]]:
        parts = re.findall(r"\d+", path.name)
        return ".".join(parts[:2]) == triton, [int(part) for part in parts]

    folders = [*sorted(versioned, key=rank, reverse=True), folder]
    return [place / name for place in folders for name in names if (place / name).is_file()]


def _tags(format: str) -> tuple[str, ...]:
    weights = format.partition("+")[0]
    if weights.startswith("int4"):
        group = weights.split("-")[1]
        return tuple(f",dtype=int4_w4a16{block}" for block in (*_blocks("0", group), ""))
    if weights.startswith("fp8-block"):
        side = weights.rpartition("-")[2]
        return tuple(f",dtype=fp8_w8a8{block}" for block in _blocks(side, side))
    return _TAGS.get(format) or _TAGS.get(weights, ())


def _blocks(rows: str, columns: str) -> tuple[str, str]:
    return f",block_shape=[{rows},{columns}]", f",block_shape=[{rows}, {columns}]"


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it finds the encoding and skips a BOM
    except RecursionError:
        raise MoEError("it is nested too deeply; expected a JSON object of entries") from None
    if not isinstance(content, dict):
        raise MoEError(f"it holds a {type(content).__name__}; expected a JSON object")
    return content


def read(path: Path, problem: Problem, kernels: Kernels) -> dict[int, KernelConfig]:
    """SGLang's `_down` file, where there is one, gives the second GEMM its own tiles."""
    ups, separate = _entries(path), path.with_name(f"{path.stem}_down.json")
    downs = _entries(separate) if separate.is_file() else ups
    configs, kernel = {}, next(one.name for one in kernels.values() if one.runs_everything)
    for count, (block_m, up) in ups.items():
        down = downs[min(downs, key=lambda other: abs(other - count))][1]
        # Their first GEMM's block_n runs over gate and up, where ours counts one of the two.
        block_n = max(16, up.block_n // 2) if problem.gated else up.block_n
        configs[count] = KernelConfig(
            kernel, block_m, dataclasses.replace(up, block_n=block_n), down
        )
    return configs


def _entries(path: Path) -> dict[int, tuple[int, Tile]]:
    entries = {}
    for count, entry in read_object(path).items():
        if count != "triton_version":
            try:
                sizes = [entry[f"BLOCK_SIZE_{axis}"] for axis in "MNK"]
                sizes += [entry.get("num_stages", 3), entry.get("num_warps", 4)]
            except (KeyError, TypeError):
                sizes = [None]
            if any(type(size) is not int for size in sizes):
                raise MoEError(f"{path.name} has no whole BLOCK_SIZE_M, N and K at {count} tokens")
            entries[int(count)] = (sizes[0], Tile(*sizes[1:]))
    if not entries:
        raise MoEError(f"{path.name} has no entries")
    return entries
