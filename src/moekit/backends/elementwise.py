"""An activation, a quantization and a dequantization, on whichever device holds the tensors."""

from collections.abc import Callable

import torch

from moekit.activation import Activation, activate
from moekit.backends.triton.availability import has_triton, launcher_for, on_device
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows, QuantizedWeight, quantize_rows
from moekit.formats.weights import select_experts
from moekit.tuning.records import gpu_of


def activate_on_device(
    rule: Activation, gate: torch.Tensor | None, up: torch.Tensor
) -> torch.Tensor:
    """`activate` in fp32, with the result in the dtype of `up`."""
    alike = gate is None or (gate.shape, gate.dtype, gate.requires_grad) == (
        up.shape,
        up.dtype,
        False,
    )
    if not (has_triton(up) and alike and up.dim() == 2 and up.numel()) or up.requires_grad:
        return activate(rule, None if gate is None else gate.float(), up.float()).to(up.dtype)
    from moekit.kernels import elementwise, operands

    launcher = launcher_for(up.device, (rule, gate is None, up.dtype, up.shape[1]))
    with on_device(up.device):
        gate = None if gate is None else operands.dense(gate)
        return elementwise.activate(launcher, rule, gate, operands.dense(up))


def quantize_on_device(
    x: torch.Tensor, format: Format, scale: torch.Tensor | None = None
) -> QuantizedRows:
    """`quantize_rows`, for rows that are not empty. `scale` is an fp32 scalar."""
    if not has_triton(x):
        return quantize_rows(x, format, scale=scale)
    from moekit.kernels import operands, quantize

    launcher = launcher_for(x.device, (format, scale is None, x.dtype, x.shape[1]))
    with on_device(x.device):
        return quantize.quantize_rows(launcher, operands.dense(x), format, scale, x.dtype)


def dequantizer(weight: QuantizedWeight, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """What gives the `[out, in]` weight's values as they are then, in `dtype`."""
    if not has_triton(weight.data) or not weight.data.numel():
        return lambda: weight.dequantize().to(dtype)
    from moekit.kernels import elementwise, launcher, operands

    fp8_type = gpu_of(weight.device).architecture >= 89
    matrix = operands.as_matrix(select_experts(weight, None), fp8_type=fp8_type)
    own_launcher = launcher.Launcher()

    def dequantize() -> torch.Tensor:
        with on_device(weight.device):
            return elementwise.dequantize(own_launcher, matrix, dtype)

    return dequantize
