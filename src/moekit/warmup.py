"""The warm-up loop, and the kinds of call that it covers."""

from collections.abc import Callable, Iterable, Iterator

import torch

from moekit.routing import Routing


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


def usual_routings(ids: torch.Tensor, dtype: torch.dtype) -> Iterator[Routing]:
    """`ids` in the types that a routing has, from a `Router` or from `torch.topk`."""
    for id_dtype in (torch.int32, torch.int64):
        for weight_dtype in {torch.float32, dtype}:
            yield Routing(ids.to(id_dtype), torch.zeros_like(ids, dtype=weight_dtype))
