"""The routing record, a router's rule, and the rule's plain PyTorch specification."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from moekit.errors import (
    FLOAT_DTYPES,
    ID_DTYPES,
    MoEError,
    require_choice,
    require_integer,
    require_number,
    require_tensor,
)

# Infinite logits are pulled in to +-LARGEST_LOGIT, and NaN ranks below all of them.
LARGEST_LOGIT = 1e38
NAN_RANK = -1.5e38
# Keeps renormalization finite when every chosen score underflows.
EPSILON = 1e-20


@dataclass(frozen=True, eq=False)
class Routing:
    """Which experts each token goes to, and with what weight.

    An id outside `[0, experts)` is a hole: it adds exactly zero, whatever its weight holds.

    Attributes:
        ids: `[tokens, top_k]`, int32 or int64. An id that repeats in a row counts each time.
        weights: `[tokens, top_k]`, floating point.
        counts: `[experts]` rows of each expert, where rows are already grouped by expert.
            It must agree with `ids`; a backend may use it to skip counting.
        capacity: with `counts`, the rows are slabs: expert `e`'s start at row `e * capacity`.
        expected_rows: about how many of the routes are not holes. It only steers tile sizes.
    """

    ids: torch.Tensor
    weights: torch.Tensor
    _: KW_ONLY
    counts: torch.Tensor | None = None
    capacity: int | None = None
    expected_rows: int | None = None

    def __post_init__(self) -> None:
        require_tensor("routing ids", self.ids, ID_DTYPES, ("tokens", "top_k"))
        device = self.ids.device
        require_tensor("routing weights", self.weights, FLOAT_DTYPES, self.ids.shape, device)
        if self.counts is not None:
            require_tensor("routing counts", self.counts, ID_DTYPES, ("experts",), device)
        if self.capacity is not None:
            require_integer("capacity", self.capacity)
            if self.counts is None:
                raise MoEError("capacity was given, but counts is None")
            slabs = len(self.counts) * self.capacity
            if self.ids.shape[1] != 1 or len(self.ids) < slabs:
                raise MoEError(
                    f"routing ids have shape {list(self.ids.shape)}; expected one route for each "
                    f"of at least {slabs} rows, as there are slabs with a capacity"
                )
        if self.expected_rows is not None:
            require_integer("expected_rows", self.expected_rows, least=0)


def find_holes(ids: torch.Tensor, num_experts: int) -> torch.Tensor:
    return (ids < 0) | (ids >= num_experts)


def repeats(values: torch.Tensor) -> torch.Tensor:
    """Which entries of `[tokens, top_k]` equal an earlier one of their row."""
    return (values[:, :, None] == values[:, None, :]).tril(-1).any(-1)


def merge_repeats(routing: Routing) -> Routing:
    """One route for each of a token's experts, with the sum of their weights."""
    ids, repeated = routing.ids, repeats(routing.ids)
    weights = torch.where(ids[:, :, None] == ids[:, None], routing.weights[:, None], 0).sum(2)
    return Routing(ids.masked_fill(repeated, -1), weights.masked_fill(repeated, 0))


def slab_routing(counts: torch.Tensor, capacity: int, expected_rows: int) -> Routing:
    """The routing of flattened slabs: each row goes to its slab's expert with weight 1."""
    experts = torch.arange(len(counts), dtype=torch.int32, device=counts.device)[:, None]
    filled = torch.arange(capacity, device=counts.device) < counts[:, None]
    ids = torch.where(filled, experts, -1).view(-1, 1)
    weights = torch.ones_like(ids, dtype=torch.float32)
    return Routing(ids, weights, counts=counts, capacity=capacity, expected_rows=expected_rows)


def require_usual_ids(routing: Routing, num_experts: int) -> None:
    """For `Options(check_ids=True)`: the only holes are -1 and `num_experts`. It syncs."""
    ids = routing.ids
    if len(outside := ids[(ids < -1) | (ids > num_experts)]):
        raise MoEError(f"routing ids hold {outside[0]}; expected -1 to {num_experts}")


def scoring_name(spelling: str) -> str:
    name = "sqrt-softplus" if spelling == "sqrtsoftplus" else spelling  # as configs spell it
    require_choice("scoring", name, ("softmax", "sigmoid", "sqrt-softplus"))
    return name


@dataclass(frozen=True)
class Rule:
    """How logits become a `Routing`. See `Router` for the fields."""

    num_experts: int
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: tuple[int, int] | None
    group_score: str

    def __post_init__(self) -> None:
        require_integer("num_experts", self.num_experts)
        require_integer("top_k", self.top_k)
        object.__setattr__(self, "scoring", scoring_name(self.scoring))
        require_choice("group_score", self.group_score, ("top2", "max"))
        require_number("scale", self.scale)
        if self.top_k > self.num_experts:
            raise MoEError(f"top_k is {self.top_k}; expected at most {self.num_experts} experts")
        if self.groups is None:
            return
        if not isinstance(self.groups, tuple | list) or len(self.groups) != 2:
            raise MoEError(f"groups is {self.groups!r}; expected (number of groups, groups kept)")
        count, kept = self.groups
        require_integer("the number of groups", count)
        require_integer("the number of groups kept", kept)
        if self.num_experts % count or kept > count:
            raise MoEError(
                f"groups is {self.groups}; expected a number of groups that divides "
                f"{self.num_experts} experts, and no more kept than there are"
            )
        if (within := kept * self.num_experts // count) < self.top_k:
            raise MoEError(f"groups={self.groups} keeps {within} experts; top_k is {self.top_k}")
        object.__setattr__(self, "groups", None if kept == count else (count, kept))


class Scores(NamedTuple):
    """A routing that is not computed yet, so that a backend can fuse it into a kernel."""

    rule: Rule
    logits: torch.Tensor  # [tokens, experts]
    selection_bias: torch.Tensor | None  # fp32 [experts]
    ids: torch.Tensor | None  # [tokens, top_k], where a hash table has already chosen

    def kind(self) -> Hashable:
        """All of it that a kernel is compiled for."""
        rule, logits, bias, ids = self
        return rule, logits.dtype, bias is not None and bias.dtype, ids is not None and ids.dtype


def routes_shape(choice: Routing | Scores) -> tuple[int, ...]:
    """`(tokens, top_k)`."""
    if isinstance(choice, Scores):
        return choice.logits.shape[0], choice.rule.top_k
    return choice.ids.shape


def route(scores: Scores) -> Routing:
    """The specification of the routing kernel: int32 ids, best first, and fp32 weights.

    Ties go to the lowest id. A NaN logit ranks last, and gives a NaN weight if it is chosen.
    """
    rule, raw = scores.rule, scores.logits.float()
    logits = raw.clamp(-LARGEST_LOGIT, LARGEST_LOGIT).nan_to_num(NAN_RANK)
    values = None  # a renormalized softmax needs only the chosen logits
    if scores.ids is not None:
        ids = scores.ids.long()
    elif scores.selection_bias is None and rule.groups is None:
        # Every scoring rises with the logit, which still tells apart scores that saturate.
        ids = _best(logits, rule.top_k)
    else:
        values = _score(logits, rule)
        merit = values if scores.selection_bias is None else values + scores.selection_bias
        merit = merit.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
        merit = merit.masked_fill(raw.isnan() | merit.isnan(), NAN_RANK)
        ids = _best(_drop_groups(merit, rule), rule.top_k)

    chosen = logits.gather(1, ids)
    if rule.scoring == "softmax" and rule.renormalize:
        weights = chosen.softmax(-1)
    else:
        weights = (_score(logits, rule) if values is None else values).gather(1, ids)
        if rule.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + EPSILON)
    if rule.scale != 1:
        weights = weights * rule.scale
    return Routing(ids.int(), weights.masked_fill(chosen == NAN_RANK, torch.nan))


def _score(logits: torch.Tensor, rule: Rule) -> torch.Tensor:
    if rule.scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if rule.scoring == "sigmoid" else functional.softplus(logits).sqrt()


def _best(merit: torch.Tensor, count: int) -> torch.Tensor:
    # torch.topk promises no order among ties.
    return merit.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _drop_groups(merit: torch.Tensor, rule: Rule) -> torch.Tensor:
    if rule.groups is None:
        return merit
    count, kept = rule.groups
    grouped = merit.unflatten(1, (count, rule.num_experts // count))
    leaders = min(2 if rule.group_score == "top2" else 1, grouped.shape[-1])
    best = _best(grouped.topk(leaders).values.sum(-1), kept)
    dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
