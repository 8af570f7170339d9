"""Each kernel's tiles for a shape and a card: the likeliest first, then those worth trying."""

import dataclasses
import math
from collections.abc import Iterator

from moekit.kernels.tile import Tile
from moekit.tuning.limits import shared_bytes, tile_fault
from moekit.tuning.records import Card, Problem

_BOTH_WAYS = 6  # of the token kernel's tiles, which are tried with one stage and with two
# Steps along the rows of `down`, from which a second warp pays however many blocks there are.
_LONG_WALK = 32


def tiles_of(problem: Problem, card: Card, kernel: str, tokens: int, *, up: bool) -> list[Tile]:
    """Only those that `limits` allows."""
    tiles = dict.fromkeys(_KERNELS[kernel](problem, card, tokens, up))
    return [tile for tile in tiles if not tile_fault(problem, card, kernel, tokens, tile, up=up)]


def power_above(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def _token(problem: Problem, card: Card, tokens: int, up: bool) -> Iterator[Tile]:
    tiles = list(dict.fromkeys(_token_shapes(problem, card, up)))
    # Only packed weights meet more of a token than L1 can supply. A deep tile has no registers to
    # spare for the next step's rows.
    twice = [problem.weight_bits < 16 if up else tile.depth == 1 for tile in tiles]
    for tile, second in zip(tiles, twice, strict=True):
        yield dataclasses.replace(tile, stages=1 + second)
    for tile, second in zip(tiles[:_BOTH_WAYS], twice, strict=False):
        yield dataclasses.replace(tile, stages=2 - second)


def _token_shapes(problem: Problem, card: Card, up: bool) -> Iterator[Tile]:
    def tile(rows: int, depth: int, more: int = 1, warps: int = 4, reach: int = 1) -> Tile:
        outputs = problem.top_k * problem.intermediate if up else problem.hidden
        blocks = outputs * (2 if up and problem.gated else 1) / (rows * reach)
        items = -(-size * rows // 1024) * (1 if up else problem.top_k)
        # Warps share a row until there are enough of them to keep memory busy.
        wanted = (9 if up else 13) * card.processors
        sharing = min(4, power_above(wanted / blocks), power_above(items / depth))
        if not up and items >= _LONG_WALK * depth:
            sharing = max(2, sharing)
        warps = max(warps, sharing * more)
        return Tile(rows, depth, 1, warps, warps // (sharing * more), reach)

    size, nibbles = problem.columns(up) * problem.weight_bits // 8, problem.weight_bits == 4
    # The longest runs of a row that leave few lanes idle. Longer ones load more of the token.
    choices = (2, 4, 8) if up and not nibbles else (4, 8)
    rows = next((rows for rows in choices if -size % (1024 // rows) <= size / 8), 16)
    depth = 1 if nibbles else 2
    yield from (tile(rows, depth), tile(rows, depth, 2), tile(rows, depth, warps=8))
    yield from (tile(2 * rows, depth), tile(2 * rows, 3 - depth), tile(rows, 2 * depth))
    yield Tile(16, 1 if up else 2, 1, 4 if up else 8)
    yield from (
        (Tile(8, 2, 1, 4, 4), Tile(2, 1, 1, 4, 2)) if up else (Tile(8, 2, 1, 4), Tile(4, 1, 1, 4))
    )
    yield from (tile(rows, 1), tile(rows, 1, 2), tile(2 * rows, depth, 2))
    yield from (tile(rows, 1, reach=2), tile(rows, 1, 2, reach=2), tile(2 * rows, 1, reach=2))
    yield tile(max(2, rows // 2), 1, 2, reach=2) if nibbles else tile(rows, 1, reach=4)
    # ptxas can take too many registers for one wave, or too few to keep loads in flight.
    for one in (tile(rows, 1, reach=2),) if nibbles else (tile(rows, 2), tile(rows, 2, 2)):
        yield dataclasses.replace(one, registers=80 if problem.weight_bits == 16 else 96)


def _wide(problem: Problem, card: Card, tokens: int, up: bool) -> Iterator[Tile]:
    if tokens > 128:
        yield from (Tile(256, 128, 3, 4, hints=hints) for hints in range(3 if up else 1))
        return
    # Shallow tiles are mostly stores, which get the memory of a stage.
    shallow = problem.columns(up) <= 256
    yield Tile(256, 128, 3 if shallow else 4, 4)
    yield Tile(256, 128, 4, 4, reach=1 if shallow else 2)
    yield Tile(256, 128, 4, 4, reach=1 if shallow else 2, hints=1)
    if up:
        yield from (Tile(256, 128, 4, 4, hints=1), Tile(256, 128, 4, 4, reach=2, hints=2))


def _packed(problem: Problem, card: Card, tokens: int, up: bool) -> Iterator[Tile]:
    columns, line = problem.columns(up), 1024 // problem.weight_bits  # columns in 128 bytes
    thin = columns <= 2 * line and not up  # such programs take several blocks, to earn their start
    if tokens >= 64:
        tokens = 64 if tokens == 64 else 128 if tokens < 256 else 256  # which share their tiles
        warps = 8 if tokens * (2 if problem.block_scales else 1) > 128 else 4
        if problem.block_scales:
            yield from (Tile(128, 128, 3, warps, 4 if thin else 1), Tile(128, 128, 3, 8, reach=2))
            return
        if thin:
            reach = math.gcd(line, columns) // 64
            yield from (Tile(128, 64, 5, warps, blocks, reach) for blocks in (4, 8))
            if tokens == 128:
                yield Tile(128, 64, 5, 8, 4, reach, 128)
        broad = [Tile(128, 64, 5 if warps == 8 else 4, warps, reach=line // 64)]
        if tokens <= 128:
            broad += [Tile(128, 64, 4, 8, reach=line // 64, registers=80 if tokens == 64 else 128)]
        # Two programs of eight warps hide a 4-bit decoder's stalls.
        yield from reversed(broad) if tokens == 128 and problem.weight_bits == 4 else broad
        if tokens == 64:
            yield Tile(128, 128, 3, 4, reach=line // 128)
            yield Tile(128, 128, 3, 8, reach=line // 64, registers=128)
        return
    depth = min(line, power_above(columns))
    if thin:
        several = [Tile(64, depth, 3, 4, 8), Tile(128, depth, 2, 4, 4)]
        yield from several if problem.weight_bits == 4 else reversed(several)
        yield Tile(128, depth, 3, 4, 8)
    if columns <= 4 * line:
        yield from (Tile(128, depth, 2, 4), Tile(64, depth, 3, 4))
    if not thin:
        # Memory serves 256 bytes of a row a tenth faster than 128, where rows straddle its lines.
        # With as many stages as a fetch has steps, their addresses are constants.
        reach = line // 64
        if tokens < 32 or reach == 2:
            yield Tile(64, 128, max(3, reach), 4, reach=reach)
        yield from (Tile(64, 128, 2, 4, reach=2), Tile(128, 128, reach, 8, reach=reach))
        yield from (Tile(128, 128, 2, 4, reach=2), Tile(128, line, 2, 4))
        if tokens < 32:
            yield Tile(64, line, 3, 4, reach=2) if line > 128 else Tile(64, 128, 4, 4, reach=4)
            yield Tile(64, line, 3, 4)
        else:
            yield from (Tile(64, 128, 3, 4, reach=2), Tile(128, 128, 2, 4, reach=reach))
        if problem.weight_bits == 4 and tokens > 8:
            # Decoding takes the time here, and more warps on a processor hide its stalls.
            yield Tile(64, 128, 2, 4, reach=2, registers=80)
            yield Tile(128, 64, 4, 4, reach=4, registers=128)
            yield Tile(128, 128, 2, 8, reach=2, registers=64 if tokens == 16 else 80)


def _portable(problem: Problem, card: Card, tokens: int, up: bool) -> Iterator[Tile]:
    columns = problem.columns(up)
    depth = min(128, max(32, power_above(columns)))
    others: list[tuple[int, ...]]
    if tokens > 32:
        depth = 32 if problem.value_bits == 32 else 128 if problem.weight_bits == 8 else 64
        first = Tile(64 if up and problem.gated else 128, depth, 4, 8 if tokens > 64 else 4)
        others = [(64, 128, 3, 4), (64, 64, 4, 4), (128, 64, 4, 8), (128, 128, 3, 8)]
    elif columns <= 512:
        # A thin expert's programs take several blocks of rows, to earn their start.
        rows = problem.intermediate if up else problem.hidden
        blocks = power_above(min(4, 512 // power_above(columns), rows // 256))
        first = Tile(64 if up and problem.gated else 128, depth, 3, 4, blocks)
        others = [(128, depth, 3, 4, 1), (128, depth, 3, 4, 4), (64, depth, 4, 4, 4)]
    else:
        first = Tile(32, 256, 3, 2) if tokens <= 16 else Tile(64, 128, 3, 4)
        others = [(16, 512, 3, 1), (32, 256, 3, 2), (64, 128, 3, 4), (64, 128, 4, 4)]
    yield _fitted(first, problem, card, tokens, up)
    yield from (Tile(*sizes) for sizes in others)


def _fitted(tile: Tile, problem: Problem, card: Card, tokens: int, up: bool) -> Tile:
    # Decoded operands and the output pass through shared memory too.
    while shared_bytes(problem, "portable", tokens, tile, up=up) > card.shared_bytes * 3 // 4:
        if tile.stages > 3 or tile.depth <= 64:
            tile = dataclasses.replace(tile, stages=tile.stages - 1)
        else:
            tile = dataclasses.replace(tile, depth=tile.depth // 2)
    return tile


_KERNELS = {"token": _token, "wide": _wide, "packed": _packed, "portable": _portable}
