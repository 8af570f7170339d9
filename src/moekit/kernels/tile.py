"""How a GEMM is cut up. This file imports without Triton."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tile:
    """One GEMM's share of work for a program. Each kernel's launcher says how it reads these."""

    rows: int  # of the weights
    depth: int  # columns in flight at a pipeline stage
    stages: int
    warps: int
    blocks: int = 1  # runs of `rows` that one program takes
    reach: int = 1  # pieces of work that share one load
    registers: int = field(default=0, repr=False)  # a thread's most, or 0; for the compiler only
    hints: int = 0  # to L2: 1 lets weights leave first; 2 keeps tokens too

    def __str__(self) -> str:
        blocks = f"{self.blocks} x " if self.blocks > 1 else ""
        reach = f"x{self.reach}" if self.reach > 1 else ""
        limit = f", {self.registers} registers" if self.registers else ""
        hints = f", hints {self.hints}" if self.hints else ""
        counts = f"{self.stages} stages, {self.warps} warps{limit}{hints}"
        return f"{blocks}{self.rows}x{self.depth}{reach} ({counts})"
