"""The end of a tile in plain Triton: global scales, biases, the activation and the store."""

import triton
import triton.language as tl

from moekit.kernels.activation import curve, gated
from moekit.kernels.decoders import add_bias, global_scale
from moekit.kernels.gemm.projection import Projection


@triton.jit
def activate(
    up: tl.tensor,
    gate: tl.tensor,
    projection: Projection,
    expert: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
) -> tl.tensor:
    """The outputs of accumulators. `factor` is what their rows of activations still lack."""
    up *= factor * global_scale(projection.weights, expert)
    up = add_bias(up, projection.weights, expert, channel, inside)
    if projection.gated:
        gate *= factor * global_scale(projection.gate, expert)
        gate = add_bias(gate, projection.gate, expert, channel, inside)
        up = gated(gate, up, projection.activation)
    elif projection.activation is not None:
        up = curve(up, projection.activation)
    return up


@triton.jit
def epilogue(
    up: tl.tensor,
    gate: tl.tensor,
    projection: Projection,
    expert: tl.tensor,
    channel: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
) -> None:
    """Accumulators are `[channels, rows]`. `out` and `live` are `[1, rows]`."""
    inside = channel < projection.weights.layout.rows
    values = activate(up, gate, projection, expert, channel, inside, factor)
    tl.store(out + channel, values, live & inside)
