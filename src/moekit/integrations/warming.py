"""Compiling a server's kernels at a layer's first call, for every batch size that may follow."""

from collections.abc import Callable

import torch

from moekit.experts import Experts, backend_of
from moekit.routing import Routing
from moekit.warmup import compile_ahead, warm_up


def warm_up_like(
    experts: Experts,
    max_tokens: int,
    dtype: torch.dtype,
    example: Routing,
    run: Callable[[torch.Tensor, Routing], object],
) -> None:
    """`Experts.warmup` for one host, whose routings all have the types of `example`.

    Each other type would be another set of kernels to compile.
    """
    top_k = example.ids.shape[1]

    def call(rows: torch.Tensor, holes: Routing) -> None:
        ids = torch.zeros_like(holes.ids, dtype=example.ids.dtype)
        run(rows, Routing(ids, ids.to(example.weights.dtype)))

    backend = backend_of(experts)
    sizes = backend.warmup_sizes(max_tokens, top_k)
    compile_ahead(backend, sizes, dtype, [example])
    warm_up(call, sizes, experts.hidden_size, top_k, dtype, example.ids.device)
