"""What the ranks of one layer must have in common, and the stamps that stand for it in a call."""

import secrets
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.inference import is_capturing
from moekit.parallel.peers import Peers, Settings, first_difference
from moekit.parallel.placement import Placement
from moekit.parallel.share import Share
from moekit.parallel.spread import MicroBatch, Surroundings
from moekit.parallel.stamps import STAMP_BITS, blank_stamps
from moekit.routing import find_holes

LAYER_NUMBER = "the layer's number among those built with its Parallel"


class Groups(NamedTuple):
    expert: Peers | None
    tensor: Peers | None


def settings_of(experts: Experts, share: Share, around: Surroundings) -> Settings:
    """All that changes a result, but for tensors' values. Ranks may use different backends."""
    return {
        "the number of experts": share.whole_experts,
        "the hidden size": experts.hidden_size,
        "the intermediate size": share.whole_intermediate,
        "activation": experts.activation,
        "weight_on_input": experts.weight_on_input,
        "input_format": experts.options.input_format,
        "batch_invariant": experts.options.batch_invariant,
        "the format of": experts._formats,
        "the dtype of": {
            name: held.dtype
            for name, held in experts._buffers.items()
            if held is not None and name != "down_bias"  # only the first TP rank holds it
        },
        "the router's": vars(around.router._rule) if hasattr(around.router, "_rule") else {},
        "the use of": around.parts,
    }


def checksums_of(experts: Experts, around: Surroundings) -> Settings:
    """Of the small tensors that every rank holds whole. A host may shard the shared expert."""
    tensors = {name: experts._buffers[name] for name in ("input_scale", "down_input_scale")}
    for name, module in (("router", around.router), ("to_logits", around.to_logits)):
        if isinstance(module, torch.nn.Module):
            tensors |= module.state_dict(prefix=f"{name}.")
    return {
        "the checksum of": {
            name: _checksum(tensor)
            for name, tensor in tensors.items()
            if type(tensor) is torch.Tensor and not tensor.is_meta
        }
    }


class Agreement:
    """Reached by a collective in a layer's first call. Later changes show in its stamps.

    Attributes:
        stamps: one for each of `Groups`. They keep their addresses, for captured graphs.
    """

    def __init__(
        self,
        number: int,
        groups: Groups,
        settings: Settings,
        column: Settings,
        placement: Placement,
        device: torch.device,
    ) -> None:
        """`column` is what only the EP group has in common: it is one column of the grid."""
        if is_capturing(device):
            raise MoEError(
                "the layer is not set up yet; expected a call or warmup before a capture"
            )
        common = {LAYER_NUMBER: number, **settings}
        own = common | column | {"placement": placement}
        if fault := find_difference([(groups.expert, own), (groups.tensor, common)], device):
            raise MoEError(fault)
        # A salt from rank 0 tells this layer from its copies, and from those of another `Parallel`.
        self._salts = [
            0 if peers is None else peers.gather_objects(secrets.randbits(32), device)[0]
            for peers in groups
        ]
        self._number, self._placement = number, placement
        self._agreed = self._settings = settings
        self._move(device)

    def follow(self, settings: Settings, device: torch.device) -> None:
        """Keep the stamps true of a layer that was changed or moved since its last call."""
        if settings != self._settings:
            self._settings = settings
            self._restamp()
        if device != self.stamps[0].device:
            self._move(device)

    def place(self, placement: Placement) -> None:
        self._placement = placement
        self._restamp()

    def _move(self, device: torch.device) -> None:
        self.stamps = [blank_stamps(device) for _ in Groups._fields]
        self._restamp()

    def _restamp(self) -> None:
        # Only changes are digested, since equal settings, such as 7 and 7.0, can print differently.
        changes = {name: one for name, one in self._settings.items() if one != self._agreed[name]}
        # Each EP group of a grid is balanced by itself, so TP ranks may differ in placement.
        contents = ((changes, self._placement), changes)
        for stamp, salt, content in zip(self.stamps, self._salts, contents, strict=True):
            stamp[0].fill_(self._number % 2**STAMP_BITS)
            stamp[1].fill_(zlib.crc32(repr(content).encode(), salt) % 2**STAMP_BITS)


def find_difference(
    comparisons: Sequence[tuple[Peers | None, Settings]], device: torch.device
) -> str | None:
    """A collective in each group. A later one hears of an earlier's fault, so a whole grid does."""
    fault = None
    for peers, settings in comparisons:
        if peers is not None:
            faults, everyone = zip(*peers.gather_objects((fault, settings), device), strict=True)
            fault = next(filter(None, faults), None) or first_difference(everyone)
    return fault


def require_same_tokens(groups: Groups, batches: Sequence[MicroBatch], experts: int) -> None:
    """For `Parallel(check_tokens=True)`. It syncs."""
    device = batches[0].inputs.device
    if is_capturing(device):
        raise MoEError("check_tokens reads the tokens on the host, so a graph cannot capture it")
    parts: dict[str, list[Any]] = {"x": [], "the routing's ids": [], "the routing's weights": []}
    for _, inputs, routing in batches:
        holes = find_holes(routing.ids, experts)  # which may hold anything
        values = (
            inputs.masked_fill(holes.all(1, keepdim=True), 0),
            routing.ids.long().masked_fill(holes, -1),
            routing.weights.float().masked_fill(holes, 0),
        )
        for checksums, value in zip(parts.values(), values, strict=True):
            checksums.append(_checksum(value))
    tokens: Settings = {
        "the number of tokens": " + ".join(str(len(batch.inputs)) for batch in batches),
        "the checksum of": {name: " + ".join(checksums) for name, checksums in parts.items()},
    }
    if fault := find_difference([(groups.tensor, tokens), (groups.expert, {})], device):
        raise MoEError(f"a tensor group's ranks passed different tokens: {fault}")


def _checksum(tensor: torch.Tensor) -> str:
    """Of the tensor's bytes. It syncs."""
    data = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return f"{zlib.crc32(data.view(torch.uint8).numpy().data):08x}"
