"""Whether a timed layer's output is right."""

import dataclasses

import torch

from moekit.backends.reference import ReferenceBackend
from moekit.experts import description_of
from moekit.formats.format import Format
from moekit.layer import MoE
from moekit.measuring.workloads import Batch
from moekit.options import Options
from moekit.router import scores_of
from moekit.routing import route

# Relative L2 error against fp32 on the same weights, by how activations are quantized.
_BOUNDS = {None: 1e-2, "e4m3": 6e-2, "int8": 6e-2, "e2m1": 3e-1}


def exact_output(layer: MoE, batch: Batch) -> torch.Tensor:
    """The reference's fp32 output, with no activation quantization."""
    x, logits = batch
    experts = description_of(layer.experts)
    unquantized = dataclasses.replace(experts, options=Options())
    return ReferenceBackend(unquantized).run(
        x.float(), route(scores_of(layer.router, logits, None))
    )


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Infinite if `found` is not finite."""
    return float(((found.float() - exact).norm() / exact.norm()).nan_to_num(torch.inf))


def error_bound(format: Format | None) -> float:
    return _BOUNDS[None if format is None else format.element]
