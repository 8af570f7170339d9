"""How the packed kernel keeps its steps supplied. This file imports without Triton."""

from dataclasses import dataclass

from moekit.kernels.tile import Tile

# For each tile size, the token counts that a tile is rounded up to. Each is a copy of the kernel's
# code. Below 64 tokens time goes to decoding, so a width between two powers of two gains little.
WIDTHS = {
    8: (8,),
    16: (8, 16),
    32: (16, 32),
    64: (16, 32, 64),
    96: (32, 64, 80, 96),
    128: (32, 64, 96, 128),
    144: (32, 64, 96, 128, 144),
    256: (64, 128, 256),
    272: (64, 128, 256, 272),
}


@dataclass(frozen=True)
class Pipeline:
    """A program takes `tile.blocks` runs of rows in turn, each in steps of `tile.depth` columns."""

    tile: Tile
    outputs: int  # columns that one run of rows gives
    widths: tuple[int, ...]  # 0, then the token counts that a tile is rounded up to
    steps: int  # of one run
    pending: int  # WGMMAs that stay in flight from one step to the next
    batch: int  # runs of 16 columns that are decoded while the ones before are multiplied
    ahead: int  # steps that are being fetched
    stages: int  # of the tokens, which are read only once if `ahead` covers all steps
    slots: int  # of the weights
    registers: int | None  # the most that a thread may have, if the tile does not say
    read_once: bool  # see `moekit.kernels.eviction`


def pipeline_of(
    tile: Tile, tokens: int, columns: int, *, gated: bool, stepwise: bool, read_once: bool = False
) -> Pipeline:
    """`stepwise`: whether each step's products get a scale of their own."""
    steps, pending, registers = -(-columns // tile.depth), 0, None
    if tokens >= 64 and tile.stages > 2 and not stepwise:
        # Each holds its weights' registers. Short of those, ptxas runs every WGMMA alone.
        pending = 1 if tile.rows > 16 * tile.warps else 2
        if tokens == 64 and tile.stages * tile.depth <= 256 and tile.warps == 4:
            registers = 168  # for a third program on a processor, as shared memory allows
    # With WGMMAs pending, the stage just multiplied is still being read and cannot be refilled.
    ahead = min(tile.blocks * steps, tile.stages - bool(pending))
    fetches = tile.blocks * -(-steps // tile.reach)
    slots = min(fetches, -(-(ahead - 1) // tile.reach) + 1)
    outputs = tile.rows // 2 if gated else tile.rows
    widths = [width for width in WIDTHS[tokens] if not stepwise or width.bit_count() == 1]
    stages = min(steps, tile.stages)
    # With WGMMAs pending, ptxas would run those of a longer batch one at a time.
    batch = 1 if pending else 64 * tile.warps // tile.rows
    return Pipeline(
        tile,
        outputs,
        (0, *widths),
        steps,
        pending,
        batch,
        ahead,
        stages,
        slots,
        registers,
        read_once,
    )
