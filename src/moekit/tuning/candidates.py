"""The configs that the tuner tries."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moekit.kernels.tile import Tile
from moekit.tuning.defaults import packed_width, tile_width
from moekit.tuning.records import Card, Config, Problem
from moekit.tuning.tiles import tiles_of


class Family(NamedTuple):
    """One kernel and tile width. Its two GEMMs are tuned one after the other, from `start`."""

    start: Config
    ups: list[Tile]
    downs: list[Tile]

    def covering(self) -> list[Config]:
        """Few configs that between them have every tile."""
        start = self.start
        return [
            dataclasses.replace(start, up=up or start.up, down=down or start.down)
            for up, down in itertools.zip_longest(self.ups, self.downs)
        ]


def families(problem: Problem, card: Card, tokens: int) -> list[Family]:
    found = []
    for kernel, width in _widths(problem, tokens):
        ups, downs = (tiles_of(problem, card, kernel, width, up=up) for up in (True, False))
        found.append(Family(Config(kernel, width, ups[0], downs[0]), ups, downs))
    return found


def _widths(problem: Problem, tokens: int) -> Iterator[tuple[str, int]]:
    """The kernels that can win, each with its tokens a tile."""
    load = problem.load(tokens)
    if "token" in problem.kernels and (tokens == 1 or (tokens <= 16 and load <= 0.5)):
        yield "token", 1
        if tokens == 1:
            return
    if "wide" in problem.kernels and load >= 8:
        yield "wide", 128
        if load > 96 and not problem.stepwise:
            yield "wide", 192
        if load > 40:
            return
    kernel = "packed" if "packed" in problem.kernels else "portable"
    width_for = functools.partial(packed_width, problem) if kernel == "packed" else tile_width
    for width in sorted({width_for(load), width_for(0.7 * load)}):
        yield kernel, width
    if kernel == "packed" and load >= 192 and problem.weight_bits == 8 and not problem.block_scales:
        yield kernel, 272
