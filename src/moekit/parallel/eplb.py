"""The load balancer: replicate busy experts, then pack them so that ranks finish together."""

import itertools
import math
from collections.abc import Sequence

import torch

from moekit.errors import MoEError, require_integer
from moekit.parallel.placement import Placement, deal


def plan_placement(
    load: torch.Tensor | Sequence[float],
    ranks: int,
    *,
    spare_slots: int = 0,
    ranks_per_node: int | None = None,
    groups: int | None = None,
) -> Placement:
    """For each rank, the experts that it should hold, given each expert's routes in `load`.

    With `ranks_per_node` and the router's number of `groups`, each group stays within a node, so
    that a token reaches no more nodes than it keeps groups. That needs the groups to divide evenly
    over the nodes; otherwise the plan ignores nodes.
    """
    require_integer("ranks", ranks)
    require_integer("spare_slots", spare_slots, least=0)
    loads = _as_loads(load)
    slots = deal(len(loads) + spare_slots, ranks)
    for name, part in (("ranks_per_node", ranks_per_node), ("groups", groups)):
        if part is not None:
            require_integer(name, part)
    if ranks % (per_node := ranks_per_node or ranks):
        raise MoEError(f"ranks_per_node is {per_node}; expected it to divide {ranks} ranks")
    if len(loads) % (groups := groups or 1):
        raise MoEError(f"groups is {groups}; expected it to divide {len(loads)} experts")
    nodes = [slots[first : first + per_node] for first in range(0, ranks, per_node)]
    if groups % len(nodes) or sum(nodes[-1]) < len(loads) // len(nodes):
        nodes = [slots]

    size = len(loads) // groups
    members = [range(group * size, (group + 1) * size) for group in range(groups)]
    totals = {group: sum(loads[expert] for expert in held) for group, held in enumerate(members)}
    homes = _pack(list(totals), totals, [groups // len(nodes)] * len(nodes))
    placement: list[list[int]] = []
    for node, home in zip(nodes, homes, strict=True):
        local = {expert: loads[expert] for group in home for expert in members[group]}
        replicas = _replicate(local, sum(node), len(node))
        items = [expert for expert, count in replicas.items() for _ in range(count)]
        placement += _pack(items, {one: local[one] / replicas[one] for one in local}, node)
    return tuple(tuple(sorted(held)) for held in placement)


def _as_loads(load: torch.Tensor | Sequence[float]) -> list[float]:
    try:
        loads = [float(one) for one in (load.tolist() if isinstance(load, torch.Tensor) else load)]
    except (TypeError, ValueError):
        loads = []
    if not loads or not all(0 <= one < math.inf for one in loads):
        raise MoEError(f"load is {load!r}; expected a finite count of at least 0 for each expert")
    return loads


def _replicate(loads: dict[int, float], slots: int, ranks: int) -> dict[int, int]:
    """Each spare slot goes to the expert whose replicas are busiest, and not yet on every rank."""
    replicas = dict.fromkeys(loads, 1)
    for _ in range(slots - len(loads)):
        busiest = max(loads, key=lambda one: (replicas[one] < ranks, loads[one] / replicas[one]))
        replicas[busiest] += 1
    return replicas


def _pack(items: list[int], weight: dict[int, float], sizes: list[int]) -> list[list[int]]:
    """Fill bins of `sizes` items: the heaviest item first, each into the lightest bin."""
    bins: list[list[int]] = [[] for _ in sizes]
    totals = [0.0] * len(sizes)
    for item in sorted(items, key=lambda one: -weight[one]):
        with_room = [index for index, size in enumerate(sizes) if len(bins[index]) < size]
        # A second replica in one bin would waste a slot.
        chosen = min(with_room, key=lambda index: (item in bins[index], totals[index]))
        bins[chosen].append(item)
        totals[chosen] += weight[item]
    for _ in items:
        if not _relieve_heaviest(bins, totals, weight):
            break
    return bins


def _relieve_heaviest(bins: list[list[int]], totals: list[float], weight: dict[int, float]) -> bool:
    """Make the swap that most lightens the heaviest bin, if there is one."""
    top = totals.index(max(totals))
    lowest, best = totals[top] * (1 - 1e-9), None
    for index, other in enumerate(bins):
        for given, taken in itertools.product(bins[top], other):
            moved = weight[given] - weight[taken]
            peak = max(totals[top] - moved, totals[index] + moved)
            if peak < lowest and given not in other and taken not in bins[top]:
                lowest, best = peak, (index, given, taken)
    if best is None:
        return False
    index, given, taken = best
    for which, leaves, joins in ((top, given, taken), (index, taken, given)):
        bins[which][bins[which].index(leaves)] = joins
        totals[which] += weight[joins] - weight[leaves]
    return True
