"""Noticing ranks that are out of step, with no host sync.

A stamp is two int32 values on the device: the layer's number, and a digest of what its ranks must
have in common. Every exchange carries one from each rank, and is valid only if all are equal.
"""

import torch

from moekit.errors import MoEError

STAMP_SIZE = 2
# An fp32 all-reduce carries values of this many bits exactly.
STAMP_BITS = 24
# In place of a layer's number, from a rank that is not in an exchange.
SETTING_UP = -1


def blank_stamps(device: torch.device, *ranks: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(*ranks, STAMP_SIZE, dtype=torch.int32, device=device)


def stamps_differ(stamps: torch.Tensor) -> torch.Tensor:
    """Of `[ranks, STAMP_SIZE]` stamps, as a boolean on their device."""
    return (stamps != stamps[0]).any()


class StampCheck:
    """Keeps the last stamps that differed, until `check` reads them."""

    def __init__(self, ranks: int, device: torch.device) -> None:
        self._seen = blank_stamps(device, ranks)

    def note(self, stamps: torch.Tensor) -> torch.Tensor:
        """Gives `stamps_differ(stamps)`."""
        differ = stamps_differ(stamps)
        torch.where(differ, stamps.int(), self._seen, out=self._seen)
        return differ

    def fault(self) -> MoEError | None:
        """It syncs, and clears the record."""
        fault = out_of_step(self._seen.tolist())
        if fault is not None:
            self._seen.zero_()
        return fault


def out_of_step(stamps: list[list[int]]) -> MoEError | None:
    """The error for every rank's stamp, if they differ."""
    rank = next((rank for rank, stamp in enumerate(stamps) if stamp != stamps[0]), None)
    if rank is None:
        return None
    first, other = (
        "was setting up, rebalancing or closing"
        if number == SETTING_UP
        else f"called layer {number}"
        for number in (stamps[0][0], stamps[rank][0])
    )
    if first == other:
        return MoEError(
            f"ranks 0 and {rank} of the group called layers with different settings or "
            "placements, or different copies of a layer; expected every rank to make the same "
            "changes, and to call the same layers in the same order"
        )
    return MoEError(
        f"the ranks are out of step: rank 0 of the group {first} while rank {rank} {other}; "
        "expected every rank to call the same layers in the same order, even after an error"
    )
