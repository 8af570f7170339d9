"""The warm-up loop, and the kinds of call that it covers."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch

from moekit.backends.interface import Backend
from moekit.routing import Routing, Scores


@torch.no_grad()
def warm_up(
    run: Callable[[torch.Tensor, Routing], object],
    sizes: Iterable[int],
    hidden_size: int,
    top_k: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Call `run` for each token count, with rows of zeros and a routing of holes."""
    for tokens in sizes:
        ids = torch.full((tokens, top_k), -1, dtype=torch.int32, device=device)
        run(torch.zeros(tokens, hidden_size, dtype=dtype, device=device), Routing(ids, ids.float()))


def compile_ahead(
    backend: Backend,
    sizes: Iterable[int],
    dtype: torch.dtype,
    examples: Iterable[Routing | Scores],
    *,
    summed: bool = True,
) -> None:
    """Let the backend compile side by side what `warm_up` would meet one at a time."""
    layer = backend.description

    def calls() -> Iterator[tuple[torch.Tensor, Routing | Scores]]:
        # Largest first, as their kernels take longest.
        for tokens, example in itertools.product(sorted(sizes, reverse=True), examples):
            x = torch.empty(tokens, layer.hidden_size, dtype=dtype, device=layer.device)
            yield x, _resized(example, tokens)

    backend.compile_ahead(calls(), summed=summed)


def _resized(example: Routing | Scores, tokens: int) -> Routing | Scores:
    def like(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(tokens, tensor.shape[1])

    if isinstance(example, Routing):
        return Routing(like(example.ids), like(example.weights))
    ids = None if example.ids is None else like(example.ids)
    return example._replace(logits=like(example.logits), ids=ids)


def usual_logits(experts: int, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Logits for `rows` in the dtypes that a router is given, each with token ids."""
    for dtype in {rows.dtype, torch.float32}:
        yield rows.new_zeros(len(rows), experts, dtype=dtype), rows.new_zeros(len(rows)).long()


def usual_routings(ids: torch.Tensor, dtype: torch.dtype) -> Iterator[Routing]:
    """`ids` in the types that a routing has, from a `Router` or from `torch.topk`."""
    for id_dtype in (torch.int32, torch.int64):
        for weight_dtype in {torch.float32, dtype}:
            yield Routing(ids.to(id_dtype), torch.zeros_like(ids, dtype=weight_dtype))
