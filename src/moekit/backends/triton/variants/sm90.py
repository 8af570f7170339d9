"""What the Gluon kernels for Hopper all need of a call."""

import functools
from types import ModuleType

import torch

from moekit.backends.triton.kernel import CallKind, gemm_module
from moekit.backends.triton.precision import weight_bits, weights_of
from moekit.errors import dtype_name
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight


@functools.cache
def device_code(kernel: str) -> ModuleType:
    return gemm_module(f"sm90.{kernel}.kernel")


def why_unsuited(kernel: str, call: CallKind) -> str | None:
    if call.gpu.architecture != 90:
        return "it needs sm_90"
    if call.dtype == torch.float32:
        return "it needs 16-bit activations"
    if call.layer.options.batch_invariant:
        return "it is not batch invariant"
    if not all(map(in_vectors, weights_of(call.layer))):
        return "it needs rows of weights in whole, aligned runs of 16 bytes"
    return _why_no_import(kernel)


@functools.cache
def _why_no_import(kernel: str) -> str | None:
    try:
        device_code(kernel)
    except Exception as error:  # Gluon is experimental, and a new release can break it in any way
        return f"this Triton cannot import it ({error!r})"
    return None


def why_not_16_bit_inputs(call: CallKind) -> str | None:
    if call.rows is not None or call.layer.named_input_format is not None:
        return "it takes no quantized activations"
    return None


def why_not_dequantized(weight: Weight, dtype: torch.dtype) -> str | None:
    """Why `kernels.gemm.sm90.dequantize` cannot give it in `dtype`."""
    if not isinstance(weight, QuantizedWeight):
        return "it is for quantized weights"
    in_own_dtype = weight.format.name == "int4" and weight.scale.dtype == dtype
    if weight.format.element != "int8" and (dtype == torch.bfloat16 or in_own_dtype):
        return None
    return f"it does not dequantize {weight.format} to {dtype_name(dtype)}"


def in_words(groups: torch.Tensor | None, count: int) -> bool:
    """Whether every `count` scales or zero points of a row lie, aligned, inside one word."""
    if groups is None:
        return True
    size = count * groups.element_size()
    starts = (groups.data_ptr(), *(step * groups.element_size() for step in groups.stride()[:2]))
    in_order = groups.stride(2) == 1 or groups.shape[2] == 1
    return in_order and size <= 4 and all(start % size == 0 for start in starts)


def in_vectors(weight: Weight) -> bool:
    data = weight.data if isinstance(weight, QuantizedWeight) else weight
    sizes = (*data.stride()[:2], weight.shape[2] * weight_bits(weight) / 8 / data.element_size())
    aligned = all(size > 0 and size * data.element_size() % 16 == 0 for size in sizes)
    return aligned and data.stride(2) == 1 and data.data_ptr() % 16 == 0
