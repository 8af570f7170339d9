"""One job of `engine.py`, in a process of its own."""

import contextlib
import functools
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine_models import VOCABULARY, config_of
from engine_records import Job, Records

# Batch sizes and prompt lengths. vLLM pads 3 and 50 to the size of a CUDA graph.
CHECKS = [(1, 300), *((1, 20 + n) for n in range(7)), (2, 20), (3, 20), (8, 20), (50, 40)]
GREEDY = {"temperature": 0, "ignore_eos": True}
CHECKED = GREEDY | {"max_tokens": 32, "logprobs": 0, "prompt_logprobs": 0}
DECODE_BATCHES = (1, 8, 64)
PREFILL = (16, 512)
WINDOW = 16  # decode steps
ROUNDS = {"decode 1": 5, "decode 8": 3, "prefill": 5, "decode 64": 2}

# A prompt with its continuation, and the logprob of each token but the first.
Row = tuple[list[int], list[float]]


def prompts(batch: int, length: int) -> list[list[int]]:
    generator = random.Random(batch * 100003 + length)
    return [[generator.randrange(VOCABULARY) for _ in range(length)] for _ in range(batch)]


def engine_options(records: Records, job: Job) -> dict[str, Any]:
    graphs: dict[str, Any] = {
        "decode_cudagraph_capture_request_sizes": [1, 2, 4, 8, 16, 32, 64],
        "prefill_cudagraph_capture_token_sizes": [64, 128],
    }
    if job.variant == "nocompile":
        graphs |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    options = {
        "skip_tokenizer_init": True,
        "attention_backend": "TRITON_ATTN",
        "max_model_len": 1024,
        "max_num_seqs": 64,
        "enable_prefix_caching": False,
        # The cache has a fixed size, so that engines can share the GPU.
        "gpu_memory_utilization": 0.02,
        "compilation_config": graphs,
        "worker_extension_cls": "engine_worker.Probe",
    }
    if job.task != "time":
        records.wait_for(f"{job.model} written")
        sizes = {"kv_cache_memory_bytes": 2**28, "max_num_batched_tokens": 2048}
        return options | sizes | {"model": str(records.work / job.model)}
    config, folder = config_of(job.model, small=False), records.work / "-".join(job)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return options | {
        "model": str(folder),
        "load_format": "random",
        "kv_cache_memory_bytes": config["num_hidden_layers"] * 2**25,
        "max_num_batched_tokens": 8192,
    }


class Engine:
    def __init__(self, records: Records, job: Job) -> None:
        from vllm import LLM, SamplingParams

        options, began = engine_options(records, job), time.perf_counter()
        self.llm, self._sampling = LLM(**options), SamplingParams
        records.note(str(job), startup_s=round(time.perf_counter() - began))

    def generate(self, inputs: list[list[int]], **settings: Any) -> list[Any]:
        requests = [{"prompt_token_ids": ids} for ids in inputs]
        sampling = self._sampling(detokenize=False, **(GREEDY | settings))
        return self.llm.generate(requests, sampling, use_tqdm=False)

    def rows(self, inputs: list[list[int]]) -> list[Row]:
        rows = []
        for output in self.generate(inputs, **CHECKED):
            ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
            tables = [*list(output.prompt_logprobs)[1:], *output.outputs[0].logprobs]
            pairs = zip(tables, ids[1:], strict=True)
            rows.append((ids, [table[token].logprob for table, token in pairs]))
        return rows

    def decode_ms(self, batch: int) -> list[float]:
        """Of a step, over windows in which the whole batch decodes. The first is left out."""
        engine = self.llm.llm_engine
        sampling = self._sampling(max_tokens=4 * WINDOW + 8, detokenize=False, **GREEDY)
        for ids in prompts(batch, 128):
            engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": ids}, sampling)
        stamps = []
        while engine.has_unfinished_requests():
            if len(engine.step()) == batch:
                stamps.append(time.perf_counter())
        windows = itertools.pairwise(stamps[WINDOW::WINDOW])
        return [1e3 * (last - first) / WINDOW for first, last in windows]

    def prefill_ms(self) -> list[float]:
        inputs, began = prompts(*PREFILL), time.perf_counter()
        self.generate(inputs, max_tokens=1)
        return [1e3 * (time.perf_counter() - began)]

    def decode_kernels(self) -> list[Any]:
        """Of 16 steps of one token."""
        self.llm.collective_rpc("start_trace")
        self.generate(prompts(1, 1), max_tokens=16)
        return self.llm.collective_rpc("kernels")[0]


def save_rows(records: Records, job: Job, rows: Callable[[list[list[int]]], list[Row]]) -> None:
    batches = []
    for batch, length in CHECKS:
        ids, logprobs = zip(*rows(prompts(batch, length)), strict=True)
        batches.append({"prompt_length": length, "ids": ids, "logprobs": logprobs})
    (records.work / f"{job}.rows").write_text(json.dumps(batches))


def check(records: Records, job: Job) -> None:
    engine = Engine(records, job)
    save_rows(records, job, engine.rows)
    records.note(str(job), kernels=engine.decode_kernels())


def measure(records: Records, job: Job) -> None:
    engine = Engine(records, job)
    timers = {f"decode {n}": functools.partial(engine.decode_ms, n) for n in DECODE_BATCHES}
    timers["prefill"] = engine.prefill_ms
    for timer in timers.values():
        timer()
    records.mark(f"{job} ready")
    records.wait_for("timing")
    for name, rounds in ROUNDS.items():
        times = []
        for _ in range(rounds):
            with records.turn():
                times += timers[name]()
        spread = (min(times), statistics.median(times), max(times))
        records.note(str(job), **{f"{name}, ms": [round(one, 3) for one in spread]})
    with records.turn():
        records.note(str(job), kernels=engine.decode_kernels())


def serve(records: Records, job: Job) -> None:
    from vllm.utils.network_utils import get_open_port

    options, port = engine_options(records, job), get_open_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", options.pop("model")]
    for key, value in (options | {"host": "127.0.0.1", "port": port}).items():
        flag = ("--no-" if value is False else "--") + key.replace("_", "-")
        text = value if isinstance(value, str) else json.dumps(value)
        command += [flag] if isinstance(value, bool) else [flag, text]
    server, address = subprocess.Popen(command), f"http://127.0.0.1:{port}"
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        with contextlib.suppress(OSError):
            client.open(f"{address}/health")
            break
        time.sleep(0.5)

    def rows(inputs: list[list[int]]) -> list[Row]:
        body = {"prompt": inputs, "return_token_ids": True, "return_tokens_as_token_ids": True}
        request = urllib.request.Request(
            f"{address}/v1/completions",
            json.dumps(body | CHECKED).encode(),
            {"Content-Type": "application/json"},
        )
        found = []
        for ids, choice in zip(inputs, json.load(client.open(request))["choices"], strict=True):
            pairs = zip(choice["prompt_logprobs"][1:], ids[1:], strict=True)
            before = [table[str(token)]["logprob"] for table, token in pairs]
            found.append((ids + choice["token_ids"], before + choice["logprobs"]["token_logprobs"]))
        return found

    save_rows(records, job, rows)


if __name__ == "__main__":
    own = Job.parse(sys.argv[3])
    task = {"check": check, "serve": serve, "time": measure}[own.task]
    task(Records(*map(Path, sys.argv[1:3])), own)
    os._exit(0)  # `engine.py` ends the engine's processes
