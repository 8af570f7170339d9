"""The classes that stand in for vLLM's. Importing this imports vLLM."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.utils import refill_derived

from moekit.backends.triton.availability import why_unavailable
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.integrations.borrowing import Loan
from moekit.integrations.vllm import weights
from moekit.options import Options
from moekit.routing import Routing

# Only loggers under vLLM's name reach its handlers.
logger = init_logger("vllm.moekit")


class MoekitRoutedExperts(RoutedExperts):  # type: ignore[misc]
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        stock = super()._get_quant_method(prefix, quant_config, moe_config)
        name = type(stock).__name__
        try:
            _require_supported(moe_config, quant_config)
            method = _method_class(name)(stock)
        except MoEError as reason:
            logger.info_once("moekit leaves the experts of %s to vLLM: %s", name, str(reason))
            return stock
        format = str(method.storage.format or moe_config.in_dtype)
        logger.info_once("moekit runs the experts of %s (%s)", name, format)
        return method


class MoekitMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """The stock method creates the parameters, and is never asked to repack them.

    It wraps the stock method and does not subclass it: models that recognise a stock method go on
    to use its kernel and its layout.
    """

    experts_cls = None

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.moe)
        self.stock = stock
        self.storage = weights.storage_of(stock)
        self.activation = weights.activation_of(stock.moe)
        if self.storage.format is not None and weights.is_interleaved(stock.moe):
            raise MoEError("its quantized gate and up are interleaved")
        self.options = Options(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        self._names = [*self.storage.names(), "expert_map"]
        self._loan = Loan[Experts]()
        self._is_warm = False
        # What the loader and the models read from a method.
        self.block_quant = getattr(stock, "block_quant", False)
        self.use_global_sf = getattr(stock, "use_global_sf", False)
        self.weight_scale_refine = getattr(stock, "weight_scale_refine", None)

    @property
    def is_monolithic(self) -> bool:
        return False

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.stock.uses_weight_scale_2_pattern()

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        self.stock.create_weights(layer, *sizes, **attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        # Nothing is borrowed yet: a reload or an offload shows this method temporary tensors.
        if self.storage.reciprocal is not None:
            for prefix in weights.PROJECTIONS:
                stored = getattr(layer, f"{prefix}_{self.storage.reciprocal}").data
                refill_derived(layer, f"{prefix}_{self.storage.global_scale}", 1 / stored)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tensors = [getattr(layer, name, None) for name in self._names]
        experts = self._loan.get(tensors, None, lambda: self._borrow(layer))
        routing = Routing(topk_ids, topk_weights)
        if not self._is_warm:
            # This is vLLM's profiling run, whose few batch sizes would leave kernels for requests.
            most = self.moe.max_num_tokens * self.moe.dp_size
            experts.warmup(most, topk_ids.shape[1], dtype=x.dtype)
            self._is_warm = True
        return experts.forward(x, routing)

    def _borrow(self, layer: Any) -> Experts:
        try:
            return Experts(
                **weights.arguments(layer, self.storage),
                activation=self.activation,
                expert_map=layer.expert_map,
                weight_on_input=layer.apply_router_weight_on_input,
                options=self.options,
            )
        except MoEError as error:
            raise MoEError(f"{layer.layer_name}: {error}") from error


@functools.cache
def _method_class(stock: str) -> type[MoekitMethod]:
    """vLLM's loader tells checkpoint dialects apart by words in the name of the method's class."""
    return type(f"Moekit{stock}", (MoekitMethod,), {})


def _require_supported(config: Any, quant_config: Any) -> None:
    parallel, device = config.moe_parallel_config, torch.device(config.device)
    if device.type != "cpu" and (reason := why_unavailable(device)):
        raise MoEError(reason)
    features = {
        "LoRA": config.is_lora_enabled,
        "the load balancer": parallel.enable_eplb,
        "all-to-all kernels": parallel.use_all2all_kernels or parallel.use_passthrough_all2all,
        "online quantization": getattr(quant_config, "online_quantization_config", None),
    }
    for feature, is_used in features.items():
        if is_used:
            raise MoEError(f"it uses {feature}")
