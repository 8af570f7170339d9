"""What makes a module inference-only: dtypes that stay as chosen, and no backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch

from moekit.errors import MoEError


class InferenceModule(torch.nn.Module):
    """A module whose scales, codes and ids follow it between devices but ignore dtype casts."""

    def _keeps_dtype(self, buffer: str) -> bool:
        return True

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        kept = {id(tensor) for name, tensor in self._buffers.items() if self._keeps_dtype(name)}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in kept:
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(convert, recurse)
        return self


def is_autocast(x: torch.Tensor) -> bool:
    """Whether autocast is on for the device of `x`. Reading a device's type takes microseconds."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """For code that has chosen each product's dtype, which a caller's autocast would narrow."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@torch.library.custom_op("moekit::refuse_backward", mutates_args=())
def _refuse_backward(gradient: torch.Tensor) -> torch.Tensor:
    """An operator, so that under `torch.compile` it raises in a backward pass, not in tracing."""
    raise MoEError("moekit is for inference: there is no backward pass through its layers")


_refuse_backward.register_fake(lambda gradient: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[_refuse_backward(gradient).expand(shape) for shape in ctx.shapes]


def without_backward(compute: Callable[[], torch.Tensor], *inputs: object) -> torch.Tensor:
    """`compute()`, tied to `inputs` so that a backward pass raises instead of losing gradients."""
    if not torch.is_grad_enabled():
        return compute()
    if not (tracked := tracked_by_autograd(*inputs)):
        return compute()
    with torch.no_grad():
        output = compute()
    return refuse_backward(output, tracked)


def tracked_by_autograd(*inputs: object) -> list[torch.Tensor]:
    return [one for one in inputs if isinstance(one, torch.Tensor) and one.requires_grad]


def refuse_backward(output: torch.Tensor, tracked: list[torch.Tensor]) -> torch.Tensor:
    """`output`, which was computed from `tracked` with autograd off."""
    return _NoBackward.apply(output, *tracked)
