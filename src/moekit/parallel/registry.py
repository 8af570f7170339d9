"""Transports by name, and the open ones that layers share."""

import collections
import dataclasses
import itertools

import torch
from torch import distributed

from moekit.errors import MoEError, require_choice, require_instance
from moekit.inference import is_capturing
from moekit.parallel.adapters.deepep.elastic import DeepEpElastic
from moekit.parallel.adapters.deepep.high_throughput import DeepEpHighThroughput
from moekit.parallel.adapters.deepep.low_latency import DeepEpLowLatency
from moekit.parallel.adapters.flashinfer import FlashInferOneSided
from moekit.parallel.adapters.mooncake import Mooncake
from moekit.parallel.all_gather import AllGather
from moekit.parallel.all_to_all import AllToAll
from moekit.parallel.low_latency import LowLatency
from moekit.parallel.one_sided import OneSided
from moekit.parallel.peers import Peers, Settings
from moekit.parallel.stamps import StampCheck
from moekit.parallel.transport import Channel, Transport

TRANSPORTS: dict[str, type[Transport]] = {
    transport.name: transport
    for transport in (
        *(AllToAll, AllGather, LowLatency, OneSided),
        *(DeepEpHighThroughput, DeepEpLowLatency, DeepEpElastic),
        *(FlashInferOneSided, Mooncake),
    )
}

# A transport's name, its channel, and its lane: micro-batches in flight need one each.
Key = tuple[str, Channel, int]


def register_transport(transport: type[Transport]) -> type[Transport]:
    """Make `Parallel(dispatch=transport.name)` available. It can decorate a class."""
    if not isinstance(transport, type) or not issubclass(transport, Transport):
        raise MoEError(f"transport is {transport!r}; expected a subclass of Transport")
    require_instance(f"{transport.__name__}.name", getattr(transport, "name", None), str)
    if TRANSPORTS.setdefault(transport.name, transport) is not transport:
        raise MoEError(f"there is already a transport named {transport.name!r}")
    return transport


def transport_named(name: str) -> type[Transport]:
    require_choice("dispatch", name, TRANSPORTS)
    return TRANSPORTS[name]


def open_transport(name: str, channel: Channel) -> Transport:
    """A transport of your own to drive. Every rank of the channel's group must call this."""
    require_instance("channel", channel, Channel)
    return Pool().acquire((name, channel, 0), {})


class Pool:
    """Open transports. They are counted, not collected, so that every rank drops them in step."""

    def __init__(self) -> None:
        self._peers: dict[distributed.ProcessGroup, Peers] = {}
        self._open: dict[Key, Transport] = {}
        self._users: collections.Counter[Key] = collections.Counter()
        self._stamp_checks: dict[tuple[Peers, torch.device], StampCheck] = {}
        self.layer_numbers = itertools.count()

    def peers(self, group: distributed.ProcessGroup, timeout: float) -> Peers:
        if group not in self._peers:
            self._peers[group] = Peers(group, timeout)
        return self._peers[group]

    def stamp_check(self, peers: Peers, device: torch.device) -> StampCheck:
        """For a group that has no transport. Layers share it, so checking one checks all."""
        if (peers, device) not in self._stamp_checks:
            self._stamp_checks[peers, device] = StampCheck(peers.size, device)
        return self._stamp_checks[peers, device]

    def acquire(self, key: Key, settings: Settings) -> Transport:
        """A collective. The ranks must agree on `key` and `settings`."""
        name, channel, _ = key
        kind = transport_named(name)
        kind.require_options(channel.options)
        if channel.format is not None and not kind.carries(channel.format):
            raise MoEError(f"dispatch {name!r} cannot carry wire_format {channel.format}")
        if (reason := kind.declines(channel)) is not None:
            raise kind.refusal(reason)
        if is_capturing(channel.device):
            raise MoEError(f"{name} is not set up yet; expected a call or warmup before a capture")
        peers = self.peers(channel.group, channel.timeout)
        shared = {
            field.name: str(getattr(channel, field.name))
            for field in dataclasses.fields(channel)
            if field.name not in ("group", "device", "timeout")
        }
        peers.agree({"dispatch": name, **settings, **shared}, channel.device)
        if key not in self._open:
            self._open[key] = kind(channel, peers)
        self._users[key] += 1
        return self._open[key]

    def release(self, key: Key) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            self._open.pop(key).close()
