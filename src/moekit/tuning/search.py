"""The configs that the tuner tries."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from moekit.tuning.records import KernelConfig, Kernels, Problem


class SearchSpace(NamedTuple):
    """One kernel and `block_m`. Its two GEMMs are tuned one after the other, from `start`."""

    start: KernelConfig
    ups: list[Any]
    downs: list[Any]

    def covering(self) -> list[KernelConfig]:
        """Few configs that between them have every tile."""
        start = self.start
        return [
            dataclasses.replace(start, up=up or start.up, down=down or start.down)
            for up, down in itertools.zip_longest(self.ups, self.downs)
        ]


def search_spaces(problem: Problem, kernels: Kernels, tokens: int) -> list[SearchSpace]:
    """Those of the kernels that can win."""
    found = []
    for name in problem.kernels:
        kernel = kernels[name]
        block_ms, decisive = kernel.candidates(problem, tokens)
        for block_m in block_ms:
            ups, downs = (kernel.legal_tiles(problem, block_m, up=up) for up in (True, False))
            found.append(SearchSpace(KernelConfig(name, block_m, ups[0], downs[0]), ups, downs))
        if decisive:
            break
    return found
