"""Which rank holds which experts, and the tables that find them on the device.

Routing uses logical ids. Transports use physical ones, `rank * slots + slot`, where `slots` is
the most experts that a rank holds. Several slots may hold replicas of one expert.
"""

import itertools
from collections.abc import Sequence

import torch

from moekit.errors import MoEError

# For each rank, the logical id in each of its slots.
Placement = tuple[tuple[int, ...], ...]


def deal(total: int, ranks: int) -> list[int]:
    """`total` in nearly equal parts, the larger ones first."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def first_placement(order: str, experts: int, ranks: int, spare_slots: int) -> Placement:
    """Until the load is known, a rank's spare slots hold replicas of the next ranks' experts."""
    stops = list(itertools.accumulate(deal(experts, ranks), initial=0))
    held = [
        range(*stops[rank : rank + 2]) if order == "linear" else range(rank, experts, ranks)
        for rank in range(ranks)
    ]
    return tuple(
        tuple(itertools.islice(itertools.cycle(itertools.chain(*held[rank:], *held[:rank])), size))
        for rank, size in enumerate(deal(experts + spare_slots, ranks))
    )


def as_placement(given: Sequence[Sequence[int]], like: Placement, experts: int) -> Placement:
    """`given`, if it fills the slots of `like` and leaves no expert out."""
    try:
        placement = tuple(tuple(map(int, held)) for held in given)
    except (TypeError, ValueError):
        raise MoEError(f"placement is {given!r}; expected a list of ids for each rank") from None
    sizes, wanted = [len(held) for held in placement], [len(held) for held in like]
    if sizes != wanted:
        raise MoEError(f"placement has {sizes} experts a rank; expected {wanted}")
    if wrong := set(itertools.chain(*placement)) ^ set(range(experts)):
        fault = "lacks" if 0 <= min(wrong) < experts else "holds"
        raise MoEError(
            f"placement {fault} expert {min(wrong)}; expected each of 0 to {experts - 1}"
        )
    return placement


class Directory:
    """A placement on the device. Its tensors keep their addresses, for captured graphs."""

    def __init__(self, placement: Placement, experts: int, device: torch.device) -> None:
        most_replicas = sum(map(len, placement)) - experts + 1
        # The last row stands for every hole.
        with torch.inference_mode(False):
            self._slots = torch.empty(experts + 1, most_replicas, dtype=torch.int32, device=device)
            self._replicas = torch.empty(experts + 1, dtype=torch.int64, device=device)
        self.device = device
        self.write(placement)

    def write(self, placement: Placement) -> None:
        rows, width = self._slots.shape
        slots = max(map(len, placement))
        found: list[list[int]] = [[] for _ in range(rows)]
        for rank, held in enumerate(placement):
            for slot, expert in enumerate(held):
                found[expert].append(rank * slots + slot)
        self._slots.copy_(torch.tensor([row + [-1] * (width - len(row)) for row in found]))
        self._replicas.copy_(torch.tensor([len(row) or 1 for row in found]))

    def locate(self, ids: torch.Tensor, rank: int, *, batch_invariant: bool) -> torch.Tensor:
        """`[tokens, top_k]` logical ids, with holes as `experts`, to physical ones or -1.

        Tokens take an expert's replicas in turn. With `batch_invariant`, ranks do.
        """
        if self._slots.shape[1] == 1:
            return self._slots[:, 0][ids]
        turn = torch.arange(len(ids), device=ids.device)[:, None] * (not batch_invariant) + rank
        return self._slots[ids, turn % self._replicas[ids]]
