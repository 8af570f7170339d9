"""Finding a layer's fastest right config for each token count."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.schedule import activation_formats
from moekit.backends.triton.variants import KERNELS
from moekit.errors import MoEError
from moekit.experts import description_of
from moekit.kernels import BuildError
from moekit.layer import MoE
from moekit.measuring.accuracy import error_bound, exact_output, relative_error
from moekit.measuring.compiling import compile_config, compilers, weightless_layer
from moekit.measuring.timing import time_calls, work_of
from moekit.measuring.workloads import Workload, random_batches, random_layer
from moekit.router import scores_of
from moekit.routing import Scores
from moekit.tuning import files
from moekit.tuning.records import KernelConfig
from moekit.tuning.search import search_spaces

_FINALISTS = 4
_BREADTH = 3
_TRIAL_MICROSECONDS = 6000
# A search space that starts this far behind the best has never caught up.
_HOPELESS = 1.5


class Step(NamedTuple):
    """A token count that is done."""

    workload: Workload
    tokens: int
    path: Path
    config: KernelConfig
    microseconds: float | None  # None if the file had it already
    wrong: dict[KernelConfig, float]  # candidates that were rejected, with their errors


def tune(
    workloads: Sequence[Workload],
    counts: Sequence[int],
    folder: Path,
    device: torch.device,
    *,
    again: bool = False,
) -> Iterator[Step]:
    """Each workload's file is rewritten after every count, so that a stopped run can go on."""
    with compilers() as pool:
        jobs = [
            _WorkloadTuner(workload, counts, folder, pool, again=again) for workload in workloads
        ]
        for job in jobs:
            yield from job.run(device)


class _WorkloadTuner:
    """One workload. Its candidates start to compile at once."""

    def __init__(
        self, workload: Workload, counts: Sequence[int], folder: Path, pool: Executor, again: bool
    ) -> None:
        backend = TritonBackend(description_of(weightless_layer(workload).experts))
        problem = backend.schedule(workload.shape.top_k, workload.dtype).problem
        self.workload, self.counts = workload, counts
        self.path = folder / files.file_name(problem)
        self.entries = files.read_to_extend(self.path, problem, KERNELS)
        self.waits: dict[int, list[Future[None]]] = {}
        started: dict[tuple[KernelConfig, bool, int | None], Future[None]] = {}
        for tokens in counts if again else [one for one in counts if one not in self.entries]:
            self.waits[tokens] = []
            for space in search_spaces(problem, KERNELS, tokens):
                for index, config in enumerate(space.covering()):
                    # A GEMM differs only at one token, where the router is fused. The small kernels
                    # differ with every count, so a search space's first config compiles for each.
                    key = (config, tokens == 1, None if index else tokens)
                    if key not in started:
                        started[key] = pool.submit(compile_config, workload, tokens, config)
                    self.waits[tokens].append(started[key])

    def run(self, device: torch.device) -> Iterator[Step]:
        layer = random_layer(self.workload, device) if self.waits else None
        for tokens in self.counts:
            time, wrong = None, {}
            if layer is not None and tokens in self.waits:
                trials = Trials(self.workload, layer, tokens)
                wait(self.waits[tokens])
                self.entries[tokens] = trials.best()
                files.write(self.path, self.entries)
                time, wrong = trials.time(self.entries[tokens]), trials.wrong
            yield Step(self.workload, tokens, self.path, self.entries[tokens], time, wrong)


class Trials:
    """One token count's measurements."""

    def __init__(self, workload: Workload, layer: MoE, tokens: int) -> None:
        self.workload, self.layer, self.tokens = workload, layer, tokens
        self.backend = TritonBackend(description_of(layer.experts))
        self.schedule = self.backend.schedule(workload.shape.top_k, workload.dtype)
        self.device = self.backend.description.device
        batches = random_batches(workload, tokens, self.device)
        self.exact = exact_output(layer, batches[0])
        self.calls = [(x, scores_of(layer.router, logits, None)) for x, logits in batches]
        # Calls that read half a gigabyte find nothing in the cache, so few batches will do.
        if work_of(layer, tokens, workload.dtype).bytes_moved > 1 << 29:
            self.calls = self.calls[:4]
        self.times: dict[KernelConfig, float] = {}
        self.wrong: dict[KernelConfig, float] = {}  # with each one's error

    def best(self) -> KernelConfig:
        tried = search_spaces(self.schedule.problem, KERNELS, self.tokens)
        # The GPU has idled while kernels compiled, and the first time that it gives is too long.
        if self.time(tried[0].start) < math.inf:
            self.times[tried[0].start] = self._measure(tried[0].start, _TRIAL_MICROSECONDS)
        fastest = min(self.time(space.start) for space in tried)
        for start, ups, downs in tried:
            if not _HOPELESS * fastest < self.time(start) < math.inf:
                self._descend(start, ups, downs)
        finalists = sorted(self.times, key=self.time)[:_FINALISTS]
        finalists = [config for config in finalists if self.time(config) < math.inf]
        if not finalists:
            raise MoEError(f"no config builds and gives the right result at {self.tokens} tokens")
        # There and back, as the GPU slows while it heats.
        times = dict.fromkeys(finalists, 0.0)
        for config in (*finalists, *reversed(finalists)):
            times[config] += self._measure(config, 4 * _TRIAL_MICROSECONDS) / 2
        self.times |= times
        return min(finalists, key=self.time)

    def _descend(self, config: KernelConfig, ups: list[Any], downs: list[Any]) -> None:
        """One GEMM at a time. They overlap, so the best down tile can change the best up tile."""
        # At one token, which programs share a processor matters more than either tile.
        breadth = _BREADTH if self.tokens == 1 else 1

        def best(starts: list[KernelConfig], side: str, tiles: list[Any]) -> list[KernelConfig]:
            changes: list[dict[str, Any]] = [{side: tile} for tile in tiles]
            tried = (dataclasses.replace(start, **change) for start in starts for change in changes)
            leaders: dict[Any, KernelConfig] = {}
            for one in sorted(tried, key=self.time):
                leaders.setdefault(getattr(one, side), one)
            return list(leaders.values())[:breadth]

        best(best(best([config], "up", ups), "down", downs), "up", ups)

    def time(self, config: KernelConfig) -> float:
        """Microseconds: infinite if it does not build, or is wrong."""
        if config not in self.times:
            self.times[config] = (
                self._measure(config, _TRIAL_MICROSECONDS) if self._is_right(config) else math.inf
            )
        return self.times[config]

    def _run(self, config: KernelConfig, x: torch.Tensor, scores: Scores) -> torch.Tensor:
        return self.backend.pipeline(scores.rule.top_k).run(x, scores, config, summed=True)

    def _is_right(self, config: KernelConfig) -> bool:
        try:
            error = relative_error(self._run(config, *self.calls[0]), self.exact)
        except BuildError:
            return False
        format, _ = activation_formats(self.schedule.call, config)
        if error > error_bound(format):
            self.wrong[config] = error
        return config not in self.wrong

    def _measure(self, config: KernelConfig, budget: float) -> float:
        expected = min(self.times.values(), default=math.inf)
        replays = max(2, min(15, round(budget / (expected * len(self.calls)))))
        return time_calls(functools.partial(self._run, config), self.calls, self.device, replays)
