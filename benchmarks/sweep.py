"""Look for cliffs: published models' layers, with no tuned file, against the floor.

    python benchmarks/sweep.py benchmarks/results [--only kimi] [--tokens 1 8]

It writes sweep.csv, and names each cell that takes more than 1.5 times its floor plus 10 µs.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moekit import Activation, Format
from moekit.experts import backend_of
from moekit.measuring.accuracy import exact_outputs
from moekit.measuring.compiling import compile_layer, compilers
from moekit.measuring.figures import check
from moekit.measuring.timing import Ceilings, measure_ceilings, time_calls, work_of
from moekit.measuring.workloads import SHAPES, Shape, Workload, random_batches, random_layer

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128)
FIELDS = ("shape", "format", "tokens", "us", "floor_us", "error", "kernel")
_BIASED: dict[str, Any] = {"groups": (1, 1)}
_NEMOTRON = _BIASED | {"activation": "relu2", "gated": False}
_DEEPSEEK_V4 = _BIASED | {"activation": Activation("silu", limit=10), "scoring": "sqrt-softplus"}
_GPT_OSS: dict[str, Any] = {"activation": "swiglu-oai", "bias": True}

# Sizes are from each model's config, and the formats are those that it is published in.
LAYERS: list[tuple[str, Format | str, Shape]] = [
    ("deepseek-v4-flash-tp4", "mxfp4", Shape(256, 6, 4096, 512, **_DEEPSEEK_V4)),
    ("deepseek-v4-pro-tp8", "mxfp4", Shape(384, 6, 7168, 384, **_DEEPSEEK_V4)),
    ("gemma-4-26b", "bf16", Shape(128, 8, 2816, 704, "gelu-tanh")),
    ("gemma-4-26b", "nvfp4", Shape(128, 8, 2816, 704, "gelu-tanh")),
    ("glm-4.7-flash", "bf16", Shape(64, 4, 2048, 1536, **_BIASED)),
    ("glm-5-tp8", "fp8-block", Shape(256, 8, 6144, 256, **_BIASED)),
    ("glm-5-tp8", "nvfp4", Shape(256, 8, 6144, 256, **_BIASED)),
    ("gpt-oss-20b", "mxfp4", Shape(32, 4, 2880, 2880, **_GPT_OSS)),
    ("gpt-oss-120b-tp2", "mxfp4", Shape(128, 4, 2880, 1440, **_GPT_OSS)),
    ("kimi-k2-tp16", "fp8-block", Shape(384, 8, 7168, 128, **_BIASED)),
    ("kimi-k2.5-tp8", Format("int4", group=32), Shape(384, 8, 7168, 256, **_BIASED)),
    ("kimi-k3-tp16", "mxfp4", Shape(896, 16, 3584, 192, "situ", **_BIASED)),
    ("laguna-s-tp2", "fp8-block", Shape(256, 10, 3072, 512, **_BIASED)),
    ("llama-4-maverick-tp8", "bf16", Shape(128, 1, 5120, 1024)),
    ("minimax-m2.5-tp4", "fp8-block", Shape(256, 8, 3072, 384, **_BIASED)),
    ("minimax-m3-tp8", "bf16", Shape(128, 4, 6144, 384, "swiglu-oai", **_BIASED)),
    ("mixtral-8x22b-tp8", "bf16", Shape(8, 2, 6144, 2048)),
    ("nemotron-3-nano-tp2", "nvfp4", Shape(128, 6, 2688, 928, **_NEMOTRON)),
    ("nemotron-3-super-tp2", "nvfp4", SHAPES["nemotron-3-super-tp2"]),
    ("nemotron-3-super-tp4", "fp8-tensor", Shape(512, 22, 1024, 672, **_NEMOTRON)),
    ("nemotron-3-ultra-tp8", "nvfp4", Shape(512, 22, 2048, 640, **_NEMOTRON)),
    ("qwen3-235b-tp4", "fp8-block", Shape(128, 8, 4096, 384)),
    ("qwen3-235b-tp4", "nvfp4", Shape(128, 8, 4096, 384)),
    ("qwen3-235b-tp8", "bf16", Shape(128, 8, 4096, 192)),
    ("qwen3-coder-480b-tp16", "bf16", Shape(160, 8, 6144, 160)),
    ("qwen3.5-397b-tp4", "nvfp4", Shape(512, 10, 4096, 256)),
    ("qwen3.5-397b-tp8", "bf16", Shape(512, 10, 4096, 128)),
    ("step-3.7-flash-tp2", "fp8-block", Shape(288, 8, 4096, 640, **_BIASED)),
]


def workload_of(format: Format | str, shape: Shape) -> Workload:
    return Workload.named(shape, format) if isinstance(format, str) else Workload(shape, format)


def is_cliff(row: dict[str, Any]) -> bool:
    return float(row["us"]) > 1.5 * float(row["floor_us"]) + 10


def rows_of(
    workload: Workload, counts: list[int], device: torch.device, ceilings: Ceilings
) -> Iterator[dict[str, Any]]:
    layer = random_layer(workload, device)
    backend_of(layer.experts).schedule(workload.shape.top_k, workload.dtype).forget_file()
    batches = [random_batches(workload, tokens, device) for tokens in counts]
    times = [time_calls(lambda x, logits: layer(x, logits=logits), one, device) for one in batches]
    outputs = exact_outputs(layer, [one[0] for one in batches])
    for tokens, one, time, exact in zip(counts, batches, times, outputs, strict=True):
        error, kernel = check(layer, one[0], exact)
        floor = work_of(layer, tokens, workload.dtype).floor(ceilings)
        figures = {"us": f"{time:.1f}", "floor_us": f"{floor:.1f}", "error": f"{error:.4f}"}
        yield {"tokens": tokens, "kernel": kernel} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of shape/format")
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    arguments = parser.parse_args()
    chosen = [
        ({"shape": name, "format": str(format)}, workload_of(format, shape))
        for name, format, shape in LAYERS
        if any(part in f"{name}/{format}" for part in arguments.only)
    ]
    if not chosen:
        parser.error("--only leaves nothing to time")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    device, counts = torch.device("cuda", 0), arguments.tokens
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with compilers() as pool, (arguments.folder / "sweep.csv").open("w", buffering=1) as file:
        compiling = [pool.submit(compile_layer, workload, counts) for _, workload in chosen]
        ceilings = measure_ceilings(device, torch.bfloat16)
        print(torch.cuda.get_device_name(), ceilings, flush=True)
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        for (names, workload), compiled in zip(chosen, compiling, strict=True):
            compiled.result()
            rows = [names | row for row in rows_of(workload, counts, device, ceilings)]
            writer.writerows(rows)
            cells = (row["us"] + " (a cliff)" * is_cliff(row) for row in rows)
            print(*names.values(), *cells, flush=True)


if __name__ == "__main__":
    main()
