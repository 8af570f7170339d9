"""moekit as the experts of vLLM's modular kernel. Importing this imports vLLM.

The kernel's other half is one of vLLM's transports, which brings the rows and takes them back.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from moekit.experts import backend_of
from moekit.routing import Routing, slab_routing

# Rows travel in 16 bits, whatever the weights' format.
PLAIN_ROWS = FUSED_MOE_UNQUANTIZED_CONFIG
_NO_WORKSPACE = (0,)


def kernel(transport: Any, method: Any, layer: Any) -> Any:
    experts: _ModularExperts
    if transport.activation_format.is_batched:
        capacity = (transport.max_num_tokens_per_rank(), transport.num_dispatchers())
        experts = _BatchedExperts(method, layer, *capacity)
    else:
        experts = _StandardExperts(method, layer)
    return modular_kernel.FusedMoEKernel(transport, experts)


class _ModularExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, method: Any, layer: Any, *capacity: int) -> None:
        super().__init__(method.moe, PLAIN_ROWS, *capacity)
        self.method, self.layer = method, layer

    # Only vLLM's choice among its own backends asks these. `limits` has already chosen.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda _: True)
    _supports_quant_scheme = staticmethod(lambda *_: True)


class _StandardExperts(_ModularExperts):
    """`[rows, hidden]` with global ids, which are -1 in padding rows."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: Any) -> tuple[Any, ...]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (rows, hidden)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        output.copy_(self.method.run(self.layer, hidden_states, Routing(topk_ids, weights)))


class _BatchedExperts(_ModularExperts):
    """`[local experts, capacity, hidden]` slabs. The transport weights and sums the outputs."""

    _is_warm = False

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, _: int, hidden: int, top_k: int, total: int, local: int, *rest: Any
    ) -> tuple[Any, ...]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (local, capacity, hidden)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        local, capacity, _hidden = hidden_states.shape
        experts, rows = self.method.experts(self.layer), hidden_states.flatten(0, 1)
        counts = expert_tokens_meta.expert_num_tokens[:local]
        if not self._is_warm:
            # DeepEP's slabs have one shape, so only the expected rows choose the kernels.
            most = min(len(rows), self.method.moe.max_num_tokens * topk_ids.shape[1])
            for expected in backend_of(experts).warmup_sizes(most, 1):
                experts.forward(rows, slab_routing(torch.zeros_like(counts), capacity, expected))
            self._is_warm = True
        # On average a rank receives as many routes as it sends.
        routing = slab_routing(counts, capacity, topk_ids.numel())
        output.copy_(experts.forward(rows, routing).view_as(output))
