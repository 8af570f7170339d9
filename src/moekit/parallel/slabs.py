"""Rows as `[experts, capacity, hidden]` slabs with counts, which many outside kernels take."""

from dataclasses import dataclass

import torch

from moekit.backends.interface import Rows
from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.formats.tensors import QuantizedRows
from moekit.parallel.sums import sum_rows
from moekit.routing import Routing, find_holes


@dataclass(frozen=True, eq=False)
class Slabs:
    """Each expert's rows, in their original order. Rows past an expert's count hold anything.

    Attributes:
        data: `[experts, capacity, hidden]`, or the codes of quantized rows.
        scale: `[experts, capacity, groups]` for quantized rows, in their format, or else None.
        counts: int32 `[experts]`.
        overflowed: a boolean on the device: an expert had more rows than `capacity`.
    """

    data: torch.Tensor
    scale: torch.Tensor | None
    counts: torch.Tensor
    overflowed: torch.Tensor
    _places: torch.Tensor
    _weights: torch.Tensor

    def reduce(self, outputs: torch.Tensor) -> torch.Tensor:
        """`[experts, capacity, out]` to each original row's weighted sum, in fp32 until stored.

        A row with a route that did not fit is NaN.
        """
        shape = (*self.data.shape[:2], "out")
        require_tensor("outputs", outputs, FLOAT_DTYPES, shape, self.data.device)
        return sum_rows(outputs.flatten(0, 1), self._places, self._weights)


def to_slabs(rows: Rows, routing: Routing, experts: int, *, capacity: int | None = None) -> Slabs:
    """Group `rows` by expert, with no host sync. Ids outside `[0, experts)` are left out.

    `capacity` defaults to the number of rows, which no routing can exceed: routes that repeat an
    id within a row share one place.
    """
    require_instance("routing", routing, Routing)
    require_integer("experts", experts)
    if not isinstance(rows, QuantizedRows):
        require_tensor("rows", rows, FLOAT_DTYPES, ("tokens", "hidden"))
    tokens, device = rows.shape[0], rows.device
    if len(routing.ids) != tokens or routing.ids.device != device:
        raise MoEError(
            f"routing is for {len(routing.ids)} tokens on {routing.ids.device}; "
            f"rows has {tokens} on {device}"
        )
    capacity = max(tokens, 1) if capacity is None else capacity
    require_integer("capacity", capacity)

    holes = find_holes(routing.ids, experts)
    ids = routing.ids.long().masked_fill(holes, experts)
    chosen = ids.new_zeros(experts + 1, tokens).scatter_(0, ids.T, 1)
    positions = chosen.cumsum(1).gather(0, ids.T).T - 1
    dropped = ~holes & (positions >= capacity)
    places = (ids * capacity + positions).masked_fill(holes, -1).masked_fill(dropped, 0)
    # Routes with no place write to one past the end.
    targets = places.masked_fill(holes | dropped, experts * capacity)
    numbers = torch.arange(tokens, device=device)[:, None].expand_as(ids)
    sources = ids.new_zeros(experts * capacity + 1).scatter_(
        0, targets.flatten(), numbers.flatten()
    )

    def grouped(tensor: torch.Tensor) -> torch.Tensor:
        if not tokens:
            return tensor.new_empty(experts, capacity, tensor.shape[1])
        return tensor.expand(tokens, -1)[sources[:-1]].unflatten(0, (experts, capacity))

    return Slabs(
        grouped(rows.data if isinstance(rows, QuantizedRows) else rows),
        grouped(rows.scale) if isinstance(rows, QuantizedRows) else None,
        chosen[:-1].sum(1).clamp(max=capacity).int(),
        dropped.any(),
        places,
        routing.weights.float().masked_fill(dropped, torch.nan),
    )
