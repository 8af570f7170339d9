"""Which tiles each kernel can be built with."""

from moekit.kernels.tile import Tile
from moekit.tuning.records import Card, Config, Problem

# Each kernel's tokens a tile, and its tiles' rows, depth and warps.
_CHOICES = {
    "portable": (
        (8, 16, 32, 64, 128, 256),
        (16, 32, 64, 128, 256),
        (32, 64, 128, 256, 512),
        (1, 2, 4, 8),
    ),
    "token": ((1,), (16,), (1, 2, 4, 8), (1, 2, 4, 8, 16)),
    "packed": ((8, 16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256, 512), (4, 8)),
    "wide": ((128,), (256,), (128,), (4,)),
}


def shared_bytes(problem: Problem, kernel: str, tokens: int, tile: Tile, *, up: bool) -> int:
    """About what a program's stages take. The compiler has the last word."""
    if kernel in ("token", "wide"):
        return 0 if kernel == "token" else tile.stages * (48 << 10) + (35 << 10)
    rows = tile.rows * (2 if kernel == "portable" and up and problem.gated else 1)
    scales = rows // 8 if problem.weight_bits < 16 and kernel == "packed" else 0
    stage = tile.depth * (
        rows * problem.weight_bits // 8 + tokens * problem.value_bits // 8 + scales // 2
    )
    steps = -(-(problem.hidden if up else problem.intermediate) // tile.depth) * tile.blocks
    return min(tile.stages, steps) * stage


def find_fault(config: Config, problem: Problem, card: Card) -> str | None:
    """Why `config` cannot run, if it cannot."""
    if config.kernel not in _CHOICES:
        return f"kernel is {config.kernel!r}; expected one of {tuple(_CHOICES)}"
    tokens, *sizes = _CHOICES[config.kernel]
    for up, tile in ((True, config.up), (False, config.down)):
        fields = {
            "tokens": (config.tokens, tokens),
            **dict(
                zip(
                    ("rows", "depth", "warps"),
                    zip((tile.rows, tile.depth, tile.warps), sizes, strict=True),
                    strict=True,
                )
            ),
            "stages": (tile.stages, (2, 3, 4) if config.kernel == "wide" else tuple(range(1, 9))),
            "blocks": (tile.blocks, (1, 2, 4, 8, 16) if config.kernel == "portable" else (1,)),
        }
        for name, (value, allowed) in fields.items():
            if type(value) is not int or value not in allowed:
                return (
                    f"the {config.kernel} kernel's {name} is {value!r}; expected one of {allowed}"
                )
        if config.kernel == "packed" and tile.rows < 16 * tile.warps:
            return f"a tile of {tile.rows} rows is too small for {tile.warps} warps"
        if config.kernel in ("portable", "packed"):
            halves = 2 if config.kernel == "portable" and up and problem.gated else 1
            if halves * tile.rows * config.tokens > 256 * 32 * tile.warps:
                return f"the sums of {tile} by {config.tokens} tokens do not fit in registers"
        needed = shared_bytes(problem, config.kernel, config.tokens, tile, up=up)
        if needed > card.shared_bytes:
            return f"{tile} needs {needed} bytes of shared memory; the card has {card.shared_bytes}"
    return None
