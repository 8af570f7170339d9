"""Tiles from the shape and the card's limits, for layers that have no tuned file."""

import dataclasses
import math

from moekit.kernels.tile import Tile
from moekit.tuning.limits import shared_bytes
from moekit.tuning.records import Card, Config, Problem


def default_config(problem: Problem, card: Card, tokens: int) -> Config:
    """`tokens` counts only routes that are not holes, as `top_k` to a token."""
    load = tokens * problem.top_k / problem.experts  # the rows of an average expert
    if "token" in problem.kernels and tokens <= 2:
        return token_config(problem)
    if "wide" in problem.kernels and load > 24:
        return wide_config(problem)
    width = tile_width(load)
    if "packed" in problem.kernels and (
        problem.weight_bits == 4 or width > 16 or "mx" in problem.format
    ):
        return packed_config(problem, card, width)
    return portable_config(problem, card, width)


def tile_width(load: float) -> int:
    """Enough tokens for nearly every expert, as a second tile reads the weights again."""
    return min(128, max(8, _power_above(load + 2 * math.sqrt(load))))


def token_config(problem: Problem) -> Config:
    def tile(items: int, most_warps: int) -> Tile:
        warps = min(most_warps, _power_above(items / 4))
        return Tile(16, min(4, _power_above(items / warps)), 1, warps)

    def items(columns: int) -> int:
        return -(-columns * problem.weight_bits // 512)

    return Config(
        "token",
        1,
        tile(items(problem.hidden), 4),
        tile(problem.top_k * items(problem.intermediate), 8),
    )


def wide_config(problem: Problem) -> Config:
    def tile(columns: int) -> Tile:
        # Shallow tiles are mostly stores, which get the memory of a stage.
        return Tile(256, 128, 4 if columns > 256 else 3, 4)

    return Config("wide", 128, tile(problem.hidden), tile(problem.intermediate))


def packed_config(problem: Problem, card: Card, tokens: int) -> Config:
    if tokens <= 32:
        tile = Tile(128, 1024 // problem.weight_bits, 3, 4)
    else:
        tile = Tile(128, 64, 5, 4 if tokens <= 128 else 8)
    return _fitted(Config("packed", tokens, tile, tile), problem, card)


def portable_config(problem: Problem, card: Card, tokens: int) -> Config:
    def tile(columns: int, rows: int, halves: int) -> Tile:
        if tokens > 32:
            depth = 32 if problem.value_bits == 32 else 128 if problem.weight_bits == 8 else 64
            return Tile(128 // halves, depth, 4, 8 if tokens > 64 else 4)
        depth = min(128, max(32, _power_above(columns)))
        # A thin expert's programs take several blocks of rows, to amortise their start.
        blocks = max(1, min(4, 512 // _power_above(columns), rows // 256))
        return Tile(64, depth, 4, 4, _power_above(blocks))

    up = tile(problem.hidden, problem.intermediate, 2 if problem.gated else 1)
    down = tile(problem.intermediate, problem.hidden, 1)
    return _fitted(Config("portable", tokens, up, down), problem, card)


def _fitted(config: Config, problem: Problem, card: Card) -> Config:
    def fit(tile: Tile, up: bool) -> Tile:
        # Decoded operands and the output pass through shared memory too.
        room = card.shared_bytes * 3 // 4
        while shared_bytes(problem, config.kernel, config.tokens, tile, up=up) > room:
            if tile.stages > 3 or tile.depth <= 64:
                tile = dataclasses.replace(tile, stages=tile.stages - 1)
            else:
                tile = dataclasses.replace(tile, depth=tile.depth // 2)
        return tile

    return dataclasses.replace(config, up=fit(config.up, True), down=fit(config.down, False))


def _power_above(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()
