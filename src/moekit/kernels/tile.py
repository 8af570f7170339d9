"""How a GEMM is cut up. This file imports without Triton."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """One GEMM's share of work for a program. Each kernel's launcher says how it reads these."""

    rows: int  # of the weights
    depth: int  # columns in flight at a pipeline stage
    stages: int
    warps: int
    blocks: int = 1  # runs of `rows` that one program takes in turn

    def __str__(self) -> str:
        blocks = f"{self.blocks} x " if self.blocks > 1 else ""
        return f"{blocks}{self.rows}x{self.depth} ({self.stages} stages, {self.warps} warps)"
