"""Loaded parameters that are not yet in a format's layout. Importing this imports vLLM.

Every result goes through vLLM's `replace_parameter`. It writes into the memory that the loader
filled, so the weights exist once, and a reload, a CUDA graph and EPLB all see the same tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter, retire_parameter

from moekit.checkpoints.dialects.awq import AwqScheme
from moekit.checkpoints.dialects.integers import flip_sign, unpack_words
from moekit.formats.elements import pack_nibbles
from moekit.formats.format import Format

Conversion = Callable[[Any, str], None]


def invert_global_scale(layer: Any, prefix: str) -> None:
    """compressed-tensors stores the reciprocal."""
    stored = getattr(layer, f"{prefix}_weight_global_scale").data
    replace_parameter(layer, f"{prefix}_weight_scale_2", 1 / stored)


def compressed_tensors(format: Format) -> Conversion:
    """The words of INT4 weights are already the format's."""

    def convert(layer: Any, prefix: str) -> None:
        if format.zero_points:
            _change(layer, f"{prefix}_weight_zero_point", lambda zeros: unpack_words(zeros.T, 4).T)
        if format.element == "int8":
            _to_int8(layer, f"{prefix}_weight_packed", f"{prefix}_weight_scale")

    return convert


def gptq(format: Format) -> Conversion:
    """From `[in / codes in a word, out]`. It is symmetric, so its zero points say nothing."""

    def convert(layer: Any, prefix: str) -> None:
        data, scale, bias = (f"{prefix}_{part}" for part in ("qweight", "scales", "bias"))
        _change(layer, data, torch.t)
        _change(layer, scale, torch.t)
        if format.element == "int8":
            _to_int8(layer, data, scale)
        retire_parameter(layer, f"{prefix}_qzeros")
        # The method creates biases for every model.
        if bias not in layer._loaded_expert_biases:
            layer.register_parameter(bias, None)

    return convert


def awq(format: Format) -> Conversion:
    """From `[in, out / 8]`."""
    assert format.group[1] is not None
    outputs_first = AwqScheme(format, group=format.group[1]).outputs_first

    def convert(layer: Any, prefix: str) -> None:
        _change(layer, f"{prefix}_qweight", lambda words: pack_nibbles(outputs_first(words)))
        _change(layer, f"{prefix}_scales", torch.t)
        _change(layer, f"{prefix}_qzeros", outputs_first)

    return convert


def _to_int8(layer: Any, data: str, scale: str) -> None:
    _change(layer, data, lambda words: flip_sign(unpack_words(words, 8)).view(torch.int8))
    _change(layer, scale, torch.Tensor.float)


def _change(layer: Any, name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An expert at a time, so that the temporaries stay small."""
    stored = getattr(layer, name).data
    first = function(stored[0])
    changed = first.new_empty(len(stored), *first.shape)
    for source, target in zip(stored, changed, strict=True):
        target.copy_(function(source))
    replace_parameter(layer, name, changed)
