"""Checking and timing every transport between the ranks that torchrun started."""

import contextlib
import fnmatch
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from moekit.backends.interface import Rows
from moekit.cli.doctor.findings import AVAILABLE, DECLINED, FAILED, PASSED, Finding, failure
from moekit.errors import MoEError, PeerLostError
from moekit.formats.format import Format
from moekit.formats.tensors import quantize_rows
from moekit.parallel import Channel, Transport, open_transport
from moekit.parallel.registry import TRANSPORTS
from moekit.parallel.stamps import blank_stamps
from moekit.routing import Routing, find_holes

# DeepSeek-V3's rows, which every library has kernels for.
HIDDEN, TOP_K, SLOTS, MAX_TOKENS = 7168, 8, 8, 128
WIRE_FORMATS = {"bf16": None, "fp8-group128": Format("fp8-group128")}
TIMED_TOKENS, REPEATS = (1, MAX_TOKENS), 11
TIMEOUT = 60.0
# Of each token's relative L2 error. A library that quantizes by itself may tip a value into the
# next code, while a lost route or a wrong expert is off by a tenth or more.
_BOUNDS = {None: 1e-2, Format("fp8-group128"): 3e-2}


def list_transports(device: torch.device, only: str) -> dict[str, Finding]:
    """All that one process can tell."""
    reasons = {name: TRANSPORTS[name].why_unavailable(device) for name in _chosen(only)}
    return {
        name: Finding(AVAILABLE if reason is None else f"{DECLINED}: {reason}")
        for name, reason in reasons.items()
    }


@contextlib.contextmanager
def checked_transports(
    device: torch.device, backend: str, only: str
) -> Iterator[dict[str, Finding]]:
    """A collective, whose findings every rank gets. They travel in the default group, over gloo.

    The transports are closed only after the caller has reported, as a fault on the GPU would make
    that raise. Until then DeepEP's also share one buffer, which across nodes they must.
    """
    findings, group = {}, None
    with contextlib.ExitStack() as opened:
        for name, cases in _chosen(only).items():
            outcomes, times = {}, {}
            for case in cases:
                group = group or distributed.new_group(backend=backend)
                channel = _channel(group, device, WIRE_FORMATS[case])
                outcomes[case], times[case] = _try(TRANSPORTS[name], channel, opened)
                if outcomes[case].startswith(FAILED):
                    group = None  # its ranks may be out of step
            findings[name] = Finding.of_cases(outcomes)
            findings[name].microseconds = {case: one for case, one in times.items() if one}
        yield findings


def _chosen(only: str) -> dict[str, list[str]]:
    cases = {
        name: [case for case in WIRE_FORMATS if fnmatch.fnmatchcase(f"{name}/{case}", only)]
        for name in TRANSPORTS
    }
    return {name: some for name, some in cases.items() if some}


def _channel(group: Any, device: torch.device, format: Format | None) -> Channel:
    return Channel(
        group=group,
        slots=SLOTS,
        hidden=HIDDEN,
        top_k=TOP_K,
        dtype=torch.bfloat16,
        device=device,
        format=format,
        max_tokens=MAX_TOKENS,
        timeout=TIMEOUT,
    )


def _try(
    kind: type[Transport], channel: Channel, opened: contextlib.ExitStack
) -> tuple[str, dict[int, float]]:
    """The outcome over all ranks, and the slowest one's times."""
    reason = kind.declines(channel)
    if channel.format is not None and not kind.carries(channel.format):
        reason = reason or f"it cannot carry {channel.format}"
    if reason := next(filter(None, _from_every_rank(reason)), None):
        return f"{DECLINED}: {reason}", {}
    fault, times = None, {}
    try:
        transport = open_transport(kind.name, channel)
        fault = _first_wrong_output(transport)
        times = {tokens: _microseconds(transport, tokens) for tokens in TIMED_TOKENS}
    except Exception as error:  # an outside library can raise anything
        fault = error
    mine = fault and f"{failure(fault)} (on rank {channel.group.rank()})"
    faults, everyones = zip(*_from_every_rank((mine, times)), strict=True)
    if any(faults):  # a rank that lost a peer knows less than that peer does
        return min(filter(None, faults), key=lambda one: PeerLostError.__name__ in one), {}
    opened.callback(transport.close)
    return PASSED, {tokens: max(theirs[tokens] for theirs in everyones) for tokens in times}


def _from_every_rank(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _first_wrong_output(transport: Transport) -> Exception | None:
    """It makes every exchange whatever it finds, so that no peer is left waiting."""
    channel, rank, ranks = transport.channel, transport.peers.rank, transport.peers.size
    experts = channel.slots * ranks
    batches = {
        "a full batch": _batch(channel, MAX_TOKENS, experts),
        # Its ids past the last expert are holes.
        "uneven batches with holes": _batch(channel, min(3 * rank, MAX_TOKENS), 2 * experts),
        "all routes to one rank": _batch(channel, MAX_TOKENS, channel.slots),
    }
    faults, stamp = [], blank_stamps(channel.device)
    for name, (x, routing) in batches.items():
        handle = transport.dispatch(x, routing, stamp=stamp)
        outputs = _toy_experts(*handle.wait(), first=rank * channel.slots, count=channel.slots)
        found = transport.combine(outputs.to(x.dtype), handle).wait()
        transport.check()
        sent = x if channel.format is None else quantize_rows(x, channel.format)
        expected = _toy_experts(sent, routing, first=0, count=experts)
        errors, sizes = (found - expected).norm(dim=1), expected.norm(dim=1)
        if wrong := int((~(errors <= _BOUNDS[channel.format] * sizes)).sum()):
            faults.append(MoEError(f"with {name}, {wrong} of {len(x)} tokens came back wrong"))
    return next(iter(faults), None)


def _batch(channel: Channel, tokens: int, ids_below: int) -> tuple[torch.Tensor, Routing]:
    generator = torch.Generator().manual_seed(channel.group.rank() << 32 | tokens + ids_below)
    x = torch.randn(tokens, channel.hidden, generator=generator).to(channel.device, channel.dtype)
    ids = torch.rand(tokens, ids_below, generator=generator).argsort(1)[:, : channel.top_k]
    weights = 1 + torch.rand(tokens, channel.top_k, generator=generator)
    return x, Routing(ids.int().to(channel.device), weights.to(channel.device))


def _toy_experts(rows: Rows, routing: Routing, *, first: int, count: int) -> torch.Tensor:
    """In fp32. Each expert scales the channels by factors of its own, so no other can stand in."""
    values = rows.float() if isinstance(rows, torch.Tensor) else rows.dequantize().float()
    experts = torch.arange(first + 1, first + count + 1, device=values.device)
    factors = (experts[:, None] * torch.arange(values.shape[1], device=values.device)).cos()
    holes = find_holes(routing.ids, count)
    weights = routing.weights.float().masked_fill(holes, 0)
    by_expert = values.new_zeros(len(values), count)
    by_expert.scatter_add_(1, routing.ids.long().masked_fill(holes, 0), weights)
    return values.masked_fill(holes.all(1, keepdim=True), 0) * (by_expert @ factors)


def _microseconds(transport: Transport, tokens: int) -> float:
    """The median of eager round trips with no experts. Every rank makes as many."""
    channel, peers, spans = transport.channel, transport.peers, []
    x, routing = _batch(channel, tokens, channel.slots * peers.size)
    stamp, outputs = blank_stamps(channel.device), None
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        handle = transport.dispatch(x, routing, stamp=stamp)
        shape = handle.wait()[0].shape
        outputs = x.new_zeros(shape) if outputs is None else outputs
        peers.read(transport.combine(outputs, handle).wait()[0, 0])
        spans.append(time.perf_counter() - start)
    transport.check()
    return 1e6 * statistics.median(spans[1:])
