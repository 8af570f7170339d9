"""vLLM's routers as moekit's, fused into the experts' kernels. Importing this imports vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from moekit.errors import MoEError
from moekit.experts import Experts, backend_of, route_and_run
from moekit.integrations.borrowing import Loan
from moekit.integrations.vllm.logits import take_over_projection
from moekit.integrations.vllm.method import MoekitMethod
from moekit.integrations.warming import warm_up_like
from moekit.router import Router, scores_of
from moekit.routing import Routing

# vLLM pads a batch to the size of a CUDA graph, and has graphs for 1 and 2 tokens. Its own router
# gives padding rows no expert, which saves more than fusing does.
_NEVER_PADDED = 2
_ROUTER_STEPS = frozenset({"select_experts", "_select_experts", "_compute_routing"})


class MoekitRunner(MoERunner):  # type: ignore[misc]
    """It decides at each call. As a monolithic method, the layer could never record its routing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._moekit_router = Loan[Router | None]()
        self._is_routing_warm = False
        self._is_first_call = True

    def _apply_quant_method(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
        shared_experts_overlapping: bool = False,
        hidden_states_scale: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor | None, Any]:
        x, logits, shared = hidden_states, router_logits, self._shared_experts
        if self._is_first_call and isinstance(self._quant_method, MoekitMethod):
            # Not sooner, since vLLM chooses the gate's own kernels once its weight is loaded.
            take_over_projection(self.gate, lambda: backend_of(self._experts()), x.dtype)
        self._is_first_call = False
        router = self._fusable_router(logits)
        if router is not None and not self._is_routing_warm:
            self._warm_up(router, x.dtype, logits)
        may_be_padded = len(x) > _NEVER_PADDED and get_moe_padding_mask(len(x)) is not None
        if router is None or may_be_padded:
            rest = (input_ids, shared_experts_overlapping, hidden_states_scale)
            return super()._apply_quant_method(x, logits, shared_experts_input, *rest)
        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        output = self._route_and_run(router, x, logits)
        if shared_experts_overlapping:
            shared.wait()
        return None if shared is None else shared.output, output

    def _route_and_run(self, router: Router, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return route_and_run(self._experts(), x, scores_of(router, logits, None))

    def _experts(self) -> Experts:
        return self._quant_method.experts(self.routed_experts)

    def _fusable_router(self, logits: torch.Tensor) -> Router | None:
        method, stock = self._quant_method, self.router
        if not isinstance(method, MoekitMethod) or method.moe_kernel is not None:
            return None
        # The two routers differ in the last bit, and the batch size would choose between them.
        if method.options.batch_invariant or _is_watched(stock):
            return None
        if "forward_modular" in vars(self.routed_experts):
            return None
        rule, bias = _rule_of(stock), getattr(stock, "e_score_correction_bias", None)
        if rule is None or logits.shape[1] != stock.global_num_experts:
            return None
        return self._moekit_router.get([bias], rule, lambda: _router(stock, rule, bias))

    def _warm_up(self, router: Router, dtype: torch.dtype, logits: torch.Tensor) -> None:
        """For both routers, as later calls may take either."""
        method, layer = self._quant_method, self.routed_experts
        ids = logits.new_zeros(1, router.top_k, dtype=torch.int32)
        example = Routing(ids, ids.float())

        def run(rows: torch.Tensor, _: Routing) -> None:
            self._route_and_run(router, rows, logits.new_zeros(len(rows), router.num_experts))

        method.warm_up(layer, dtype, example)
        warm_up_like(method.experts(layer), method.max_tokens, dtype, example, run)
        self._is_routing_warm = True


def _is_watched(router: Any) -> bool:
    """Whether something records, remaps or replaces its choices."""
    readers = (getattr(router, "capture_fn", None), router._routing_replay_out, router.eplb_state)
    return any(one is not None for one in readers) or not _ROUTER_STEPS.isdisjoint(vars(router))


def _rule_of(router: Any) -> dict[str, Any] | None:
    """`Router`'s keywords, by the exact class. None if the rule has more to it."""
    kind = type(router).__name__
    if kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"):
        return None
    rule = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    if kind == "FusedTopKRouter":
        return rule
    if router.num_fused_shared_experts:
        return None
    rule["scale"] = router.routed_scaling_factor
    if kind == "FusedTopKBiasRouter":
        return rule if router._hash_indices_table is None and router.bias_vl is None else None
    if router.num_expert_group >= router.global_num_experts:  # vLLM then ignores the groups
        return None
    merit = "max" if router.e_score_correction_bias is None else "top2"
    return rule | {"groups": (router.num_expert_group, router.topk_group), "group_score": merit}


def _router(stock: Any, rule: dict[str, Any], bias: torch.Tensor | None) -> Router | None:
    if bias is not None and (bias.dtype != torch.float32 or not bias.is_contiguous()):
        return None  # a copy would miss a reload
    try:
        bias = None if bias is None else bias.data
        return Router(stock.global_num_experts, stock.top_k, selection_bias=bias, **rule)
    except MoEError:
        return None
