"""How a GEMM is cut up. This file imports without Triton.

M runs over an expert's rows of activations, N over its weights' rows, and K over the columns of
both. `block_m` is the same for the up and the down GEMM, and so is part of a `KernelConfig`.
"""

from dataclasses import dataclass, fields


def _describe(tile: "Tile | GemvTile") -> str:
    """Each field that is not at its default."""
    values = ((one.name, getattr(tile, one.name), one.default) for one in fields(tile))
    return " ".join(f"{name}={value}" for name, value, default in values if value != default)


@dataclass(frozen=True)
class Tile:
    """One program's share of a grouped GEMM."""

    block_n: int
    block_k: int
    num_stages: int
    num_warps: int
    blocks_per_program: int = 1  # of `block_n` rows, which it takes in turn
    stages_per_fetch: int = 1  # whose weights are asked for together, as longer runs load faster
    max_registers: int = 0  # of a thread, or 0 for the compiler's choice
    l2_hints: int = 0  # 1 lets weights leave L2 first; 2 also keeps the tokens there

    __str__ = _describe


@dataclass(frozen=True)
class GemvTile:
    """One program's share of a matrix-vector product."""

    block_n: int  # rows that a warp reads at once
    unroll_k: int  # loads that each lane has in flight, for each row
    num_stages: int  # with 2, up takes its token through shared memory, and down loads a step ahead
    num_warps: int
    warps_n: int = 1  # that take different rows; the others split K
    blocks_per_warp: int = 1  # of `block_n` rows, which share their loads of the token
    max_registers: int = 0  # of a thread, or 0 for the compiler's choice

    __str__ = _describe


AnyTile = Tile | GemvTile
