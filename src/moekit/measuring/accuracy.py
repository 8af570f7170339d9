"""Whether a timed layer's output is right."""

import copy
import dataclasses

import torch

from moekit.backends.reference import ReferenceBackend
from moekit.backends.tolerances import QUANTIZED, UNQUANTIZED
from moekit.experts import description_of
from moekit.formats.format import Format
from moekit.layer import MoE
from moekit.measuring.workloads import Batch
from moekit.options import Options
from moekit.router import scores_of
from moekit.routing import Routing, route


def exact_output(layer: MoE, batch: Batch) -> torch.Tensor:
    """The reference's fp32 output, with no activation quantization."""
    x, logits = batch
    return _exact_routed(layer, x, route(scores_of(layer.router, logits, None)))


def exact_outputs(layer: MoE, batches: list[Batch]) -> tuple[torch.Tensor, ...]:
    """All in one pass, as the reference's time goes to dequantizing experts."""
    x, logits = map(torch.cat, zip(*batches, strict=True))
    return exact_output(layer, (x, logits)).split([len(rows) for rows, _ in batches])


def exact_block_output(block: MoE, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    """Likewise with the shared expert. A logit's last bit can tip the routing, so it is given."""
    output, x = _exact_routed(block, x, routing), x.float()
    if block.shared is None:
        return output
    shared, gate = (copy.deepcopy(one) for one in (block.shared, block.shared_gate))
    assert isinstance(shared, torch.nn.Module)
    factor = gate.float()(x).sigmoid() if isinstance(gate, torch.nn.Module) else 1
    return output + factor * shared.float()(x)


def _exact_routed(layer: MoE, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    unquantized = dataclasses.replace(description_of(layer.experts), options=Options())
    return ReferenceBackend(unquantized).run(x.float(), routing)


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Infinite if `found` is not finite."""
    return float(((found.float() - exact).norm() / exact.norm()).nan_to_num(torch.inf))


def error_bound(format: Format | None) -> float:
    """Against fp32 on the same weights, where activations are quantized to `format`."""
    return UNQUANTIZED[torch.bfloat16] if format is None else QUANTIZED[format.element]
