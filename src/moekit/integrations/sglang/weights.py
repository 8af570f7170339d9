"""SGLang's `TritonMoeQuantInfo` and `MoeRunnerConfig`, as `Experts`' arguments."""

import dataclasses
from typing import Any

import torch

from moekit.activation import Activation, resolve_activation
from moekit.errors import MoEError, dtype_name
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.integrations.borrowing import block_format, first_projections, integer_format

TENSORS = ("w13_weight", "w2_weight", "b13", "b2", "w13_scale", "w2_scale")
# The fields of the two records that decide what the experts compute.
LAYOUT = (
    *("use_fp8_w8a8", "use_int8_w8a8", "use_int4_w4a16", "per_channel_quant"),
    *("block_shape", "w2_block_shape", "fuse_swiglu_interleaved"),
)
RULE = (
    *("activation", "is_gated", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"),
    *("gate_up_interleaved", "apply_router_weight_on_input"),
)
# moekit's activations keep 16 bits or get dynamic scales, and either is finer.
_STATIC_SCALES = ("a13_scale", "a2_scale")
# Those that are read at each call, or that only describe the layer.
_OTHERS = (
    *("inplace", "no_combine", "no_combine_keep_router_weight", "routed_scaling_factor"),
    *("num_experts", "num_local_experts", "hidden_size", "intermediate_size_per_partition"),
    *("layer_id", "top_k", "num_fused_shared_experts", "params_dtype", "routing_method_type"),
    *("runner_backend", "layer"),
)


def arguments(weights: Any, config: Any) -> dict[str, Any]:
    """Views of the tensors. It raises if the records ask for something that moekit would ignore."""
    # A converted copy would miss a weight update and a rebalance.
    if weights.w13_zp is not None or weights.use_int8_w8a16:
        raise MoEError("its zero points or unsigned INT8 codes would need a converted copy")
    _require_defaults(weights, (*TENSORS, *LAYOUT, *_STATIC_SCALES))
    _require_defaults(config, (*RULE, *_OTHERS))
    if config.apply_router_weight_on_input and weights.b13 is not None:
        raise MoEError("SGLang would weight the first bias along with the input")
    block = weights.block_shape
    first = _weight(_format(weights, block), weights.w13_weight, weights.w13_scale)
    down_format = _format(weights, weights.w2_block_shape or block)
    down = _weight(down_format, weights.w2_weight, weights.w2_scale)
    activation = resolve_activation(_activation(config), gated=config.is_gated)
    # `gate_up_interleaved` is true by default, and only gpt-oss's activation reads it.
    interleaved = weights.fuse_swiglu_interleaved or (
        config.gate_up_interleaved and activation.kind == "swiglu-oai"
    )
    return {
        **first_projections(first, weights.b13, gated=config.is_gated, interleaved=interleaved),
        "down": down,
        "down_bias": weights.b2,
        "activation": activation,
        "weight_on_input": config.apply_router_weight_on_input,
    }


def _format(weights: Any, block: list[int] | None) -> Format | None:
    if weights.use_fp8_w8a8:
        if block is not None:
            return block_format(block)
        return Format("fp8-channel" if weights.per_channel_quant else "fp8-tensor")
    if weights.use_int8_w8a8:
        if block is not None or not weights.per_channel_quant:
            raise MoEError("its INT8 scales are not per channel")
        return Format("int8")
    if weights.use_int4_w4a16:
        return integer_format(4, -1 if block is None else block[1], zero_points=False)
    return None


def _weight(format: Format | None, data: torch.Tensor, scale: torch.Tensor) -> Weight:
    if format is None:
        return data.data
    weight = QuantizedWeight(format, data.data, scale.data)
    if weight.scale.dtype != scale.dtype:
        raise MoEError(f"its {dtype_name(scale.dtype)} scales would need a converted copy")
    return weight


def _activation(config: Any) -> Activation:
    """In SGLang the parameters that are set choose among three functions named "silu"."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if config.gemm1_beta not in (None, 1):
        raise MoEError(f"SGLang's runners disagree on gemm1_beta={config.gemm1_beta}")
    if config.swiglu_limit is not None:
        if name != "silu" or alpha is not None or limit is not None:
            raise MoEError(f"swiglu_limit is set along with other parameters of {name}")
        return Activation("silu", limit=config.swiglu_limit)
    if name == "silu" and limit is not None:
        return Activation(
            "swiglu-step" if alpha is None else "swiglu-oai", limit=limit, alpha=alpha
        )
    if name == "situ":
        return Activation(name, limit=limit, beta=alpha)
    return Activation(name, limit=limit, alpha=alpha)


def _require_defaults(record: Any, understood: tuple[str, ...]) -> None:
    """So that a field that a later SGLang adds cannot be dropped silently."""
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        same = type(value) is type(field.default) and value == field.default
        if field.name not in understood and not same:
            raise MoEError(f"it sets {field.name}")
