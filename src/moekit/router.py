"""The router module: logits in, `Routing` out."""

import dataclasses
from typing import Any

import torch
from torch.nn import functional

from moekit.backends.routing import route_on_device
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_tensor
from moekit.inference import InferenceModule, without_backward
from moekit.routing import Routing, Rule, Scores, find_holes, route


class Router(InferenceModule):
    """Chooses each token's `top_k` experts and their weights. Ties go to the lowest id.

    Args:
        scoring: "softmax", "sigmoid" or "sqrt-softplus", also spelled "sqrtsoftplus".
        renormalize: divide the chosen scores by their sum.
        scale: multiplies the weights, after renormalization.
        groups: (number of groups, groups kept): choose only among the best groups of experts.
        group_score: a group's merit: the sum of its "top2" scores, or its "max".
        selection_bias: `[num_experts]`, added to the scores for the choice but not the weights.
        table: `[vocabulary, top_k]` expert ids. A token's id then picks its experts.
    """

    selection_bias: torch.Tensor | None
    table: torch.Tensor | None
    _unknown_token: torch.Tensor | None

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: tuple[int, int] | None = None,
        group_score: str = "top2",
        selection_bias: torch.Tensor | None = None,
        table: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self._rule = Rule(
            num_experts, top_k, scoring, bool(renormalize), scale, groups, group_score
        )
        if selection_bias is not None:
            require_tensor("selection_bias", selection_bias, FLOAT_DTYPES, (num_experts,))
            selection_bias = selection_bias.detach().float().contiguous()
        flag = None
        if table is not None:
            self._check_table(table)
            if selection_bias is not None or self._rule.groups is not None:
                raise MoEError("table fixes the choice, so selection_bias and groups must be None")
            flag = torch.zeros((), dtype=torch.bool, device=table.device)
        self.register_buffer("selection_bias", selection_bias)
        self.register_buffer("table", None if table is None else table.detach())
        self.register_buffer("_unknown_token", flag, persistent=False)

    @property
    def num_experts(self) -> int:
        return self._rule.num_experts

    @property
    def top_k(self) -> int:
        return self._rule.top_k

    @property
    def scoring(self) -> str:
        return self._rule.scoring

    @property
    def renormalize(self) -> bool:
        return self._rule.renormalize

    @property
    def scale(self) -> float:
        return self._rule.scale

    @property
    def groups(self) -> tuple[int, int] | None:
        """None also where every group is kept, which restricts nothing."""
        return self._rule.groups

    @property
    def group_score(self) -> str:
        return self._rule.group_score

    def forward(self, logits: torch.Tensor, token_ids: torch.Tensor | None = None) -> Routing:
        """`[tokens, num_experts]` logits to int32 ids and fp32 weights, best first."""
        scores = scores_of(self, logits, token_ids)
        with torch.no_grad():
            routing = route_on_device(scores)
        if torch.is_grad_enabled() and logits.requires_grad:
            return Routing(routing.ids, without_backward(lambda: routing.weights, logits))
        return routing

    def _reweigh(self, logits: torch.Tensor, ids: torch.Tensor) -> Routing:
        """The routing that `forward` would give had it chosen `ids`. Holes get no share."""
        holes = find_holes(ids, self.num_experts)
        # A hole points at an added expert, whose every score is zero.
        padded = functional.pad(logits.detach().float(), (0, 1), value=-torch.inf)
        scores = Scores(self._rule, padded, None, ids.masked_fill(holes, self.num_experts))
        return Routing(ids.masked_fill(holes, -1).int(), route(scores).weights)

    @torch.inference_mode()
    def _raise_fault(self) -> None:
        if self.table is not None and self._unknown_token is not None and self._unknown_token:
            self._unknown_token.zero_()
            raise MoEError(f"token_ids held an id outside the hash table's {len(self.table)} rows")

    def _check_table(self, table: torch.Tensor) -> None:
        require_tensor("table", table, ID_DTYPES, ("vocabulary", self.top_k))
        if not len(table):
            raise MoEError("table has no rows; expected one for each token id")
        if not table.is_meta and len(outside := table[(table < 0) | (table >= self.num_experts)]):
            raise MoEError(f"table holds id {outside[0]}; expected 0 to {self.num_experts - 1}")

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        """Refuse the tensors of a state dict that the constructor would refuse."""
        if self.selection_bias is not None and (name := prefix + "selection_bias") in state:
            require_tensor(name, state[name], FLOAT_DTYPES, (self.num_experts,))
        if self.table is not None and prefix + "table" in state:
            self._check_table(state[prefix + "table"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.selection_bias is not None:
            # With assign=True it arrives in the checkpoint's dtype and strides.
            self.selection_bias = self.selection_bias.float().contiguous()
        if self.table is not None and self._unknown_token is not None:
            # No state dict holds the flag: it may be left on the meta device, or uninitialized.
            if self._unknown_token.device != self.table.device:
                self._unknown_token = self.table.new_zeros((), dtype=torch.bool)
            with torch.inference_mode():
                self._unknown_token.zero_()

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value!r}" for name, value in dataclasses.asdict(self._rule).items()
        )


def scores_of(router: Router, logits: torch.Tensor, token_ids: torch.Tensor | None) -> Scores:
    """The routing of `logits`, checked but not computed, for a backend to fuse."""
    bias, table = router._buffers["selection_bias"], router._buffers["table"]
    held = bias if table is None else table
    device = None if held is None else held.device
    require_tensor("logits", logits, FLOAT_DTYPES, ("tokens", router.num_experts), device)
    if table is None:
        return Scores(router._rule, logits, bias, None)
    if token_ids is None:
        raise MoEError("this router has a hash table, so it needs token_ids; found None")
    require_tensor("token_ids", token_ids, ID_DTYPES, device=device)
    if token_ids.numel() != len(logits):
        raise MoEError(f"token_ids has {token_ids.numel()} ids; expected {len(logits)}")
    token_ids = token_ids.flatten()
    unknown = (token_ids < 0) | (token_ids >= len(table))
    assert router._unknown_token is not None
    if torch.compiler.is_compiling():
        router._unknown_token.logical_or_(unknown.any())
    else:
        with torch.inference_mode():  # the only mode that can write a flag made in it
            router._unknown_token.logical_or_(unknown.any())
        if logits.is_cpu:
            router._raise_fault()
    logits = logits.masked_fill(unknown[:, None], torch.nan)
    return Scores(router._rule, logits, None, table[token_ids.masked_fill(unknown, 0)])
