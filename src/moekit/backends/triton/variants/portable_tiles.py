"""The portable GEMM's tiles, where no file has tuned them."""

import dataclasses
from collections.abc import Iterator

from moekit.backends.triton.kernel import power_above, usual_block_m
from moekit.kernels.gemm.tile import Tile
from moekit.tuning.records import Problem

INVARIANT_BLOCK_M = 16  # the least that every GPU gives to the MMA instruction of its large tiles
_THIN = 256  # a K that is over in a step or two


def _has_large_mma(problem: Problem) -> bool:
    """Whether four warps multiply together, with an operand that stays in shared memory."""
    return problem.gpu.architecture // 10 in (9, 10)


def _is_w8a8(problem: Problem) -> bool:
    """Whether tiles that are compute bound multiply 8-bit operands as they are stored."""
    names = problem.format.split("+")  # of the weights, and of activations other than "auto"
    if names[-1] == "int8-token":
        return all(name.startswith("int8") for name in names)
    is_coarse = (name.startswith("fp8") and not name.endswith(("-32", "-64")) for name in names)
    return all(is_coarse) and problem.gpu.architecture >= 89


def block_m_for(problem: Problem, tokens: int) -> int:
    load = problem.load(tokens)
    if problem.weight_bits >= 16:
        is_large = True
    elif _is_w8a8(problem):
        is_large = _has_large_mma(problem) and problem.intermediate > _THIN
    else:
        # Three programs of 64 rows share an SM and hide each other's decoding, so the larger tile
        # gains only where little of it is padding.
        is_filled = 80 <= load <= 112 or load >= 192
        is_large = _has_large_mma(problem) and problem.weight_bits == 4 and is_filled
    return min(128 if is_large else 64, usual_block_m(load))


def default_tile(problem: Problem, block_m: int, up: bool) -> Tile:
    if problem.value_bits == 32:
        tile = Tile(64, 32, 3, 8 if block_m > 64 else 4)
    elif block_m <= 32:
        tile = _memory_bound(problem, block_m, up)
    else:
        tile = _compute_bound(problem, block_m, up)
    return _fitted(problem, block_m, tile, up)


def invariant_tile(problem: Problem, block_m: int, up: bool) -> Tile:
    """Tiles under which every sum has the same terms in the same order, whatever `block_m` is.

    Only K is summed over, and one program takes all of it. So the order is fixed by `block_k`,
    which gives the chunks and their planes, and by the MMA instruction. Triton picks the same one
    for all tiles that have four or eight warps, and 64 rows or more in their left operand.
    """
    block_k = max(default_tile(problem, 64, up).block_k, 512 // problem.weight_bits)
    if block_m > 32:
        tile = default_tile(problem, block_m, up)
    else:
        thin = problem.size_k(up) <= _THIN
        tile = Tile(64, block_k, 4 if thin else 5, 4, 4 if thin else 1)
    return _fitted(problem, block_m, dataclasses.replace(tile, block_k=block_k), up)


def other_tiles(problem: Problem, block_m: int, up: bool) -> Iterator[Tile]:
    """Those worth the tuner's time."""
    block_k = min(128, max(32, power_above(problem.size_k(up))))
    others: list[tuple[int, ...]]
    if block_m > 32:
        others = [(64, 128, 3, 4), (64, 64, 4, 4), (128, 64, 4, 8), (128, 128, 3, 8)]
    elif problem.size_k(up) <= 2 * _THIN:
        others = [(128, block_k, 3, 4, 1), (128, block_k, 3, 4, 4), (64, block_k, 4, 4, 4)]
    else:
        others = [(16, 512, 3, 1), (32, 256, 3, 2), (64, 128, 3, 2), (64, 256, 3, 4)]
    return (Tile(*sizes) for sizes in others)


def _memory_bound(problem: Problem, block_m: int, up: bool) -> Tile:
    """Two warps use `mma.sync` on every GPU, which a narrow tile waits less for."""
    size_k, bits = problem.size_k(up), problem.weight_bits
    # With a short K, a program takes several blocks of rows, to pay for its start-up.
    if size_k <= 2 * _THIN and bits == 16:
        blocks = power_above(min(4, 512 // power_above(size_k), problem.size_k(not up) // 256))
        block_n = 64 if up and problem.gated else 128
        return Tile(block_n, min(128, max(32, power_above(size_k))), 3, 4, blocks)
    if size_k <= _THIN:
        block_k = min(1024 // bits if block_m < 32 else 128, max(64, power_above(size_k)))
        return Tile(64, block_k, 3, 2, 4)
    if block_m == 32:
        return Tile(64, 128, 3, 2 if bits == 4 and not (up and problem.gated) else 4)
    if bits == 4 and block_m == 16:
        # With fewer rows, a step would copy more of the activations than of the weights.
        return Tile(64, 256, 3, 2)
    if bits == 4 and problem.size_k(not up) <= _THIN:
        return Tile(16, 256, 4, 1)
    return Tile(32, 256 if bits < 16 or _has_large_mma(problem) else 128, 3, 2)


def _compute_bound(problem: Problem, block_m: int, up: bool) -> Tile:
    """With a gate, a program has two accumulators of `block_n` rows."""
    block_n = 64 if up and problem.gated else 128
    is_large, has_large_mma = block_m > 64, _has_large_mma(problem)
    blocks = 4 if problem.size_k(up) <= _THIN else 1
    if problem.weight_bits == 16:
        if is_large:
            return Tile(2 * block_n, 64 if has_large_mma else 32, 4, 8)
        return Tile(block_n, 64, 4 if block_n == 64 else 3, 4)
    if _is_w8a8(problem):
        if not has_large_mma:
            return Tile(128, 128, 3, 8, blocks)
        if is_large:
            return Tile(2 * block_n, 128, 4 if block_n == 64 else 3, 8)
        return Tile(block_n, 128, 3 if blocks > 1 else 4, 4, blocks)
    if not has_large_mma and (problem.weight_bits == 8 or block_n == 128):
        # `mma.sync` holds a step's activations in registers, and more would spill.
        return Tile(block_n, 64, 4, 4, blocks)
    if is_large:
        if blocks > 1:
            return Tile(block_n, 64, 3, 4, blocks)
        return Tile(block_n, 128, 2, block_n // 16)  # a warp for each 16 rows of an accumulator
    return Tile(block_n, 128, 3, 4, blocks)


def shared_bytes(problem: Problem, block_m: int, tile: Tile, up: bool, value_bits: int) -> int:
    """Of the pipeline's stages, if activations have `value_bits`."""
    x = tile.block_k * block_m * value_bits // 8
    weights = tile.block_k * tile.block_n * problem.weight_bits // 8
    steps = -(-problem.size_k(up) // tile.block_k) * tile.blocks_per_program
    # A stage that `mma.sync` has read into registers is free for the next copy.
    buffers = tile.num_stages if _has_large_mma(problem) else max(1, tile.num_stages - 1)
    return min(buffers, steps) * (x + weights * (2 if up and problem.gated else 1))


def _fitted(problem: Problem, block_m: int, tile: Tile, up: bool) -> Tile:
    """`block_k` stays, as `invariant_tile` needs."""
    value_bits = 8 if _is_w8a8(problem) and block_m >= 64 else problem.value_bits
    most = problem.gpu.shared_bytes * 7 // 8  # the output passes through it too
    while shared_bytes(problem, block_m, tile, up, value_bits) > most:
        if tile.num_stages > 3 or tile.block_n <= 64:
            tile = dataclasses.replace(tile, num_stages=tile.num_stages - 1)
        else:
            tile = dataclasses.replace(tile, block_n=tile.block_n // 2)
    return tile
