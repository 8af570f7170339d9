"""Recording a whole model's routing, and running it again on a recorded one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moekit.checkpoints.generic import HostedExperts
from moekit.checkpoints.installed import find_layers
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_tensor
from moekit.layer import MoE
from moekit.routing import Routing, find_holes

# (the layer's position, the batch size, its own routing, its logits if moekit routed) to the
# routing to run.
_Intercept = Callable[[int, int, Routing, torch.Tensor | None], Routing]


class RoutingRecord:
    """The routing of every MoE layer. Each forward pass adds its tokens to the sequences."""

    def __init__(self, layers: list[MoE]) -> None:
        self._num_experts = max(layer.router.num_experts for layer in layers)
        self._passes: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in layers]

    @property
    def ids(self) -> torch.Tensor:
        """int32 `[batch, tokens, MoE layers, top_k]`."""
        return self._joined(0)

    @property
    def weights(self) -> torch.Tensor:
        """fp32 `[batch, tokens, MoE layers, top_k]`."""
        return self._joined(1)

    def expert_load(self) -> torch.Tensor:
        """`[MoE layers, experts]`: how many routes each expert had, padding tokens' included."""
        experts, loads = self._num_experts, []
        for passes in self._recorded():
            ids = torch.cat([ids.flatten() for ids, _ in passes])
            loads.append(ids[~find_holes(ids, experts)].bincount(minlength=experts))
        return torch.stack([load.to(loads[0].device) for load in loads])

    def _add(self, position: int, batch: int, routing: Routing, logits: object) -> Routing:
        shape = (batch, -1, routing.ids.shape[1])
        ids, weights = routing.ids.to(torch.int32, copy=True), routing.weights.detach().clone()
        self._passes[position].append((ids.reshape(shape), weights.float().reshape(shape)))
        return routing

    def _recorded(self) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
        if not all(self._passes):
            raise MoEError("no pass through every MoE layer was recorded; run the model first")
        return self._passes

    def _joined(self, part: int) -> torch.Tensor:
        layers = [[one[part] for one in passes] for passes in self._recorded()]
        device = layers[0][0].device
        try:
            return torch.stack([torch.cat(passes, 1).to(device) for passes in layers], 2)
        except RuntimeError as error:
            raise MoEError(
                f"the passes differ in batch size, or the layers in tokens or top_k: {error}"
            ) from None


@contextlib.contextmanager
def record_routing(model: torch.nn.Module) -> Iterator[RoutingRecord]:
    """Record the routing of the forward passes inside the block, with no host sync."""
    layers = find_layers(model)
    record = RoutingRecord(list(layers.values()))
    with _intercepted(model, layers, record._add):
        yield record


@contextlib.contextmanager
def replay_routing(
    model: torch.nn.Module, ids: torch.Tensor, weights: torch.Tensor | None = None
) -> Iterator[None]:
    """Run the forward passes inside the block on a given routing. Each takes the next tokens.

    Args:
        ids: `[batch, tokens, MoE layers, top_k]`. An id outside the experts is a hole.
        weights: of the same shape. Without them, each router weighs `ids` by its own logits.
    """
    found = find_layers(model)
    layers, used = list(found.values()), [0] * len(found)
    require_tensor("ids", ids, ID_DTYPES, ("batch", "tokens", len(layers), "top_k"))
    if weights is not None:
        require_tensor("weights", weights, FLOAT_DTYPES, ids.shape)
    elif hosted := [path for path in found if _hosted_experts(model, path)]:
        raise MoEError(
            f"{hosted[0]} is routed by the host's router, which cannot weigh given ids; "
            "pass weights too"
        )

    def replace(position: int, batch: int, own: Routing, logits: torch.Tensor | None) -> Routing:
        start, top_k = used[position], own.ids.shape[1]
        used[position] = stop = start + len(own.ids) // batch
        if (batch, top_k) != (len(ids), ids.shape[3]) or stop > ids.shape[1]:
            raise MoEError(
                f"ids has shape {list(ids.shape)}; the model has reached token {stop} of "
                f"{batch} sequences, with top_k {top_k}"
            )
        if max(used) > stop:
            raise MoEError(
                f"one MoE layer has reached token {max(used)} of ids and another token {stop}, as "
                "after a pass that raised; expected a new replay_routing"
            )

        def take(recorded: torch.Tensor) -> torch.Tensor:
            return recorded[:, start:stop, position].reshape(-1, top_k).to(own.ids.device)

        if weights is not None:
            return Routing(take(ids).contiguous(), take(weights).contiguous())
        assert logits is not None
        return layers[position].router._reweigh(logits, take(ids))

    with _intercepted(model, found, replace):
        yield
    if max(used) < ids.shape[1]:
        raise MoEError(f"ids has {ids.shape[1]} tokens; the model ran only {max(used)}")


@contextlib.contextmanager
def _intercepted(
    model: torch.nn.Module, layers: dict[str, MoE], intercept: _Intercept
) -> Iterator[None]:
    with contextlib.ExitStack() as handles:
        for position, path in enumerate(layers):
            _hook(model, path, position, intercept, handles)
        yield


def _hook(
    model: torch.nn.Module,
    path: str,
    position: int,
    intercept: _Intercept,
    handles: contextlib.ExitStack,
) -> None:
    """A replay's hooks go first, so that a record around or inside it sees what really ran."""
    batch, first = 1, not isinstance(getattr(intercept, "__self__", None), RoutingRecord)

    def note_batch(module: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        nonlocal batch
        x = next(one for one in (*arguments, *keywords.values()) if isinstance(one, torch.Tensor))
        batch = len(x) if x.dim() > 2 else 1

    def after_router(router: object, arguments: tuple[Any, ...], routing: Routing) -> Routing:
        return intercept(position, batch, routing, arguments[0])

    def before_experts(experts: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        routing = intercept(position, batch, Routing(*arguments[1:]), None)
        return arguments[0], routing.ids, routing.weights

    # The tokens reach the router flattened, so the decoder layer says how many sequences they are.
    parts = path.split(".")
    depth = max((at + 1 for at, part in enumerate(parts) if part.isdigit()), default=len(parts))
    decoder = model.get_submodule(".".join(parts[:depth]))
    handles.enter_context(decoder.register_forward_pre_hook(note_batch, with_kwargs=True))
    if (hosted := _hosted_experts(model, path)) is not None:
        handles.enter_context(hosted.register_forward_pre_hook(before_experts, prepend=first))
    else:
        router = model.get_submodule(path).get_submodule("router")
        handles.enter_context(router.register_forward_hook(after_router, prepend=first))


def _hosted_experts(model: torch.nn.Module, path: str) -> HostedExperts | None:
    parent = model.get_submodule(path.rpartition(".")[0])
    return parent if isinstance(parent, HostedExperts) else None
