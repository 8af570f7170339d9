"""Activation quantization in plain PyTorch, for the backends that compute in fp32."""

import torch

from moekit.backends.interface import Description, Rows
from moekit.formats.tensors import QuantizedRows, quantize_rows


def input_values(description: Description, x: Rows, local_ids: torch.Tensor) -> torch.Tensor:
    """The values that the first projections multiply. Quantized rows are used as they are."""
    if isinstance(x, QuantizedRows):
        return x.dequantize()
    if description.named_input_format is None:
        return x
    # A row with no route may hold anything, and must not steer a scale that rows share.
    x = x.masked_fill((local_ids < 0).all(1, keepdim=True), 0)
    return _rounded(description, x, description.input_scale)


def hidden_values(description: Description, hidden: torch.Tensor) -> torch.Tensor:
    """The values that the down projection multiplies, from every route's fp32 activations."""
    return _rounded(description, hidden, description.down_input_scale)


def _rounded(
    description: Description, values: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    format = description.named_input_format
    return values if format is None else quantize_rows(values, format, scale=scale).dequantize()
