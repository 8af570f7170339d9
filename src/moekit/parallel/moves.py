"""Moving experts between ranks, into the memory that they already have."""

import torch

from moekit.parallel.peers import Peers
from moekit.parallel.placement import Placement


def move_experts(buffers: list[torch.Tensor], old: Placement, new: Placement, peers: Peers) -> None:
    """A collective. Nothing is overwritten until everything has arrived."""
    sent: list[list[int]] = [[] for _ in old]  # for each rank, my slots that it gets
    filled: list[list[int]] = [[] for _ in old]  # for each rank, my slots that it fills
    holders: dict[int, list[int]] = {}
    for rank, held in enumerate(old):
        for expert in held:
            holders.setdefault(expert, []).append(rank)
    for rank, held in enumerate(new):
        for slot, expert in enumerate(held):
            if expert != old[rank][slot]:
                sources = holders[expert]
                source = rank if rank in sources else sources[rank % len(sources)]
                if source == peers.rank:
                    sent[rank].append(old[source].index(expert))
                if rank == peers.rank:
                    filled[source].append(slot)

    leaving, arriving = ([slot for slots in side for slot in slots] for side in (sent, filled))
    arrivals = []
    for buffer in buffers:
        outgoing = buffer.new_empty(len(leaving), buffer[0].numel())
        for row, slot in zip(outgoing, leaving, strict=True):
            row.view(buffer.shape[1:]).copy_(buffer[slot])
        arrivals.append(peers.all_to_all(outgoing, [*map(len, sent)], [*map(len, filled)])())
    peers.settle(buffers[0].device)
    with torch.inference_mode():  # the only mode that can write a layer built in it
        for buffer, rows in zip(buffers, arrivals, strict=True):
            for row, slot in zip(rows, arriving, strict=True):
                buffer[slot].copy_(row.view(buffer.shape[1:]))


def keep_slots(old: Placement, new: Placement) -> Placement:
    """`new`, ordered so that an expert that stays on its rank stays in its slot."""
    ordered = []
    for before, after in zip(old, new, strict=True):
        arriving, kept = list(after), []
        for expert in before:
            kept.append(arriving.pop(arriving.index(expert)) if expert in arriving else None)
        ordered.append(tuple(arriving.pop() if expert is None else expert for expert in kept))
    return tuple(ordered)
