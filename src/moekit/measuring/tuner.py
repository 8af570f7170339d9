"""Finding a layer's fastest right config for a token count."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from concurrent.futures import Executor, Future

import torch

from moekit.backends.triton.backend import TritonBackend, failed_to_build
from moekit.backends.triton.support import rounding
from moekit.errors import MoEError
from moekit.layer import MoE
from moekit.measuring.accuracy import error_bound, exact_output, relative_error
from moekit.measuring.compiling import compile_config
from moekit.measuring.timing import time_calls
from moekit.measuring.workloads import Workload, random_batches
from moekit.routing import Scores
from moekit.tuning.candidates import families
from moekit.tuning.records import Card, Config, Problem

_FINALISTS = 3
_TRIAL_MICROSECONDS = 6000
# A family that starts this far behind the best has never caught up.
_HOPELESS = 1.5


def start_compiling(
    pool: Executor, workload: Workload, problem: Problem, card: Card, counts: Iterable[int]
) -> dict[int, list[Future[None]]]:
    """For each token count, the jobs that it waits for."""
    jobs: dict[tuple[Config, bool], Future[None]] = {}
    waits: dict[int, list[Future[None]]] = {}
    for tokens in counts:
        waits[tokens] = []
        for index, config in (
            (index, config)
            for family in families(problem, card, tokens)
            for index, config in enumerate(family.covering())
        ):
            # Only the small kernels around the GEMMs depend on the count, but for the fused router.
            key = (config, tokens == 1)
            if key not in jobs or index == 0:
                jobs[key] = pool.submit(compile_config, workload, tokens, config)
            waits[tokens].append(jobs[key])
    return waits


class Trials:
    """One token count's measurements."""

    def __init__(self, workload: Workload, layer: MoE, tokens: int) -> None:
        self.workload, self.layer, self.tokens = workload, layer, tokens
        self.backend = TritonBackend(layer.experts._describe())
        self.device = self.backend.description.device
        batches = random_batches(workload, tokens, self.device)
        self.exact = exact_output(layer, batches[0])
        self.calls = [(x, layer.router._scores(logits, None)) for x, logits in batches]
        self.times: dict[Config, float] = {}
        self.wrong: dict[Config, float] = {}  # with each one's error

    def best(self) -> Config:
        problem = self.backend.schedule(self.workload.shape.top_k, self.workload.dtype).problem
        tried = families(problem, self.backend.card, self.tokens)
        fastest = min(self.time(family.start) for family in tried)
        for start, ups, downs in tried:
            if not _HOPELESS * fastest < self.time(start) < math.inf:
                start = min(
                    [start, *(dataclasses.replace(start, up=up) for up in ups)], key=self.time
                )
                for down in downs:
                    self.time(dataclasses.replace(start, down=down))
        finalists = sorted(self.times, key=self.time)[:_FINALISTS]
        finalists = [config for config in finalists if self.time(config) < math.inf]
        if not finalists:
            raise MoEError(f"no config builds and gives the right result at {self.tokens} tokens")
        for config in finalists:
            self.times[config] = self._measure(config, 4 * _TRIAL_MICROSECONDS)
        return min(finalists, key=self.time)

    def time(self, config: Config) -> float:
        """Microseconds: infinite if it does not build, or is wrong."""
        if config not in self.times:
            self.times[config] = (
                self._measure(config, _TRIAL_MICROSECONDS) if self._is_right(config) else math.inf
            )
        return self.times[config]

    def _run(self, config: Config, x: torch.Tensor, scores: Scores) -> torch.Tensor:
        return self.backend.launches(scores.rule.top_k).run(x, scores, config, summed=True)

    def _is_right(self, config: Config) -> bool:
        try:
            error = relative_error(self._run(config, *self.calls[0]), self.exact)
        except Exception as failure:
            if failed_to_build(failure):
                return False
            raise
        format, _ = rounding(
            self.backend.description, self.backend.card, config, self.workload.dtype
        )
        if error > error_bound(format):
            self.wrong[config] = error
        return config not in self.wrong

    def _measure(self, config: Config, budget: float) -> float:
        expected = min(self.times.values(), default=math.inf)
        # A call of 300 microseconds reads far more than any cache holds, so few batches will do.
        calls = self.calls if expected < 300 else self.calls[:4]
        replays = max(1, min(15, round(budget / (expected * len(calls)))))
        return time_calls(functools.partial(self._run, config), calls, self.device, replays)
