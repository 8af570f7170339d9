"""vLLM's engine with and without the plug-in, on one GPU and random weights.

    python benchmarks/engine.py RESULTS STAGE [STAGE ...] [--seconds 400]

A stage is a comma-separated list of jobs that share the GPU. A job is TASK:MODEL:HOST[:nocompile].

    TASK   check  logprobs against transformers in fp32, on a checkpoint of 2 layers
           serve  the same through `vllm serve`
           time   48 layers. Timed jobs take turns, once all else in their stage has ended
    MODEL  bf16, fp8 or int4 (Qwen3-30B-A3B), or shared (grouped routing and a shared expert)
    HOST   stock or moekit

The folder RESULTS gets results.json and each job's log. docs/servers.md gives the commands.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from engine_records import Job, Records

HERE = Path(__file__).resolve().parent
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "2",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
SCORING_SECONDS = 40


def start(
    records: Records, name: str, script: str, *arguments: str, **variables: str
) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    with records.log(name).open("w") as log:
        return subprocess.Popen(
            [sys.executable, HERE / script, records.work, records.results, *arguments],
            env=os.environ | ENVIRONMENT | variables | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def end(process: subprocess.Popen[bytes]) -> int:
    """With the engine's own processes."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def run_stage(records: Records, jobs: list[Job], seconds: float) -> None:
    def started(job: Job) -> subprocess.Popen[bytes]:
        variables = {
            "MOEKIT_VLLM": str(int(job.host == "moekit")),
            "VLLM_CACHE_ROOT": str(records.work / "cache" / job.model / job.host),
        }
        return start(records, str(job), "engine_jobs.py", str(job), **variables)

    records.unmark("timing")
    began, running = time.monotonic(), {job: started(job) for job in jobs}
    try:
        while running:
            time.sleep(0.2)
            spent = time.monotonic() - began
            for job, process in list(running.items()):
                is_late = spent > seconds * (2 if records.has(f"{job} ready") else 1)
                if process.poll() is not None or is_late:
                    status = end(running.pop(job))
                    log = records.log(str(job)).read_text(errors="replace")
                    said = re.findall(r"moekit (?:runs|leaves).*", log)
                    records.note(str(job), status=status, wall_s=round(spent), log=said)
                    records.unmark(f"{job} ready")
            if all(records.has(f"{job} ready") for job in running):
                records.mark("timing")
    finally:
        for process in running.values():
            end(process)


def run(records: Records, stages: list[list[Job]], seconds: float) -> None:
    checked = sorted({job.model for jobs in stages for job in jobs if job.task != "time"})
    scorer = start(records, "scorer", "engine_scores.py", *checked) if checked else None
    try:
        for jobs in stages:
            run_stage(records, jobs, seconds)
    finally:
        if scorer is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                scorer.communicate(timeout=SCORING_SECONDS)
            end(scorer)


def print_ratios(results: dict[str, dict[str, Any]]) -> None:
    for name, figures in results.items():
        stock = results.get(name.replace(":moekit", ":stock"), {}) if ":moekit" in name else {}
        for key in [key for key in figures if key.endswith(", ms") and key in stock]:
            ratio = stock[key][1] / figures[key][1]
            print(f"{name}, {key}: stock's median over moekit's is {ratio:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("stages", nargs="+", type=Job.stage)
    parser.add_argument(
        "--seconds", type=float, default=400, help="a job that has not started by then is ended"
    )
    parser.add_argument(
        "--work", type=Path, help="an empty folder for checkpoints and vLLM's cache"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        records = Records((arguments.work or Path(scratch)).resolve(), arguments.results.resolve())
        for folder in records:
            folder.mkdir(parents=True, exist_ok=True)
        run(records, arguments.stages, arguments.seconds)
    results = records.merged()
    (records.results / "results.json").write_text(json.dumps(results, indent=1))
    for name, figures in results.items():
        print(name, {key: value for key, value in figures.items() if key != "kernels"})
    print_ratios(results)
    sys.exit(any(figures.get("status") for figures in results.values()))


if __name__ == "__main__":
    main()
