"""A layer's experts over an expert group and a tensor group."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from moekit.errors import MoEError
from moekit.experts import (
    Experts,
    backend_of,
    held_description,
    per_expert_buffers,
    routes_as_tokens,
    run_experts,
    standard_layout,
)
from moekit.formats.format import Format, as_format
from moekit.formats.tensors import has_tensor_scale
from moekit.inference import is_capturing
from moekit.parallel import agreement
from moekit.parallel.eplb import plan_placement
from moekit.parallel.moves import keep_slots, move_experts
from moekit.parallel.peers import Peers, Settings
from moekit.parallel.placement import Directory, Placement, as_placement
from moekit.parallel.registry import Key, transport_named
from moekit.parallel.settings import Parallel
from moekit.parallel.share import (
    Share,
    cut_alignment,
    cut_experts,
    cut_update,
)
from moekit.parallel.spread import MicroBatch, Spread, Steps, Surroundings
from moekit.parallel.tensor_sum import sum_over_ranks
from moekit.parallel.transport import Channel, Transport
from moekit.parallel.wire import wire_format
from moekit.routing import Routing
from moekit.warmup import warm_up


def spread_over_ranks(
    experts: Experts, parallel: Parallel, share: Share | None
) -> tuple[Experts, "Ranks"]:
    """This rank's experts, cut from whole ones unless they are already `share`."""
    if share is None:
        sizes = (experts.num_experts, experts.intermediate_size)
        share = parallel._share(*sizes, cut_alignment(experts))
        experts = cut_experts(experts, share, held_description(experts).device)
    wanted = (len(share.experts), share.intermediate.stop - share.intermediate.start)
    if (found := (experts.num_experts, experts.intermediate_size)) != wanted:
        raise MoEError(f"experts and intermediate size are {found}; this rank's share is {wanted}")
    if not share.down_bias:
        experts.down_bias = None
    ranks = Ranks(parallel, share)
    ranks._wire_format(experts)
    return experts, ranks


class Ranks(Spread):
    def __init__(self, parallel: Parallel, share: Share) -> None:
        super().__init__(share.whole_experts)
        self.parallel = parallel
        self.share = share
        self._placement = parallel._first_placement(share.whole_experts)
        self._directory: Directory | None = None
        self._transports: dict[Hashable, tuple[Key, Transport]] = {}
        self._number = next(parallel._pool.layer_numbers)
        self._agreement: agreement.Agreement | None = None
        self._values_agree = False

    def __getstate__(self) -> dict[str, Any]:
        unset = {"_directory": None, "_agreement": None, "_values_agree": False}
        return {**super().__getstate__(), **unset, "_transports": {}}

    @property
    def _expert_peers(self) -> Peers | None:
        return self.parallel._peers(self.parallel.expert_group)

    @property
    def _tensor_peers(self) -> Peers | None:
        return self.parallel._peers(self.parallel.tensor_group)

    def require_agreement(
        self,
        experts: Experts,
        around: Surroundings,
        batches: Sequence[MicroBatch],
        *,
        warming_up: bool,
    ) -> None:
        share, device = self.share, self.device(experts)
        groups = agreement.Groups(self._expert_peers, self._tensor_peers)
        settings = agreement.settings_of(experts, share, around)
        settings["check_tokens"] = self.parallel.check_tokens
        if self._agreement is None:
            column: Settings = {
                "the slice of the intermediate size": share.intermediate,
                "the use of down_bias": experts._buffers["down_bias"] is not None,
            }
            self._agreement = agreement.Agreement(
                self._number, groups, settings, column, self._placement, device
            )
        self._agreement.follow(settings, device)
        if not self._values_agree and not is_capturing(device):
            checksums = agreement.checksums_of(experts, around)
            fault = agreement.find_difference([(peers, checksums) for peers in groups], device)
            if fault and not warming_up:  # an engine may warm up before it has loaded the weights
                raise MoEError(fault)
            self._values_agree = not fault
        if self.parallel.check_tokens and groups.tensor is not None:
            agreement.require_same_tokens(groups, batches, self.num_experts)

    def steps(
        self, experts: Experts, rows: torch.Tensor, routing: Routing, *, routes: bool, lane: int
    ) -> Steps:
        shape = (*routing.ids.shape, rows.shape[1]) if routes else rows.shape
        if self._expert_peers is None or not routing.ids.shape[1]:
            self.load.add(routing.ids)
            yield
            if self.share.idle or not routing.ids.numel():
                return rows.new_zeros(shape)
            return run_experts(experts, rows, routing, routes=routes)

        transport = self._transport(experts, routing.ids.shape[1], rows.dtype, routes, lane)
        assert self._directory is not None and self._agreement is not None
        ids = self._directory.locate(
            self.load.add(routing.ids),
            self._expert_peers.rank,
            batch_invariant=experts.options.batch_invariant,
        )
        routing = Routing(ids, routing.weights)
        if routes:  # so that any transport brings them back unsummed
            rows, routing = routes_as_tokens(experts, rows, routing)
        scale = self._static_scale(experts, transport.channel.format)
        stamp = self._agreement.stamps[0]
        handle = transport.dispatch(rows, routing, static_scale=scale, stamp=stamp)
        yield
        received, local = handle.wait()
        if self.share.idle:
            outputs = rows.new_zeros(received.shape)
        else:
            if local.counts is not None:  # this rank may fill fewer slots than others do
                local = dataclasses.replace(local, counts=local.counts[: experts.num_experts])
            outputs = experts(received, local)
        returning = transport.combine(outputs, handle)
        yield
        return returning.wait().view(shape)

    def total(self, experts: Experts, partial: torch.Tensor) -> torch.Tensor:
        peers = self._tensor_peers
        if peers is None:
            return partial
        assert self._agreement is not None
        check = self.parallel._pool.stamp_check(peers, partial.device)
        stamp, in_order = self._agreement.stamps[1], experts.options.batch_invariant
        return sum_over_ranks(partial, stamp, peers, check, in_order=in_order)

    def _key(
        self, experts: Experts, top_k: int, dtype: torch.dtype, routes: bool, lane: int
    ) -> Key:
        parallel = self.parallel
        assert parallel.expert_group is not None
        name = parallel._dispatch()
        known = transport_named(name).option_names
        channel = Channel(
            group=parallel.expert_group,
            slots=len(self._placement[0]),
            hidden=experts.hidden_size,
            top_k=1 if routes else top_k,
            dtype=dtype,
            device=self.device(experts),
            format=self._wire_format(experts),
            max_tokens=parallel.max_tokens * (top_k if routes else 1),
            timeout=parallel.timeout,
            weight_on_input=experts.weight_on_input,
            options={key: one for key, one in parallel.transport_options.items() if key in known},
        )
        return name, channel, lane

    def _transport(
        self, experts: Experts, top_k: int, dtype: torch.dtype, routes: bool, lane: int
    ) -> Transport:
        device = self.device(experts)
        call = (self.parallel._dispatch(), experts.options, device, top_k, dtype, routes, lane)
        if call not in self._transports:
            key = self._key(experts, top_k, dtype, routes, lane)
            settings: Settings = {
                agreement.LAYER_NUMBER: self._number,
                "placement": self._placement,
            }
            self._transports[call] = key, self.parallel._pool.acquire(key, settings)
        if self._directory is None or self._directory.device != device:
            self._directory = Directory(self._placement, self.num_experts, device)
        return self._transports[call][1]

    def _wire_format(self, experts: Experts) -> Format | None:
        name, given = experts.options.input_format, self.parallel.wire_format
        if given == "auto":
            named = None if name in ("auto", "none") else as_format(name)
            if named is None or has_tensor_scale(named):
                return None
            return named if transport_named(self.parallel._dispatch()).carries(named) else None
        format = wire_format(given)
        if format is not None and has_tensor_scale(format) and experts.options.batch_invariant:
            if self._static_scale(experts, format) is None:
                raise MoEError(
                    f"wire_format {format.name!r} without input_scale takes its scale from the "
                    "whole batch, which batch_invariant forbids"
                )
        return format

    def _static_scale(self, experts: Experts, format: Format | None) -> torch.Tensor | None:
        if format is None or not has_tensor_scale(format):
            return None
        return experts._buffers["input_scale"] if experts.options.input_format == "nvfp4" else None

    def device(self, experts: Experts) -> torch.device:
        return experts.get_buffer("up_weight").device

    def placement(self, experts: Experts) -> Placement:
        return self._placement

    def rebalance(
        self, experts: Experts, placement: Sequence[Sequence[int]] | None, groups: int | None
    ) -> None:
        peers, device, old = self._expert_peers, self.device(experts), self._placement
        if peers is None:
            raise MoEError("rebalance moves experts within an expert_group; this layer has none")
        if placement is None:
            loads = peers.gather_objects(peers.read(self.load.read()).tolist(), device)
            if not any(total := [sum(counts) for counts in zip(*loads, strict=True)]):
                return
            planned = plan_placement(
                total,
                peers.size,
                spare_slots=self.parallel.spare_slots,
                ranks_per_node=self.parallel.ranks_per_node,
                groups=groups,
            )
            placement = keep_slots(old, planned)
        new = as_placement(placement, old, self.num_experts)
        layer: Settings = {agreement.LAYER_NUMBER: self._number}
        peers.agree(layer | {"the old placement": old, "placement": new}, device)
        with standard_layout(experts):
            move_experts(list(per_expert_buffers(experts).values()), old, new, peers)
        self._adopt(new)
        self.load.clear()

    def _adopt(self, placement: Placement) -> None:
        self._placement = placement
        if self._expert_peers is not None and (held := placement[self._expert_peers.rank]):
            self.share = dataclasses.replace(self.share, experts=held)
        if self._directory is not None:
            self._directory.write(placement)
        if self._agreement is not None:
            self._agreement.place(placement)

    def get_extra_state(self) -> torch.Tensor:
        """Saved weights mean nothing without the order that they are in."""
        slots = len(self._placement[0])
        return torch.tensor([held + (-1,) * (slots - len(held)) for held in self._placement])

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._adopt(self._saved_placement(state))

    def _saved_placement(self, state: torch.Tensor) -> Placement:
        given = [[expert for expert in held if expert >= 0] for held in state.tolist()]
        return as_placement(given, self._placement, self.num_experts)

    def require_own_state(self, state: dict[str, Any], prefix: str) -> None:
        if any(name.startswith((f"{prefix}experts.", f"{prefix}spread.")) for name in state):
            name = f"{prefix}spread.position"
            self.parallel._position(self.share).require_saved_here(name, state.get(name))
        if (order := state.get(f"{prefix}spread._extra_state")) is not None:
            self._saved_placement(order)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A tensor and not metadata, so that safetensors keeps it.
        destination[f"{prefix}position"] = torch.tensor(self.parallel._position(self.share))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        others = {name: one for name, one in state_dict.items() if name != f"{prefix}position"}
        super()._load_from_state_dict(others, prefix, *rest)

    def cut(self, experts: Experts, buffer: str, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        if buffer == "down_bias" and not self.share.down_bias:
            return {}
        return {f"experts.{buffer}": cut_update(experts, self.share, buffer, whole)}

    def warmup_sizes(self, experts: Experts, max_tokens: int, top_k: int) -> list[int]:
        # Backends differ between ranks, and every rank must make the same exchanges.
        most = max_tokens
        if (
            self._expert_peers is not None
            and transport_named(self.parallel._dispatch()).fixed_capacity
        ):
            most = min(most, self.parallel.max_tokens)
        return sorted({most, *(1 << power for power in range(most.bit_length()))})

    def warm_up_experts(
        self, experts: Experts, max_tokens: int, top_k: int, dtype: torch.dtype, *, routes: bool
    ) -> None:
        backend, device = backend_of(experts), self.device(experts)
        run: Callable[[torch.Tensor, Routing], object]
        if self._expert_peers is None:
            run = functools.partial(run_experts, experts, routes=routes)
            sizes = backend.warmup_sizes(max_tokens, top_k)
        else:
            transport = self._transport(experts, top_k, dtype, routes, 0)
            own = max_tokens * (top_k if routes else 1)
            most, top_k = transport.most_rows(transport.channel, own)
            counts = backend.warmup_sizes(most, top_k)
            sizes = [most] if transport.fixed_capacity else counts

            def run(rows: torch.Tensor, holes: Routing) -> None:
                # Kernels follow both how many rows arrive and how many of their routes are live.
                received = transport.wire.rows(transport.wire.blank(len(rows), device))
                for live in counts:
                    if live <= len(rows):
                        experts(received, dataclasses.replace(holes, expected_rows=live * top_k))

        warm_up(run, sizes, experts.hidden_size, top_k, dtype, device)

    def workspace_bytes(self, experts: Experts, tokens: int, top_k: int, *, routes: bool) -> int:
        own = tokens * (top_k if routes else 1)
        copies = 4 + (0 if self._tensor_peers is None else 2 * self._tensor_peers.size)
        total = 4 * copies * own * experts.hidden_size
        if self._expert_peers is None:
            return total + experts.workspace_bytes(tokens, top_k)
        name, channel, _ = self._key(experts, top_k, torch.float32, routes, 0)
        rows, slots = transport_named(name).most_rows(channel, own)
        # Packets and outputs, each as sent and as received, and NVFP4's dequantized rows.
        each = 2 * channel.wire.width + 4 * 4 * channel.hidden + 32 * top_k
        return total + rows * each + experts.workspace_bytes(rows, slots)

    def check(self, experts: Experts) -> None:
        faults = []
        if (peers := self._tensor_peers) is not None:
            peers.settle(device := self.device(experts))
            if (mismatch := self.parallel._pool.stamp_check(peers, device).fault()) is not None:
                faults.append(mismatch)
        for _, transport in self._transports.values():
            try:
                transport.check()  # which clears its flag, so none may be skipped
            except MoEError as fault:
                faults.append(fault)
        if faults:
            raise faults[0]

    def close(self) -> None:
        while self._transports:
            self.parallel._pool.release(self._transports.popitem()[1][0])

    def describe(self, experts: Experts) -> list[str]:
        lines, parallel = [], self.parallel
        if (peers := self._expert_peers) is not None:
            fixed = transport_named(parallel.dispatch).fixed_capacity
            lines += [
                f"{_position('expert', peers)}: {len(self._placement[peers.rank])} of "
                f"{self.num_experts} experts and {parallel.spare_slots} replicas",
                f"transport: {parallel.dispatch}"
                f"{f', up to {parallel.max_tokens} tokens a rank' if fixed else ''}, "
                f"rows on the wire: {self._wire_format(experts) or 'not quantized'}",
            ]
        if (peers := self._tensor_peers) is not None:
            cut = self.share.intermediate
            held = "none" if self.share.idle else f"{cut.start}:{cut.stop}"
            lines.append(
                f"{_position('tensor', peers)}: {held} of intermediate "
                f"{self.share.whole_intermediate}"
            )
        return lines


def _position(kind: str, peers: Peers) -> str:
    return f"{kind} rank {peers.rank} of {peers.size}"
