"""A layer's config for each token count, from a tuned file or else the defaults."""

import dataclasses
import math

from moekit.tuning import files
from moekit.tuning.defaults import default_config, first_config
from moekit.tuning.records import Card, Config, Problem

_INVARIANT_TOKENS = 64


class Schedule:
    def __init__(self, problem: Problem, card: Card, *, batch_invariant: bool) -> None:
        self.problem, self.card = problem, card
        self._chosen: dict[tuple[int, bool], Config] = {}
        if batch_invariant:
            fixed = first_config(problem, card, "portable", _INVARIANT_TOKENS)
            self.tuned = files.Tuned("one for every batch, as batch_invariant asks", {1: fixed})
        else:
            self.tuned = files.find(problem, card)

    def config(self, tokens: int, *, planned: bool = False) -> Config:
        """`planned` rules out the token kernel, which only sums and cannot skip holes."""
        key = (step_of(tokens), planned)
        if key not in self._chosen:
            self._chosen[key] = self._choose(*key)
        return self._chosen[key]

    def forget_file(self) -> None:
        self.tuned = files.UNTUNED
        self._chosen.clear()

    def _choose(self, tokens: int, planned: bool) -> Config:
        kernels = tuple(name for name in self.problem.kernels if name != "token" or not planned)
        problem = dataclasses.replace(self.problem, kernels=kernels)
        if entries := self.tuned.entries:
            nearest = entries[min(entries, key=lambda count: abs(math.log(count / tokens)))]
            if problem.takes(nearest):
                return nearest
        return default_config(problem, self.card, tokens)


def step_of(tokens: int) -> int:
    """`tokens` rounded down to 1, 2, 3, 4, 6, 8, 12, ...: where configs can change."""
    spare = max(0, tokens.bit_length() - 2)
    return max(1, tokens >> spare << spare)
