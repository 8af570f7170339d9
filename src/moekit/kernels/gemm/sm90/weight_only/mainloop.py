"""The shape of the weight-only GEMM's mainloop. This file imports without Triton."""

from dataclasses import dataclass

from moekit.kernels.gemm.tile import Tile

SPECIALIZED_BLOCK_N = 256  # the tiles of the persistent, warp-specialized form


@dataclass(frozen=True)
class Mainloop:
    """A program takes its blocks of `block_n` rows in turn, each in steps of `block_k` columns."""

    tile: Tile
    block_m: int
    outputs: int  # columns that one block of rows gives
    widths: tuple[int, ...]  # 0, then the row counts that a tile is rounded up to
    steps: int  # of one block
    pending: int  # WGMMAs that stay in flight from one step to the next
    batch: int  # runs of 16 columns that are decoded while the ones before are multiplied
    ahead: int  # steps that are being fetched
    stages: int  # of the activations, which are read only once if `ahead` covers all steps
    slots: int  # of the weights
    max_registers: int | None  # of a thread
    read_once: bool = False  # whether the weights leave L2 first
    in_fp8: bool = False  # whether the activations are, and so the MMAs
    token_groups: bool = False  # whether their scales change with each step
    folded: bool = False  # whether the FP8 weights hold their scales, as in `folding`

    @property
    def specialized(self) -> bool:
        return self.tile.block_n == SPECIALIZED_BLOCK_N

    @property
    def promotes(self) -> bool:
        """Whether FP8 MMAs go to a partial accumulator, which has to be awaited and scaled."""
        return self.token_groups or not self.folded
