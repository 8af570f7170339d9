"""`moekit.routing.route` as a kernel, and as functions that other kernels fuse.

A token belongs to one warp. Tensors are `[tokens, parts, lanes]`, where a part is a group of
experts, or 32 of them if the rule has no groups, so a reduction over parts stays in registers.
Merits become integers in the same order, which a warp reduces in one instruction.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit import routing
from moekit.kernels.activation import sigmoid
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import dense
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.routing import Routing, Rule, Scores

_LARGEST = tl.constexpr(routing.LARGEST_LOGIT)
_NAN_RANK = tl.constexpr(routing.NAN_RANK)
_EPSILON = tl.constexpr(routing.EPSILON)
_TAKEN = tl.constexpr(-(2**31))
_TOKENS = 4  # a program


@dataclass(frozen=True)
class TopK:
    """A routing rule, with the sizes of the tensors that it is worked out on."""

    rule: Rule
    part_size: int
    parts: int
    lanes: int
    slots: int


class Logits(NamedTuple):
    """`Scores`, as kernels take them, or all None."""

    raw: Any = None
    bias: Any = None
    ids: Any = None
    topk: Any = None  # a constexpr TopK


@functools.cache
def topk_of(rule: Rule) -> tl.constexpr:
    size = rule.num_experts // rule.groups[0] if rule.groups else 32
    parts, lanes, slots = (
        triton.next_power_of_2(count)
        for count in (-(-rule.num_experts // size), max(32, size), max(32, rule.top_k))
    )
    return tl.constexpr(TopK(rule, size, parts, lanes, slots))


def as_logits(scores: Scores) -> Logits:
    rule, logits, bias, ids = scores
    return Logits(
        dense(logits),
        None if bias is None else dense(bias),
        None if ids is None else dense(ids),
        topk_of(rule),
    )


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    key = _flip(value.to(tl.int32, bitcast=True))
    return tl.where(key == -1, 0, key)  # minus zero ties with zero


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    return _flip(key).to(tl.float32, bitcast=True)


@triton.jit
def _bounded(x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, _NAN_RANK, tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST))


@triton.jit
def _largest(keys: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(keys, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _unaligned(index: tl.tensor, token: tl.tensor) -> tl.tensor:
    """`index`, its alignment hidden: Triton then gives a lane a value, and so a warp a token."""
    return index + (token >> 31)


@triton.jit
def _warps_by_token(start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """`start + offsets`, for a load that gives each token a warp.

    Triton spreads lanes along the most contiguous dimension, and warps along the next. Its releases
    break the tie between tokens and parts differently, so this breaks it for them. The claim makes
    no load wider, as only the lanes' dimension can be vectorized.
    """
    pointers = start + offsets
    if pointers.shape[0] > 1:
        pointers = tl.max_contiguous(pointers, [2, 1, 32])
    return pointers


@triton.jit
def _score(logit: tl.tensor, top: tl.tensor, total: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    if rule.scoring == "softmax":
        score = tl.exp(logit - top) / total
    elif rule.scoring == "sigmoid":
        score = sigmoid(logit)
    else:
        power = tl.exp(logit)
        series = power * (1.0 + power * (-0.5 + power * (1.0 / 3.0 - 0.25 * power)))
        softplus = tl.where(power < 0.03, series, tl.log(1.0 + power))
        score = tl.sqrt_rn(tl.where(logit > 20.0, logit, softplus))
    return score


@triton.jit
def _drop_groups(keys: tl.tensor, part: tl.tensor, topk: tl.constexpr) -> tl.tensor:
    merit = tl.max(keys, 2, keep_dims=True)
    if topk.rule.group_score == "top2" and topk.part_size > 1:
        leads = keys == merit
        second = tl.max(tl.where(leads, _TAKEN, keys), 2, keep_dims=True)
        second = tl.where(tl.sum(leads.to(tl.int32), 2, keep_dims=True) > 1, merit, second)
        merit = _key(_value(merit) + _value(second))
    real = part < topk.rule.groups[0]
    merit = tl.where(real, merit, _TAKEN)
    for _ in range(topk.rule.groups[1]):
        wins = merit == tl.max(merit, 1, keep_dims=True)
        best = tl.min(tl.where(wins, part, topk.parts), 1, keep_dims=True)
        merit = tl.where(part == best, _TAKEN, merit)
    return tl.where(merit == _TAKEN, keys, _TAKEN)


@triton.jit
def choose(
    logits: Logits,
    token: tl.tensor,
    part: tl.tensor,
    lane: tl.tensor,
    slot: tl.tensor,
    ranks: tl.tensor,
    cache: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`[tokens, 1, slots]` ids and weights. The caller's indexes fix the layout in Gluon.

    With fewer `ranks` than `top_k`, only that many ids mean anything, and no weight.
    """
    topk: tl.constexpr = logits.topk
    rule: tl.constexpr = topk.rule
    row = logits.raw + token.to(tl.int64) * rule.num_experts
    expert = part * topk.part_size + lane
    real = (lane < topk.part_size) & (expert < rule.num_experts)
    place = _unaligned(expert, token)
    raw = tl.load(_warps_by_token(row, place), real, 0.0, cache_modifier=cache).to(tl.float32)
    logit = _bounded(raw)
    keys = tl.where(real, _key(logit), _TAKEN)
    top = _value(_largest(keys))
    total = tl.where(real, tl.exp(logit - top), 0.0)
    total = tl.sum(tl.sum(total, 1, keep_dims=True), 2, keep_dims=True)

    live = slot < rule.top_k
    steered: tl.constexpr = logits.bias is not None or rule.groups is not None
    if logits.ids is not None:
        given = logits.ids + token.to(tl.int64) * rule.top_k + slot
        ids = tl.load(given, live, 0, cache_modifier=cache).to(tl.int32)
    else:
        merits = keys
        if steered:
            merit = _score(logit, top, total, rule)
            if logits.bias is not None:
                bias = _warps_by_token(logits.bias, place)
                merit += tl.load(bias, real, 0.0, cache_modifier=cache)
            merits = tl.where(real, _key(_bounded(tl.where(raw != raw, raw, merit))), _TAKEN)
        if rule.groups is not None and rule.groups[1] < rule.groups[0]:
            merits = _drop_groups(merits, part, topk)
        ids = (token * 0 + slot * 0).to(tl.int32)
        picked = ids
        for rank in range(ranks):
            key = _largest(merits)
            best = tl.where(merits == key, expert, rule.num_experts)
            best = tl.min(tl.min(best, 1, keep_dims=True), 2, keep_dims=True)
            merits = tl.where(expert == best, _TAKEN, merits)
            ids, picked = tl.where(slot == rank, best, ids), tl.where(slot == rank, key, picked)
        logit = _value(picked)
    if logits.ids is not None or steered:
        logit = _bounded(tl.load(row + ids, live, 0.0, cache_modifier=cache).to(tl.float32))

    if rule.renormalize and rule.scoring == "softmax":
        top = _value(tl.max(tl.where(live, _key(logit), _TAKEN), 2, keep_dims=True))
        weights = tl.exp(logit - top)
    else:
        weights = _score(logit, top, total, rule)
    if rule.renormalize:
        weights /= tl.sum(tl.where(live, weights, 0.0), 2, keep_dims=True) + _EPSILON
    return ids, tl.where(logit == _NAN_RANK, float("nan"), weights * rule.scale)


@triton.jit
def route_tokens(
    logits: Logits,
    ids: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    count: tl.constexpr,
) -> None:
    """Store the routing of `count` tokens from `first` on."""
    topk: tl.constexpr = logits.topk
    token = first + tl.arange(0, count)[:, None, None]
    part = tl.arange(0, topk.parts)[None, :, None]
    lane = tl.arange(0, topk.lanes)[None, None, :]
    slot = tl.arange(0, topk.slots)[None, None, :]
    chosen, shares = choose(
        logits, tl.minimum(token, tokens - 1), part, lane, slot, topk.rule.top_k, ""
    )
    route = token.to(tl.int64) * topk.rule.top_k + _unaligned(slot, token)
    live = (token < tokens) & (slot < topk.rule.top_k)
    tl.store(ids + route, chosen, live)
    tl.store(weights + route, shares, live)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: Logits, ids: tl.tensor, weights: tl.tensor, tokens: tl.tensor, count: tl.constexpr
) -> None:
    pdl_wait()
    route_tokens(logits, ids, weights, tl.program_id(0) * count, tokens, count)


def empty_routing(scores: Scores) -> Routing:
    shape = (scores.logits.shape[0], scores.rule.top_k)
    ids = scores.logits.new_empty(shape, dtype=torch.int32)
    return Routing(ids, torch.empty_like(ids, dtype=torch.float32))


def route(launcher: Launcher, scores: Scores) -> Routing:
    found, tokens = empty_routing(scores), scores.logits.shape[0]
    if tokens:
        launcher.start(
            *(_route, -(-tokens // _TOKENS)),
            *(as_logits(scores), found.ids, found.weights, tokens, _TOKENS),
            num_warps=_TOKENS,
            launch_pdl=supports_pdl(found.ids.device),
        )
    return found
