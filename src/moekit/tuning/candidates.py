"""The configs that the tuner tries."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moekit.kernels.tile import Tile
from moekit.tuning import defaults
from moekit.tuning.limits import find_fault
from moekit.tuning.records import Card, Config, Problem


class Family(NamedTuple):
    """One kernel and tile width. Its two GEMMs are tuned one after the other, from `start`."""

    start: Config
    ups: list[Tile]
    downs: list[Tile]

    def covering(self) -> list[Config]:
        """Few configs that between them have every tile."""
        pairs = itertools.zip_longest([self.start.up, *self.ups], [self.start.down, *self.downs])
        start = self.start
        return [
            dataclasses.replace(start, up=up or start.up, down=down or start.down)
            for up, down in pairs
        ]


def families(problem: Problem, card: Card, tokens: int) -> list[Family]:
    found = []
    for start in _starts(problem, card, tokens):
        tiles = {}
        for name in ("up", "down"):
            others = dict.fromkeys(_tiles(problem, start, up=name == "up"))
            tiles[name] = [
                tile
                for tile in others
                if tile != getattr(start, name)
                and not find_fault(dataclasses.replace(start, **{name: tile}), problem, card)  # type: ignore[arg-type]
            ]
        found.append(Family(start, tiles["up"], tiles["down"]))
    return found


def _starts(problem: Problem, card: Card, tokens: int) -> Iterator[Config]:
    load = tokens * problem.top_k / problem.experts
    if "token" in problem.kernels and load <= 1 and tokens <= 16:
        yield defaults.token_config(problem)
        if tokens == 1:
            return
    if "wide" in problem.kernels:
        yield defaults.wide_config(problem)
        if load > 32:
            return
    widths = {defaults.tile_width(load), defaults.tile_width(0.8 * load)}
    if "packed" in problem.kernels and load > 192:
        widths.add(256)
    for width in sorted(widths):
        if "packed" in problem.kernels:
            yield defaults.packed_config(problem, card, width)
        if "packed" not in problem.kernels or problem.format.startswith("fp8"):
            yield defaults.portable_config(problem, card, width)


def _tiles(problem: Problem, start: Config, *, up: bool) -> Iterator[Tile]:
    columns = problem.hidden if up else problem.intermediate
    if start.kernel == "token":
        items = -(-columns * problem.weight_bits // 512) * (1 if up else problem.top_k)
        for warps, depth in itertools.product((2, 4, 8, 16), (1, 2, 4)):
            if items / 16 <= warps * depth < 2 * items or (warps * depth >= 16 and items > 64):
                yield Tile(16, depth, 1, warps)
    elif start.kernel == "wide":
        yield from (Tile(256, 128, stages, 4) for stages in (3, 4) if columns <= 1024)
    elif start.kernel == "packed":
        line = 1024 // problem.weight_bits  # columns in 128 bytes
        sizes = [(128, line // 2, 3, 4), (128, line // 2, 4, 4), (128, line, 2, 4)]
        if start.tokens <= 32:
            sizes += [
                (64, line, 2, 4),
                (64, line, 3, 4),
                (64, line // 2, 4, 4),
                (256, line // 2, 3, 8),
            ]
        else:
            sizes += [
                (128, 64, 4, 4),
                (256, 64, 5, 8),
                (256, 128, 4, 8),
                (128, 128, 3, 8),
                (128, 128, 3, 4),
            ]
        yield from (Tile(*size) for size in sizes)
    elif start.tokens > 32:
        sizes = [
            (64, 64, 4, 4),
            (64, 128, 3, 4),
            (128, 64, 4, 8),
            (128, 128, 3, 8),
            (128, 64, 3, 4),
            (256, 64, 3, 8),
        ]
        yield from (Tile(*size) for size in sizes)
    elif columns <= 512:
        depth = min(128, max(32, 1 << (columns - 1).bit_length()))
        sizes = [
            (64, 4, 1),
            (64, 4, 2),
            (64, 4, 4),
            (64, 4, 8),
            (128, 3, 1),
            (128, 3, 2),
            (128, 3, 4),
        ]
        yield from (Tile(rows, depth, stages, 4, blocks) for rows, stages, blocks in sizes)
    else:
        sizes = [
            (16, 256, 4, 1),
            (16, 512, 3, 1),
            (32, 128, 5, 2),
            (32, 256, 3, 2),
            (64, 128, 3, 4),
            (64, 128, 5, 4),
            (64, 256, 3, 4),
            (128, 128, 3, 4),
        ]
        yield from (Tile(*size) for size in sizes)
