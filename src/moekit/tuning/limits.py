"""Which tiles each kernel can be built with."""

import dataclasses

from moekit.kernels.hopper.pipeline import WIDTHS, pipeline_of
from moekit.kernels.tile import Tile
from moekit.tuning.records import Card, Config, Problem

_BLOCKS = (1, 2, 4, 8, 16)
_MOST_STAGED = 16384
_REGISTERS = (0, 64, 80, 96, 128)
# What each kernel allows of a config's tokens and of its tiles' fields. Others have one value.
_CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "portable": {
        "tokens": (8, 16, 32, 64, 128, 256),
        "rows": (16, 32, 64, 128, 256),
        "depth": (32, 64, 128, 256, 512),
        "stages": tuple(range(1, 9)),
        "warps": (1, 2, 4, 8),
        "blocks": _BLOCKS,
    },
    "token": {
        "rows": (2, 4, 8, 16),
        "depth": (1, 2, 4),
        "stages": (1, 2),
        "warps": _BLOCKS,
        "blocks": _BLOCKS,
        "reach": (1, 2, 4),
        "registers": _REGISTERS,
    },
    "packed": {
        "tokens": tuple(WIDTHS),
        "rows": (64, 128),
        "depth": (64, 128, 256),
        "stages": tuple(range(2, 9)),
        "warps": (4, 8),
        "blocks": _BLOCKS,
        "reach": (1, 2, 4),
        "registers": _REGISTERS,
    },
    "wide": {
        "tokens": (128, 192),
        "rows": (256,),
        "depth": (128,),
        "stages": (3, 4),
        "warps": (4,),
        "reach": (1, 2),
        "hints": (0, 1, 2),
    },
}


def find_fault(config: Config, problem: Problem, card: Card) -> str | None:
    """Why `config` cannot run, if it cannot."""
    if config.kernel not in _CHOICES:
        return f"kernel is {config.kernel!r}; expected one of {tuple(_CHOICES)}"
    kernel, tokens = config.kernel, config.tokens
    if not problem.takes(config):
        return None  # the schedule passes it over
    return tile_fault(problem, card, kernel, tokens, config.up, up=True) or tile_fault(
        problem, card, kernel, tokens, config.down, up=False
    )


def tile_fault(
    problem: Problem, card: Card, kernel: str, tokens: int, tile: Tile, *, up: bool
) -> str | None:
    for name, value in {"tokens": tokens, **vars(tile)}.items():
        allowed = _CHOICES[kernel].get(name, (0,) if name in ("registers", "hints") else (1,))
        if type(value) is not int or value not in allowed:
            return f"the {kernel} kernel's {name} is {value!r}; expected one of {allowed}"
    if kernel == "token":
        if up and tile.stages > 1 and problem.hidden > _MOST_STAGED:
            return f"{tile} stages its token, which can have up to {_MOST_STAGED} columns"
        return f"{tile} has more blocks than warps" if tile.blocks > tile.warps else None
    sums = tile.rows * (1 << tokens.bit_length() - 1)  # less a second piece, which fits beside
    if kernel == "packed":
        if tile.rows < 16 * tile.warps:
            return f"a tile of {tile.rows} rows is too small for {tile.warps} warps"
        if tile.blocks > 1 and -(-problem.columns(up) // tile.depth) % tile.reach:
            return f"the blocks of {tile} do not end with a whole fetch"
        if problem.block_scales and tokens.bit_count() > 1:
            return f"tokens is {tokens}; with blocks of scales, expected a power of two"
        if problem.block_scales and tile.depth > 128:
            return f"{tile} is deeper than a block of scales"
        sums *= 4 if problem.block_scales else 2  # decoding needs half of the registers
    elif kernel == "portable" and up and problem.gated:
        sums *= 2
    if kernel != "wide" and sums > 256 * 32 * tile.warps:
        return f"the sums of {tile} by {tokens} tokens do not fit in registers"
    if kernel == "portable" and problem.weight_bits == 8:
        problem = dataclasses.replace(problem, value_bits=8)  # as activations may be rounded
    if (needed := shared_bytes(problem, kernel, tokens, tile, up=up)) > card.shared_bytes:
        return f"{tile} needs {needed} bytes of shared memory; the card has {card.shared_bytes}"
    return None


def shared_bytes(problem: Problem, kernel: str, tokens: int, tile: Tile, *, up: bool) -> int:
    """About what a program's stages take. The compiler has the last word."""
    if kernel == "wide":
        return tile.stages * (256 + tokens) * 128 + tokens * 256 + (3 << 10)
    columns, gated = problem.columns(up), up and problem.gated
    x = tile.depth * tokens * problem.value_bits // 8
    weights = tile.depth * tile.rows * problem.weight_bits // 8
    if kernel == "packed":
        plan = pipeline_of(tile, tokens, columns, gated=gated, stepwise=problem.block_scales)
        groups = tile.depth * tile.rows // 8  # two words a block, of scales and zero points
        return plan.stages * x + plan.slots * tile.reach * (weights + groups)
    steps = -(-columns // tile.depth) * tile.blocks
    return min(tile.stages, steps) * (x + weights * (2 if gated else 1))
