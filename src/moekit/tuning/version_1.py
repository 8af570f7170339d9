"""An entry of a tuned file of version 1, which keeps the names that it was released with."""

import dataclasses
from typing import Any

from moekit.errors import MoEError
from moekit.tuning.records import KernelConfig, Kernels

# Today's names, and the file's. Any other name is the same in both.
_KERNELS = {"gemv": "token", "weight_only": "packed", "persistent": "wide"}
_FIELDS = {
    "block_n": "rows",
    "block_k": "depth",
    "unroll_k": "depth",
    "num_stages": "stages",
    "num_warps": "warps",
    "blocks_per_program": "blocks",
    "warps_n": "blocks",
    "stages_per_fetch": "reach",
    "blocks_per_warp": "reach",
    "max_registers": "registers",
    "l2_hints": "hints",
}


def to_entry(config: KernelConfig) -> dict[str, Any]:
    up, down = (
        {_FIELDS.get(name, name): value for name, value in dataclasses.asdict(tile).items()}
        for tile in (config.up, config.down)
    )
    kernel = _KERNELS.get(config.kernel, config.kernel)
    return {"kernel": kernel, "tokens": config.block_m, "up": up, "down": down}


def from_entry(
    kernels: Kernels, /, kernel: str, tokens: int, up: dict[str, Any], down: dict[str, Any]
) -> KernelConfig:
    """An entry of another shape raises a `TypeError`, an `AttributeError` or a `KeyError`."""
    known = {_KERNELS.get(name, name): one for name, one in kernels.items()}
    if (found := known.get(str(kernel))) is None:
        raise MoEError(f"kernel is {kernel!r}; expected one of {tuple(known)}")
    names = {
        _FIELDS.get(one.name, one.name): one.name for one in dataclasses.fields(found.tile_type)
    }

    def tile(stored: dict[str, Any]) -> Any:
        # Every kernel's tiles were once written with "hints", as 0 where it has none.
        used = {key: one for key, one in stored.items() if (key, one) != ("hints", 0)}
        return found.tile_type(**{names[key]: one for key, one in used.items()})

    return KernelConfig(found.name, tokens, tile(up), tile(down))


def stored_name(field: str) -> str:
    """What a file calls `block_m` or a field of a tile."""
    return "tokens" if field == "block_m" else _FIELDS.get(field, field)
