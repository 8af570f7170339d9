"""The config for a layer that has no tuned file."""

import dataclasses
import math

from moekit.tuning.records import Card, Config, Problem
from moekit.tuning.tiles import power_above, tiles_of


def default_config(problem: Problem, card: Card, tokens: int) -> Config:
    """`tokens` counts only routes that are not holes, as `top_k` to a token."""
    load = problem.load(tokens)
    # The token kernel reads an expert again for each route, and decodes it again.
    sparse = tokens <= 8 and load <= (0.1 if problem.weight_bits == 4 else 0.3)
    if "token" in problem.kernels and (tokens == 1 or sparse):
        return first_config(problem, card, "token", 1)
    if "wide" in problem.kernels and load > 24:
        if load > 128:
            return first_config(problem, card, "wide", 128 if problem.stepwise else 192)
        config = first_config(problem, card, "wide", 128)
        # While experts fill one tile, time goes to reading weights, and longer runs read faster.
        up, down = (
            dataclasses.replace(tile, reach=2) if tile.stages == 4 else tile
            for tile in (config.up, config.down)
        )
        return Config("wide", 128, dataclasses.replace(up, hints=1), down)
    if "packed" in problem.kernels:
        broad = load > 384 and problem.intermediate > 512 and problem.weight_bits == 8
        broad &= not problem.block_scales
        return first_config(problem, card, "packed", 272 if broad else packed_width(problem, load))
    return first_config(problem, card, "portable", tile_width(load))


def _busy(load: float) -> float:
    """Enough tokens for nearly every expert, as a second tile reads the weights again."""
    return load + 1.5 * math.sqrt(load)


def tile_width(load: float) -> int:
    return min(128, max(8, power_above(_busy(load))))


def packed_width(problem: Problem, load: float) -> int:
    """As `tile_width`, in the finer steps that the packed kernel has from 64 tokens on."""
    busy = _busy(load)
    if problem.block_scales or busy <= 64:
        return tile_width(load)
    return 96 if busy <= 80 else 128 if busy <= 128 else 144


def first_config(problem: Problem, card: Card, kernel: str, tokens: int) -> Config:
    up, down = (tiles_of(problem, card, kernel, tokens, up=up)[0] for up in (True, False))
    return Config(kernel, tokens, up, down)
