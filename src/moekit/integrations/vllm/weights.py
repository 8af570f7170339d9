"""A layer's parameters and settings, as `Experts`' arguments."""

from typing import Any

from moekit.activation import Activation, resolve_activation
from moekit.errors import MoEError
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.integrations.borrowing import first_projections
from moekit.integrations.vllm.storage import Storage, is_interleaved


def activation_of(config: Any) -> Activation:
    """With vLLM's defaults, which are not all moekit's."""
    name, limit = config.activation.value, config.swiglu_limit
    alpha, beta = config.swiglu_alpha, config.swiglu_beta
    if name == "swigluoai_uninterleave" and limit is not None:
        return Activation(name, limit=limit, alpha=alpha or 1.0, beta=beta or 0.0)
    if name == "situ" and config.activation_situ_beta is not None:
        linear = max(config.activation_situ_linear_beta or 0, 0)
        return Activation(name, limit=linear or None, beta=config.activation_situ_beta)
    if name in ("swigluoai_uninterleave", "situ"):
        raise MoEError(f"its {name} activation lacks a parameter")
    rule = Activation(name, limit=limit, alpha=alpha, beta=beta)
    if name == "swigluoai" and rule != Activation(name):
        raise MoEError("vLLM's kernels disagree on the parameters of swigluoai")
    return resolve_activation(rule, gated=config.is_act_and_mul)


def arguments(layer: Any, storage: Storage) -> dict[str, Any]:
    """Views of the parameters."""

    def part(prefix: str, suffix: str | None) -> Any:
        tensor = getattr(layer, f"{prefix}_{suffix}", None) if suffix else None
        return None if tensor is None else tensor.data  # not vLLM's subclass of Parameter

    def weight(prefix: str, column: int) -> Weight:
        def per_matrix(scales: Any) -> Any:
            return None if scales is None else scales.view(len(scales), -1)[:, column]

        data, scale = part(prefix, storage.data), part(prefix, storage.scale)
        if storage.format is None:
            return data
        return QuantizedWeight(
            storage.format,
            data,
            per_matrix(scale) if storage.format.group == (None, None) else scale,
            global_scale=per_matrix(part(prefix, storage.global_scale)),
            zero_point=part(prefix, storage.zero_point),
        )

    config = layer.moe_config
    # Gate and up each keep their own per-tensor or global scale.
    with_gates_scale, with_ups_scale = (
        first_projections(
            weight("w13", column),
            part("w13", "bias"),
            gated=config.is_act_and_mul,
            interleaved=is_interleaved(config),
        )
        for column in (0, -1)
    )
    return {
        **with_ups_scale,
        "gate": with_gates_scale["gate"],
        "down": weight("w2", 0),
        "down_bias": part("w2", "bias"),
    }
