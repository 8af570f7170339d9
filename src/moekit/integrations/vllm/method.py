"""The quantization method that runs moekit's experts. Importing this imports vLLM."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.utils.math_utils import round_up

from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.integrations.borrowing import Loan
from moekit.integrations.vllm import modular, weights
from moekit.integrations.vllm.storage import PROJECTIONS, storage_of
from moekit.integrations.warming import warm_up_like
from moekit.options import Options
from moekit.routing import Routing

# What vLLM's loaders and models read from a method.
_SHOWN = ("block_quant", "use_global_sf", "weight_scale_refine", "weight_dtype")


class MoekitMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """The stock method creates the parameters, and is never asked to repack them.

    It wraps the stock method and does not subclass it: models that recognise a stock method go on
    to use its kernel and its layout.
    """

    experts_cls = None
    moe_kernel: Any
    supports_eplb = True  # all that belongs to an expert is in the layer's parameters

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.moe)
        self.stock = stock
        self.storage = storage_of(stock)
        self.activation = weights.activation_of(stock.moe)
        self.options = Options(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        self._names = [*self.storage.names(), "expert_map"]
        self._loan = Loan[Experts]()
        self._is_warm = False
        for name in _SHOWN:
            if hasattr(stock, name):
                setattr(self, name, getattr(stock, name))

    @property
    def is_monolithic(self) -> bool:
        return False

    @property
    def max_tokens(self) -> int:
        """That one call can have, with those of the other ranks."""
        return self.moe.max_num_tokens * self.moe.dp_size

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.stock.uses_weight_scale_2_pattern()

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        return hidden, round_up(intermediate, self.storage.padding)

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        self.stock.create_weights(layer, *sizes, **attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        # Nothing is borrowed yet: a reload or an offload shows this method temporary tensors.
        if self.storage.convert is not None:
            for prefix in PROJECTIONS:
                self.storage.convert(layer, prefix)
        is_spread = self.moe.moe_parallel_config.use_all2all_kernels or self.moe.dp_size > 1
        if is_spread and self.moe_kernel is None:
            transport = maybe_make_prepare_finalize(
                self.moe, modular.PLAIN_ROWS, layer._expert_routing_tables(), True
            )
            self.moe_kernel = modular.kernel(transport, self, layer)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.moe_kernel is None:
            return self.run(layer, x, Routing(topk_ids, topk_weights))
        first, down = (getattr(layer, f"{one}_{self.storage.data}") for one in PROJECTIONS)
        return self.moe_kernel.apply(
            *(x, first, down, topk_weights, topk_ids, layer.activation, layer.global_num_experts),
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def run(self, layer: Any, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        self.warm_up(layer, x.dtype, routing)
        return self.experts(layer).forward(x, routing)

    def warm_up(self, layer: Any, dtype: torch.dtype, example: Routing) -> None:
        """The first call is vLLM's profiling run, whose few sizes leave kernels for requests."""
        if not self._is_warm:
            experts = self.experts(layer)
            warm_up_like(experts, self.max_tokens, dtype, example, experts.forward)
            self._is_warm = True

    def experts(self, layer: Any) -> Experts:
        tensors = [getattr(layer, name, None) for name in self._names]
        return self._loan.get(tensors, None, lambda: self._borrow(layer))

    def _borrow(self, layer: Any) -> Experts:
        # A transport weights the inputs itself, and slabs are already in local order.
        kernel = self.moe_kernel
        in_slabs = kernel is not None and kernel.prepare_finalize.activation_format.is_batched
        try:
            return Experts(
                **weights.arguments(layer, self.storage),
                activation=self.activation,
                expert_map=None if in_slabs else layer.expert_map,
                weight_on_input=layer.apply_router_weight_on_input and kernel is None,
                options=self.options,
            )
        except MoEError as error:
            raise MoEError(f"{layer.layer_name}: {error}") from error


@functools.cache
def method_class(stock: str) -> type[MoekitMethod]:
    """vLLM's loader tells checkpoint dialects apart by words in the name of the method's class."""
    return type(f"Moekit{stock}", (MoekitMethod,), {})
