"""The expert cache's two launches. `moekit.caching.slots` has their specification.

    routes ─ `admit`: look up, evict ─ `wanted` ─ `fetch`: copy over the bus ─ the usual kernels

Neither tells the host anything, so a CUDA graph replays them for any routing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels import topk
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import dense
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.kernels.topk import Logits, route_tokens
from moekit.routing import Routing, Scores

_NEVER = tl.constexpr(2**63 - 1)
# Together they keep several times the bus's bandwidth-delay product in flight, on few SMs.
_PROGRAMS, _WORDS = 32, 4096


class SlotTable(NamedTuple):
    """Which expert is in which slot. Every slot always holds one."""

    slot_of: Any  # int32 [experts], and -1 for those that are absent
    expert_in: Any  # int32 [slots]
    last_use: Any  # int64 [slots]: the number of the last route that took it
    clock: Any  # int64: the routes so far


@triton.jit(do_not_specialize=["num_routes"])
def _admit(
    logits: Logits,
    ids: tl.tensor,
    weights: tl.tensor,
    table: SlotTable,
    found: tl.tensor,
    wanted: tl.tensor,
    counters: tl.tensor,
    num_routes: tl.tensor,
    experts: tl.constexpr,
    slots: tl.constexpr,
) -> None:
    """One warp, whose lanes stand for the routes and also for the slots."""
    index = tl.arange(0, max(32, triton.next_power_of_2(slots)))
    pdl_wait()
    before = tl.load(table.clock)
    if logits.raw is not None:
        route_tokens(logits, ids, weights, 0, num_routes // logits.topk.rule.top_k, 1)
        tl.debug_barrier()
    expert = tl.load(ids + index, index < num_routes, -1)
    live = (expert >= 0) & (expert < experts)
    expert = tl.where(live, expert, -1).to(tl.int32)
    slot = tl.load(table.slot_of + expert, live, -1)
    number = before + tl.cumsum(live.to(tl.int32), 0)
    routes, hits = tl.sum(live.to(tl.int32)), tl.sum((slot >= 0).to(tl.int32))
    tl.atomic_max(table.last_use + slot, number, slot >= 0, "relaxed")
    arriving = tl.full(index.shape, -1, tl.int32)
    if hits < routes:
        tl.debug_barrier()
        last_use = tl.load(table.last_use + index, index < slots, _NEVER, cache_modifier=".cg")
        leaving = tl.load(table.expert_in + index, index < slots, -1)
        first = tl.min(tl.where(live & (slot < 0), index, slots))
        while first < slots:
            missed = tl.max(tl.where(index == first, expert, -1))
            victim = tl.min(tl.where(last_use == tl.min(last_use), index, slots))
            last_use = tl.where(index == victim, _NEVER, last_use)
            arriving = tl.where(index == victim, missed, arriving)
            slot = tl.where(expert == missed, victim, slot)
            first = tl.min(tl.where(live & (slot < 0), index, slots))
        tl.store(table.slot_of + leaving, -1, arriving >= 0)
        tl.store(table.slot_of + arriving, index, arriving >= 0)
        tl.store(table.expert_in + index, arriving, arriving >= 0)
        tl.atomic_max(table.last_use + slot, number, live, "relaxed")
    tl.store(found + index, slot, index < num_routes)
    tl.store(wanted + index, arriving, index < slots)
    tl.store(table.clock, before + routes)
    tl.atomic_add(counters + index, tl.where(index == 0, routes, hits), index < 2, "relaxed")


def admit(
    launcher: Launcher,
    table: SlotTable,
    choice: Routing | Scores,
    wanted: torch.Tensor,
    counters: torch.Tensor,
) -> Routing:
    """The routing, with slots for ids. `Scores` must be of one token.

    It adds the routes and the hits to `counters`.
    """
    logits = Logits()
    if isinstance(choice, Scores):
        logits, choice = topk.as_logits(choice), topk.empty_routing(choice)
    ids, weights = dense(choice.ids), dense(choice.weights)
    found = torch.empty_like(ids, dtype=torch.int32)
    # Without PDL, every SM's L1 is cleared here. Later kernels read slots before their own wait,
    # and could find an evicted expert's lines there.
    launcher.start(
        *(_admit, 1, logits, ids, weights, table, found, wanted, counters, ids.numel()),
        *(table.slot_of.shape[0], table.expert_in.shape[0]),
        num_warps=1,
    )
    return Routing(found, weights)


class Transfer(NamedTuple):
    """One of an expert's tensors in each place, as `[experts or slots, words]`."""

    host: Any
    target: Any
    slots: Any
    words: Any  # constexpr
    first_block: Any  # constexpr: the blocks of the tensors before it


@triton.jit
def _copy_block(
    transfer: Transfer,
    block: tl.tensor,
    expert: tl.tensor,
    slot: tl.tensor,
    place: tl.tensor,
    size: tl.constexpr,
) -> None:
    block -= transfer.first_block
    if (block >= 0) & (block < (transfer.words + size - 1) // size):
        word = tl.cast(block, tl.int64) * size + tl.arange(0, size)
        source = transfer.host + expert.to(tl.int64) * transfer.words
        if slot >= 0:
            source = transfer.slots + slot.to(tl.int64) * transfer.words
        values = tl.load(source + word, word < transfer.words, cache_modifier=".cg")
        target = transfer.target + place.to(tl.int64) * transfer.words
        tl.store(target + word, values, word < transfer.words)


@triton.jit(do_not_specialize=["first"])
def _fetch(
    transfers: tl.tuple,
    wanted: tl.tensor,
    slot_of: tl.tensor | None,
    first: tl.tensor,
    places: tl.constexpr,
    blocks: tl.constexpr,
    size: tl.constexpr,
) -> None:
    index = tl.arange(0, triton.next_power_of_2(places))
    pdl_wait()
    experts = tl.load(wanted + first + index, index < places, -1)
    for work in range(
        tl.program_id(0), tl.sum((experts >= 0).to(tl.int32)) * blocks, tl.num_programs(0)
    ):
        place = tl.sum((tl.cumsum((experts >= 0).to(tl.int32), 0) <= work // blocks).to(tl.int32))
        expert = tl.load(wanted + first + place)
        slot = tl.full([], -1, tl.int32) if slot_of is None else tl.load(slot_of + expert)
        for part in tl.static_range(len(transfers)):
            _copy_block(transfers[part], work % blocks, expert, slot, place, size)


class Fetcher:
    """Copies experts into `targets`: from `slots` where `slot_of` has one, and else from `host`."""

    def __init__(
        self,
        host: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        slots: Sequence[torch.Tensor],
        slot_of: torch.Tensor | None,
    ) -> None:
        sources = [_as_words(tensor) for tensor in host]
        words = [tensor.shape[1] for tensor in sources]
        *firsts, blocks = itertools.accumulate((-(-one // _WORDS) for one in words), initial=0)
        places = (map(_as_words, each) for each in (targets, slots))
        constants = (map(tl.constexpr, each) for each in (words, firsts))
        self._transfers = tuple(map(Transfer, sources, *places, *constants))
        self._sizes = (targets[0].shape[0], blocks, _WORDS)
        self._slot_of, self._launcher = slot_of, Launcher()
        # A staging buffer is filled on a stream of its own, after an event.
        self._pdl = slot_of is None and supports_pdl(targets[0].device)

    def __call__(self, wanted: torch.Tensor, first: int) -> None:
        self._launcher.start(
            *(_fetch, _PROGRAMS, self._transfers, wanted, self._slot_of, first, *self._sizes),
            launch_pdl=self._pdl,
        )


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """`[experts, words]`, in 32 bits where an expert's bytes divide into them."""
    rows = tensor.view(-1).view(torch.uint8).view(tensor.shape[0], -1)
    return rows if rows.shape[1] % 4 else rows.view(torch.int32)
