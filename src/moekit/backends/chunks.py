"""Running a batch in pieces, so that its workspace stays under the ceiling."""

from collections.abc import Callable

import torch

from moekit.backends.interface import WORKSPACE_CEILING, Rows
from moekit.formats.tensors import QuantizedRows
from moekit.routing import Routing


def tokens_per_chunk(bytes_per_token: int) -> int:
    return max(1, WORKSPACE_CEILING // bytes_per_token)


def in_chunks(
    run: Callable[[Rows, Routing], torch.Tensor], x: Rows, routing: Routing, chunk: int
) -> torch.Tensor:
    tokens = x.shape[0]
    if tokens <= chunk:
        return run(x, routing)
    expected = routing.expected_rows and routing.expected_rows * chunk // tokens
    output = None
    for start in range(0, tokens, chunk):
        span = slice(start, start + chunk)
        part = Routing(routing.ids[span], routing.weights[span], expected_rows=expected)
        piece = run(slice_rows(x, span), part)
        if output is None:
            output = piece.new_empty(tokens, *piece.shape[1:])
        output[span] = piece
        del piece  # or it would outlive the next chunk's allocations
    assert output is not None
    return output


def slice_rows(x: Rows, span: slice) -> Rows:
    if not isinstance(x, QuantizedRows):
        return x[span]
    scale = x.scale if x.format.group[0] is None else x.scale[span]
    return QuantizedRows(
        x.format, x.data[span], scale, dtype=x.dtype, global_scale=x.global_scale, columns=x.columns
    )
