"""What a grouped GEMM is asked to do, whichever kernel does it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moekit.kernels.permutation import Permutation


class Projection(NamedTuple):
    """out[row] = activation(gate(source), weights(source)), each with its bias.

    With an activation, `source` holds tokens, which are gathered. Without one, this is the down
    projection, and `source` holds rows.
    """

    weights: Any  # a Matrix
    gate: Any  # a Matrix: the weights again, if not `gated`
    gated: Any  # constexpr
    activation: Any  # a constexpr Activation, or None
    input_weights: Any  # one a route, where a route's weight multiplies its input
    top_k: Any  # constexpr
    eviction: Any  # constexpr: the policy of its stores. After "evict_last", `combine` discards.


@triton.jit
def source_rows(
    projection: Projection, permutation: Permutation, row: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if projection.activation is not None:
        row = tl.load(permutation.route_of_row + row, live, 0) // projection.top_k
    return row


@triton.jit
def input_weight(
    projection: Projection, permutation: Permutation, row: tl.tensor, live: tl.tensor
) -> tl.tensor:
    weight = 1.0
    if projection.input_weights is not None:
        route = tl.load(permutation.route_of_row + row, live, 0)
        weight = tl.load(projection.input_weights + route, live, 0.0).to(tl.float32)
    return weight
