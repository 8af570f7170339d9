"""The router's projection and the shared expert as data, for a backend that can fuse them."""

from typing import Any, NamedTuple, Protocol

import torch

from moekit.activation import Activation
from moekit.formats.weights import Weight


class DenseProjection(NamedTuple):
    weight: Weight  # [out, in]
    bias: torch.Tensor | None


class SharedWeights(NamedTuple):
    """sigmoid(output_gate(x)) * down(activation(gate(x), up(x))). Plain weights have x's dtype."""

    gate: DenseProjection | None
    up: DenseProjection
    down: DenseProjection
    output_gate: DenseProjection | None
    activation: Activation


class FusedDense(Protocol):
    def before(self, x: torch.Tensor) -> tuple[torch.Tensor | None, Any]:
        """The logits, in the router weight's dtype, and what `after` needs. Either may be None."""

    def after(self, shared: Any, routed: torch.Tensor) -> None:
        """Add the shared expert's output to the backend's own result, in place."""
