"""The form of routes that all of FlashInfer's kernels take."""

from moekit.backends.interface import Description
from moekit.backends.triton.availability import has_triton, launcher_for, on_device
from moekit.routing import Routing, merge_repeats


def local_routes(layer: Description, routing: Routing) -> Routing:
    """Contiguous int32 indexes into the weights or -1, and fp32 weights that are 0 for holes.

    Ids that repeat within a token are merged, since FlashInfer's sort would keep only one.
    """
    ids, weights = routing.ids, routing.weights
    if not has_triton(ids):
        ids, weights = layer.local_ids(ids).int().contiguous(), weights.float().contiguous()
        return merge_repeats(Routing(ids, weights.masked_fill(ids < 0, 0)))
    from moekit.kernels import local_routes, operands

    expert_map = None if layer.expert_map is None else operands.dense(layer.expert_map)
    dtypes = [None if one is None else one.dtype for one in (ids, weights, expert_map)]
    launcher = launcher_for(ids.device, ("local", layer.global_experts, ids.shape[1], *dtypes))
    with on_device(ids.device):
        return local_routes.local_routes(
            launcher, operands.dense(ids), operands.dense(weights), expert_map, layer.global_experts
        )
