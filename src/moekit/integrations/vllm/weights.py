"""The parameters that vLLM's quantization methods create, as `Experts`' arguments."""

from typing import Any, NamedTuple

from moekit.activation import Activation, resolve_activation
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.integrations.borrowing import block_format, first_projections

_NVFP4 = Format("nvfp4")
PROJECTIONS = ("w13", "w2")


class Storage(NamedTuple):
    """A projection's tensors, by what follows "w13_" or "w2_" in their names."""

    format: Format | None
    data: str = "weight"
    scale: str | None = None
    global_scale: str | None = None
    reciprocal: str | None = None  # what the checkpoint has in place of `global_scale`

    def names(self) -> list[str]:
        suffixes = (self.data, self.scale, self.global_scale, "bias")
        return [f"{prefix}_{suffix}" for prefix in PROJECTIONS for suffix in suffixes if suffix]


def storage_of(method: Any) -> Storage:
    """By the exact class, since a subclass may store or compute anything."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return Storage(None)
        case "Fp8MoEMethod" if method.block_quant:
            return Storage(block_format(method.moe_block_shape), scale="weight_scale_inv")
        case "CompressedTensorsW8A8Fp8MoEMethod" if method.block_quant:
            return Storage(block_format(method.weight_block_size), scale="weight_scale")
        case "ModelOptNvFp4FusedMoE" if method.quant_config.group_size == 16:
            if method.csf_scales:
                raise MoEError("its NVFP4 scales are compressed")
            return Storage(_NVFP4, "weight", "weight_scale", "weight_scale_2")
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            names = ("weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale")
            return Storage(_NVFP4, *names)
    raise MoEError("its format is not 16-bit, FP8 block or NVFP4")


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


def is_interleaved(config: Any) -> bool:
    return config.activation.value == "swigluoai"


def arguments(layer: Any, storage: Storage) -> dict[str, Any]:
    """Views of the parameters, as the loader filled them."""

    def part(prefix: str, suffix: str | None) -> Any:
        tensor = getattr(layer, f"{prefix}_{suffix}", None) if suffix else None
        return None if tensor is None else tensor.data  # not vLLM's subclass of Parameter

    def weight(prefix: str, column: int) -> Weight:
        data, overall = part(prefix, storage.data), part(prefix, storage.global_scale)
        if storage.format is None:
            return data
        overall = None if overall is None else overall.view(len(data), -1)[:, column]
        scale = part(prefix, storage.scale)
        return QuantizedWeight(storage.format, data, scale, global_scale=overall)

    config = layer.moe_config
    # Gate and up each keep their own global scale.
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
