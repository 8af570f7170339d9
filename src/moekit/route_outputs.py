"""From each route's output to each token's, in plain PyTorch, for those who do not fuse it."""

from collections.abc import Callable

import torch

from moekit.errors import FLOAT_DTYPES, require_tensor

RouteTransform = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def transform_and_sum(
    transform: RouteTransform,
    routes: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    holes: torch.Tensor,
) -> torch.Tensor:
    """`[tokens, top_k, hidden]` outputs to each token's fp32 sum of `weight * transform(output)`.

    `transform` gets `[routes, hidden]` rows and their `[routes]` ids, with holes as expert 0.
    `weights` is None where they were applied to the inputs.
    """
    ids = ids.masked_fill(holes, 0).flatten()
    transformed = transform(routes.flatten(0, 1), ids)
    require_tensor("route_transform's result", transformed, FLOAT_DTYPES, (len(ids), "hidden"))
    weighted = transformed.unflatten(0, holes.shape).float()
    if weights is not None:
        weighted = weighted * weights[..., None]
    return weighted.masked_fill(holes[..., None], 0).sum(1)
