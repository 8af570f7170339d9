"""The formats of a layer's operands, and when `input_format="auto"` quantizes activations."""

import torch

from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.tuning.records import Gpu

GROUP128, TOKEN, TENSOR = (Format(name) for name in ("fp8-group128", "fp8-token", "fp8-tensor"))

# Of the tokens, and of the activations between the two GEMMs. None is not quantized.
ActivationFormats = tuple[Format | None, Format | None]


def compute_bound_formats(layer: Description, gpu: Gpu, dtype: torch.dtype) -> ActivationFormats:
    """For a kernel that gains from FP8 tensor cores."""
    free = layer.options.input_format == "auto"
    if not (free and multiplies_fp8(layer) and gpu.architecture >= 89 and dtype.itemsize == 2):
        return (layer.named_input_format,) * 2
    static = layer.down_input_scale is not None and not has_scales_along_k(layer.down)
    return GROUP128 if has_scales_along_k(layer.up) else TOKEN, TENSOR if static else GROUP128


def weights_of(layer: Description) -> list[Weight]:
    return [weight for weight in (layer.up, layer.gate, layer.down) if weight is not None]


def weight_bits(weight: Weight) -> int:
    if isinstance(weight, QuantizedWeight):
        return 4 if weight.format.element in ("e2m1", "int4") else 8
    return 8 * weight.element_size()


def is_coarse_fp8(format: Format | None) -> bool:
    """Whether it has fp32 scales that change no faster than every 128 columns."""
    return format is not None and format.name.startswith("fp8") and format.group[1] in (None, 128)


def has_scales_along_k(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.format.group[1] is not None


def multiplies_fp8(layer: Description) -> bool:
    """Whether all weights can go to FP8 tensor cores as they are."""
    return all(
        isinstance(weight, QuantizedWeight)
        and is_coarse_fp8(weight.format)
        and weight.format.group != (1, 128)
        for weight in weights_of(layer)
    )
