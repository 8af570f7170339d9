"""Time moekit and each of vLLM's backends side by side, or transformers' if vLLM is absent.

    python benchmarks/compare.py benchmarks/results [--only qwen3-30b/bf16] [--tokens 1 32]

It writes speed.csv, and from it the chart and the tables. docs/speed.md gives the method.
With --resume it goes on from the speed.csv that is there.
"""

import argparse
import csv
import dataclasses
import fnmatch
import functools
import gc
import importlib
import importlib.util
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import moekit
from moekit.backends.triton.schedule import Schedule
from moekit.backends.triton.variants import KERNELS
from moekit.experts import backend_of, description_of
from moekit.measuring.accuracy import exact_output
from moekit.measuring.figures import check
from moekit.measuring.timing import Ceilings, measure_ceilings, time_calls, work_of
from moekit.measuring.workloads import (
    REAL_SKEW,
    SHAPES,
    STANDARD,
    TOKENS,
    Workload,
    random_batches,
    random_layer,
)

PEER = "vllm" if importlib.util.find_spec("vllm") and torch.cuda.is_available() else "transformers"
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
OFF_GRID = (
    ("olmoe", "bf16"),
    ("glm-4.5-air", "fp8-block"),
    ("llama-4-scout", "bf16"),
    ("granite-1b", "bf16"),
    ("nemotron-3-super-tp2", "nvfp4"),
)
OFF_GRID_TOKENS = (1, 3, 200, 1000)
SKEWED_TOKENS = (32, 2048)
# With three routes in four being holes, four times these tokens give a standard cell's rows.
HOLED_SHAPE, HOLED_TOKENS = "qwen3-30b", (8, 128, 2048)
OPTIONS = {
    "moekit-invariant": moekit.Options(batch_invariant=True),
    "moekit-w4a8": moekit.Options(input_format="fp8-token"),
    "moekit-deep_gemm": moekit.Options(backend="deep_gemm", input_format="fp8-group128"),
}
WORKER_BYTES = 7 << 30  # of the GPU, for a process that builds layers and compiles
FIELDS = ("shape", "format", "suite", "tokens", "contender", "us")
FIELDS += ("floor_us", "error", "peak_bytes", "kernel")


class Cell(NamedTuple):
    suite: str
    tokens: int

    @property
    def skew(self) -> float:
        return REAL_SKEW if self.suite == "skewed" else 0.0


class Job(NamedTuple):
    """One contender on one workload. All meet their cells in the same order, the largest first."""

    shape: str
    format: str
    contender: str
    cells: tuple[Cell, ...]

    @property
    def workload(self) -> Workload:
        return Workload.named(SHAPES[self.shape], self.format)


def peer() -> Any:
    return importlib.import_module(f"{PEER}_peer")


def jobs_of(shape: str, format: str, tokens: list[int] | None) -> list[Job]:
    def cells(suite: str, counts: tuple[int, ...]) -> tuple[Cell, ...]:
        kept = counts if tokens is None else set(counts) & set(tokens)
        return tuple(Cell(suite, count) for count in sorted(kept, reverse=True))

    if (shape, format) in OFF_GRID:
        shared = cells("off-grid", OFF_GRID_TOKENS)
        contenders = {"moekit": shared}
    else:
        shared = cells("standard", TOKENS) + cells("skewed", SKEWED_TOKENS)
        others = ["untuned", "portable"]
        others += ["invariant"] if format in ("bf16", "fp8-block") else []
        others += ["w4a8"] if format in ("int4", "mxfp4") else []
        others += ["deep_gemm"] if format == "fp8-block" and PEER == "vllm" else []
        contenders = {"moekit": shared}
        if DEVICE.type == "cuda":
            contenders |= {f"moekit-{name}": cells("standard", TOKENS) for name in others}
        if shape == HOLED_SHAPE:
            contenders["moekit-holes"] = cells("standard", HOLED_TOKENS)
    contenders |= {f"{PEER}-{name}": shared for name in peer().backends(SHAPES[shape], format)}
    return [Job(shape, format, name, chosen) for name, chosen in contenders.items() if chosen]


def switch_off_hopper(schedule: Schedule) -> None:
    """Leave the kernels that an Ada GPU would have."""
    ada = schedule.call._replace(gpu=dataclasses.replace(schedule.call.gpu, architecture=89))
    for name in schedule.problem.kernels:
        if reason := KERNELS[name].declines(ada):
            schedule.distrust(name, reason)


def build_moekit(job: Job) -> tuple[Workload, moekit.MoE]:
    workload, shape = job.workload, job.workload.shape
    layer = random_layer(workload, DEVICE, OPTIONS.get(job.contender))
    if job.contender in ("moekit-untuned", "moekit-portable"):
        schedule = backend_of(layer.experts).schedule(shape.top_k, workload.dtype)
        schedule.forget_file()
        if job.contender == "moekit-portable":
            switch_off_hopper(schedule)
    if job.contender != "moekit-holes":
        return workload, layer
    local, ids = description_of(layer.experts), torch.arange(4 * shape.experts, device=DEVICE)
    expert_map = torch.where(ids < shape.experts, ids, -1)
    experts = moekit.Experts(gate=local.gate, up=local.up, down=local.down, expert_map=expert_map)
    wider = dataclasses.replace(workload, shape=dataclasses.replace(shape, experts=len(ids)))
    return wider, moekit.MoE(moekit.Router(len(ids), shape.top_k), experts)


def peak_bytes(call: Callable[[], object]) -> int | None:
    """The most that a call adds to the GPU's memory, its output included."""
    if DEVICE.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@functools.lru_cache(1)
def exact_outputs(workload: Workload) -> dict[Cell, torch.Tensor]:
    """Filled by the first of moekit's contenders. The others have the same weights and batches."""
    return {}


def rows_of(job: Job, ceilings: Ceilings | None) -> Iterator[dict[str, Any]]:
    """Without `ceilings`, each cell only runs once, which compiles it."""
    if ours := job.contender.startswith("moekit"):
        workload, layer = build_moekit(job)
    else:
        workload, backend = job.workload, job.contender.partition("-")[2]
        layer = peer().Layer(workload.shape, job.format, backend, DEVICE)
    call = (lambda x, logits: layer(x, logits=logits)) if ours else layer
    unchecked = []
    for cell in job.cells:
        tokens = cell.tokens * (4 if job.contender == "moekit-holes" else 1)
        batches = random_batches(workload, tokens, DEVICE, cell.skew)
        peak = peak_bytes(functools.partial(call, *batches[0]))
        row = {**job._asdict(), **cell._asdict()}
        if cell == Cell("standard", max(TOKENS)):
            row["peak_bytes"] = peak
        if ceilings is None:
            continue
        row["us"] = f"{time_calls(call, batches, DEVICE, graph=ours or layer.capturable):.1f}"
        if ours:
            unchecked.append((cell, row, batches[0]))
        else:
            yield row
    # Between two cells, the reference's work would heat the GPU for one side only.
    for cell, row, batch in unchecked:
        exact = exact_outputs(workload)
        if cell not in exact:
            exact[cell] = exact_output(layer, batch)
        error, kernel = check(layer, batch, exact[cell])
        floor = work_of(layer, len(batch[0]), workload.dtype).floor(ceilings)
        yield row | {"floor_us": f"{floor:.1f}", "error": f"{error:.4f}", "kernel": kernel}


def run(job: Job, ceilings: Ceilings | None = None) -> list[dict[str, Any]]:
    rows = []
    try:
        for row in rows_of(job, ceilings):
            rows.append(row)
    except Exception:  # one contender's failure must not cost the other figures
        outcome = "failed:" if ceilings else "did not compile ahead, and gets another try alone:"
        print(*job[:3], outcome, traceback.format_exc(limit=-3)[-900:], flush=True)
    if not job.contender.startswith("moekit"):
        gc.collect()  # vLLM's layers hold cycles
    torch.cuda.empty_cache()
    return rows


def compile_all(jobs: list[Job]) -> None:
    fitting = torch.cuda.get_device_properties(DEVICE).total_memory // WORKER_BYTES
    workers = max(1, min(fitting, len(os.sched_getaffinity(0)) - 2))
    slowest_first = sorted(
        jobs, key=lambda job: ("moekit" in job.contender, "humming" not in job.contender)
    )
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run, slowest_first))


def resumed(table: Path, jobs: list[Job]) -> tuple[list[dict[str, str]], list[Job]]:
    """The rows to keep, and the jobs that are left.

    A workload with a figure missing starts over, so that each ratio is taken side by side.
    """
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    done = {
        (row["shape"], row["format"], row["contender"], row["suite"], int(row["tokens"]))
        for row in rows
    }
    again = {job[:2] for job in jobs for cell in job.cells if (*job[:3], *cell) not in done}
    kept = [row for row in rows if (row["shape"], row["format"]) not in again]
    return kept, [job for job in jobs if job[:2] in again]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of shape/format")
    parser.add_argument("--tokens", nargs="+", type=int, help="some of the usual counts")
    parser.add_argument("--contenders", nargs="+", default=["*"], help="such as moekit 'vllm-*'")
    parser.add_argument("--resume", action="store_true", help="keep the finished workloads")
    arguments = parser.parse_args()
    jobs = [
        job
        for workload in (*STANDARD, *OFF_GRID)
        if any(part in "/".join(workload) for part in arguments.only)
        for job in jobs_of(*workload, arguments.tokens)
        if any(fnmatch.fnmatch(job.contender, pattern) for pattern in arguments.contenders)
    ]
    if not jobs:
        parser.error("--only, --tokens and --contenders leave nothing to time")
    table, kept, failed = arguments.folder / "speed.csv", [], []
    if arguments.resume and table.exists():
        kept, jobs = resumed(table, jobs)
    if DEVICE.type == "cuda":
        compile_all(jobs)
    ceilings = measure_ceilings(DEVICE, torch.bfloat16)
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", ceilings, flush=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with table.open("w", buffering=1) as file:
        writer = csv.DictWriter(file, FIELDS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept)
        for job in jobs:
            writer.writerows(rows := run(job, ceilings))
            print(*job[:3], *(row["us"] for row in rows), flush=True)
            failed += [job[:3]] * (len(rows) < len(job.cells))
    importlib.import_module("report").write(table)
    if failed:
        raise SystemExit(f"not measured in full: {failed}")


if __name__ == "__main__":
    main()
