"""`Parallel`: how layers spread over ranks. The layers that are given one share its buffers."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import distributed

from moekit.errors import (
    MoEError,
    require_choice,
    require_instance,
    require_integer,
    require_number,
)
from moekit.formats.format import Format
from moekit.parallel.peers import Peers
from moekit.parallel.placement import Placement, deal, first_placement
from moekit.parallel.position import Position
from moekit.parallel.registry import Pool, transport_named
from moekit.parallel.share import Share
from moekit.parallel.wire import wire_format

# Kernels are fastest on whole tiles, so a large intermediate size is cut at multiples of this.
TILE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Parallel:
    """How a layer spreads over ranks. Every rank must make the same calls, in the same order.

    Attributes:
        expert_group: its ranks hold different experts. Each passes its own tokens, or none, and
            gets their outputs.
        tensor_group: its ranks hold slices of the intermediate size, and pass the same tokens.
        dispatch: the transport: "all-to-all", "all-gather", "low-latency", "one-sided",
            "deepep-high-throughput", "deepep-low-latency", "deepep-v2", "flashinfer-one-sided",
            "mooncake" or a registered name.
        max_tokens: the most tokens that a rank may pass to a fixed-capacity transport.
        timeout: seconds to wait for a peer.
        placement: "linear" or "round-robin".
        spare_slots: room for this many replicas of busy experts, over the whole expert group.
        ranks_per_node: makes `rebalance` keep each of the router's groups within a node.
        wire_format: how rows are rounded to travel: "none", "fp8-token", "fp8-group128",
            "fp8-group32", "mxfp8", "nvfp4", "int8-token" or a `Format`. "auto" uses the experts'
            named `input_format` where that changes no result, and otherwise "none".
        transport_options: what the chosen transport takes, such as DeepEP's `allow_mnnvl`.
        check_tokens: for debugging: refuse a call in which the tensor group's ranks pass different
            tokens or routings. It costs a host sync.
    """

    expert_group: distributed.ProcessGroup | None = None
    tensor_group: distributed.ProcessGroup | None = None
    dispatch: str = "all-to-all"
    max_tokens: int = 256
    timeout: float = 60.0
    placement: str = "linear"
    spare_slots: int = 0
    ranks_per_node: int | None = None
    wire_format: Format | str = "auto"
    transport_options: Mapping[str, Any] = field(default_factory=dict)
    check_tokens: bool = False
    _pool: Pool = field(init=False, repr=False, default_factory=Pool)
    _overrides: list[str] = field(init=False, repr=False, default_factory=list)

    def __post_init__(self) -> None:
        require_integer("max_tokens", self.max_tokens)
        require_number("timeout", self.timeout, positive=True)
        require_choice("placement", self.placement, ("linear", "round-robin"))
        require_integer("spare_slots", self.spare_slots, least=0)
        if self.wire_format != "auto":
            wire_format(self.wire_format)
        require_instance("transport_options", self.transport_options, Mapping)
        transport_named(self.dispatch).require_options(self.transport_options)
        require_instance("check_tokens", self.check_tokens, bool)
        self._check_groups()
        if self.spare_slots and self.expert_group is None:
            raise MoEError(f"spare_slots is {self.spare_slots}, but expert_group is None")
        if self.ranks_per_node is not None:
            require_integer("ranks_per_node", self.ranks_per_node)
            if (ranks := _rank_and_size(self.expert_group)[1]) % self.ranks_per_node:
                raise MoEError(
                    f"ranks_per_node is {self.ranks_per_node}; "
                    f"expected it to divide the expert group's {ranks} ranks"
                )

    def _check_groups(self) -> None:
        members = []
        for name in ("expert_group", "tensor_group"):
            if (group := getattr(self, name)) is not None:
                if not isinstance(group, distributed.ProcessGroup):
                    raise MoEError(
                        f"{name} is {group!r}; expected a process group that this rank is in"
                    )
                members.append(set(distributed.get_process_group_ranks(group)))
        if len(members) == 2 and len(both := members[0] & members[1]) > 1:
            raise MoEError(
                f"expert_group and tensor_group share ranks {sorted(both)}; "
                "expected a row and a column of a grid, which share only this rank"
            )

    @contextlib.contextmanager
    def using(self, dispatch: str) -> Iterator[None]:
        """Use another transport for a while, such as "all-to-all" for a prefill."""
        transport_named(dispatch)
        self._overrides.append(dispatch)
        try:
            yield
        finally:
            self._overrides.pop()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # process groups cannot be copied

    def _peers(self, group: distributed.ProcessGroup | None) -> Peers | None:
        return None if group is None else self._pool.peers(group, self.timeout)

    def _position(self, share: Share) -> Position:
        expert, tensor = map(_rank_and_size, (self.expert_group, self.tensor_group))
        return Position(*expert, *tensor, share.intermediate.start)

    def _dispatch(self) -> str:
        return self._overrides[-1] if self._overrides else self.dispatch

    def _first_placement(self, num_experts: int) -> Placement:
        ranks = _rank_and_size(self.expert_group)[1]
        return first_placement(self.placement, num_experts, ranks, self.spare_slots)

    def _share(self, num_experts: int, intermediate: int, alignment: int) -> Share:
        """What this rank holds of a layer whose weights can be cut at multiples of `alignment`.

        A loader reads only that, and builds `MoE(..., parallel=self, _share=share)` from it.
        """
        rank, ranks = _rank_and_size(self.tensor_group)
        if intermediate >= 4 * ranks * math.lcm(alignment, TILE):
            alignment = math.lcm(alignment, TILE)
        units = deal(-(-intermediate // alignment), ranks)
        start = sum(units[:rank]) * alignment if units[rank] else 0
        stop = min(start + max(units[rank], 1) * alignment, intermediate)
        held = self._first_placement(num_experts)[_rank_and_size(self.expert_group)[0]]
        return Share(
            experts=held or (0,),
            intermediate=slice(start, stop),
            whole_experts=num_experts,
            whole_intermediate=intermediate,
            down_bias=rank == 0,
            idle=not held or not units[rank],
        )


def _rank_and_size(group: distributed.ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
