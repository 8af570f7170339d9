"""The whole MoE layer: router projection, routing, experts and the shared expert."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch

from moekit.attachments import is_plain
from moekit.caching.experts import CachedExperts, cache_experts
from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.experts import (
    Experts,
    backend_of,
    plain_dtype,
    route_and_run,
    run_experts,
)
from moekit.formats.weights import usual_dtype
from moekit.fusion import fuse_dense
from moekit.inference import is_autocast, refuse_backward, tracked_by_autograd
from moekit.linear import Linear
from moekit.parallel.offload import offload
from moekit.parallel.placement import Placement
from moekit.parallel.ranks import spread_over_ranks
from moekit.parallel.settings import Parallel
from moekit.parallel.share import Share
from moekit.parallel.spread import MicroBatch, SharedExpertCall, Spread, Surroundings
from moekit.route_outputs import RouteTransform, transform_and_sum
from moekit.router import Router, scores_of
from moekit.routing import Routing, Scores, find_holes
from moekit.shared import SharedExpert
from moekit.updates import NamedTensors, collect, copy_state
from moekit.warmup import compile_ahead, usual_logits, usual_routings, warm_up

Transform = Callable[[torch.Tensor], torch.Tensor]


class _RoutedBatch(NamedTuple):
    rows: torch.Tensor  # [tokens, hidden]
    inputs: torch.Tensor  # the routed experts', which are the rows unless there is a latent space
    routing: Routing | Scores  # scores, where the experts' kernels are to route
    add_shared: Callable[[torch.Tensor], None] | None = None  # in place, where it is fused


class MoE(torch.nn.Module):
    """A router, its experts and what surrounds them.

    y = from_latent(experts(to_latent(x), router(to_logits(x)))) + shared(x)

    Args:
        to_logits: `[tokens, hidden]` to `[tokens, experts]`. Without it, each call brings its
            own `logits` or `routing`.
        shared: an expert that every token passes through.
        shared_gate: `[tokens, hidden]` to `[tokens, 1]`; its sigmoid scales the shared expert.
        to_latent, from_latent: projections around the routed experts.
        route_transform: `(rows, expert ids) -> rows`, applied to each route's output before it
            is weighted. It gets `[routes, hidden]` and `[routes]`; holes come as zero rows of
            expert 0, and are dropped afterwards.
        parallel: spread the experts over ranks. Given whole weights, the layer copies this rank's
            share and lets go of the rest. The router and the shared expert stay whole.
        shared_is_sharded: `shared` gives only this rank's part of a sum over the tensor group.
        gpu_experts: keep only the first so many experts, or those with these ids, on the GPU.
            The others run on the CPU, and stay there when the layer moves.
        expert_cache: keep all experts in pinned host memory, and copies of so many on the GPU,
            which fetches those that it misses.

    Each transform is a module or a function. A projection may also be an `[out, in]` tensor.
    """

    def __init__(
        self,
        router: Router,
        experts: Experts,
        *,
        to_logits: Transform | torch.Tensor | None = None,
        shared: Transform | None = None,
        shared_gate: Transform | torch.Tensor | None = None,
        to_latent: Transform | torch.Tensor | None = None,
        from_latent: Transform | torch.Tensor | None = None,
        route_transform: RouteTransform | None = None,
        parallel: Parallel | None = None,
        shared_is_sharded: bool = False,
        gpu_experts: int | Sequence[int] | None = None,
        expert_cache: int | None = None,
        _share: Share | None = None,  # from `parallel._share`: `experts` is already only that
    ) -> None:
        super().__init__()
        require_instance("router", router, Router)
        require_instance("experts", experts, Experts)
        total = experts.num_experts if _share is None else _share.whole_experts
        if router.num_experts != total:
            raise MoEError(
                f"router chooses among {router.num_experts} experts; experts has {total}"
            )
        if shared_gate is not None and shared is None:
            raise MoEError("shared_gate was given, but shared is None")
        for name, function in (("shared", shared), ("route_transform", route_transform)):
            if function is not None and not callable(function):
                raise MoEError(f"{name} is a {type(function).__name__}; expected a callable")
        if shared_is_sharded and (
            shared is None or getattr(parallel, "tensor_group", None) is None
        ):
            raise MoEError("shared_is_sharded needs shared, and parallel with a tensor_group")
        self.router = router
        self.experts = experts
        self.to_logits = _projection("to_logits", to_logits)
        self.shared = shared
        self.shared_gate = _projection("shared_gate", shared_gate)
        self.to_latent = _projection("to_latent", to_latent)
        self.from_latent = _projection("from_latent", from_latent)
        self.route_transform = route_transform
        self.shared_is_sharded = bool(shared_is_sharded)
        self.experts, self.spread = self._place(
            experts, parallel, _share, gpu_experts, expert_cache
        )
        # A loader sets this, to turn its checkpoint's tensors into entries of `state_dict()`.
        self._from_checkpoint: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] = dict

    def _place(
        self,
        experts: Experts,
        parallel: Parallel | None,
        share: Share | None,
        gpu_experts: int | Sequence[int] | None,
        expert_cache: int | None,
    ) -> tuple[Experts, Spread | None]:
        if parallel is not None:
            require_instance("parallel", parallel, Parallel)
            if parallel.expert_group is None and parallel.tensor_group is None:
                parallel = None
        ways = {"parallel": parallel, "gpu_experts": gpu_experts, "expert_cache": expert_cache}
        given = [name for name, value in ways.items() if value is not None]
        if not given:
            return experts, None
        if experts.expert_map is not None:
            raise MoEError(f"experts has an expert_map; {given[0]} needs all experts")
        if len(given) > 1:
            raise MoEError(f"{given[0]} and {given[1]} were both given; expected at most one")
        if parallel is not None:
            return spread_over_ranks(experts, parallel, share)
        # Experts too large for the GPU arrive on the CPU, so any tensor may name the GPU.
        devices = (one.device for one in itertools.chain(self.buffers(), self.parameters()))
        gpu = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        if gpu_experts is not None:
            return offload(experts, gpu_experts, gpu)
        return cache_experts(experts, cast(int, expert_cache), self.router.top_k, gpu), None

    def forward(
        self,
        x: torch.Tensor,
        *,
        logits: torch.Tensor | None = None,
        routing: Routing | None = None,
        token_ids: torch.Tensor | None = None,
        return_routing: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, Routing]:
        """`[..., hidden]` to the layer's complete output, of the same shape.

        Args:
            logits: `[..., experts]`, in place of `to_logits(x)`.
            routing: a recorded routing of the flattened tokens, in place of the router's.
            token_ids: `[...]`, for a router with a hash table.
            return_routing: return `(output, routing)`.
        """
        if torch.is_grad_enabled() and (tracked := _tracked(x, logits, routing)):
            # Autograd would save the children's weights, which it cannot do for inference tensors.
            given: dict[str, Any] = {"logits": logits, "routing": routing, "token_ids": token_ids}
            with torch.no_grad():
                result = MoE.forward(self, x, **given, return_routing=return_routing)
            return _without_backward(result, tracked)
        batch = self._route(x, logits, routing, token_ids, may_fuse=not return_routing)
        [output] = self._run([batch])
        if x.dim() != 2:
            output = _unflatten(output, x)
        return (output, cast(Routing, batch.routing)) if return_routing else output

    def interleave(
        self,
        batches: Sequence[torch.Tensor],
        *,
        logits: Sequence[torch.Tensor] | None = None,
        routing: Sequence[Routing] | None = None,
        token_ids: Sequence[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        """`layer(x)` for each micro-batch: one's experts run while another's tokens travel.

        The keywords are `forward`'s, with an entry for each batch.
        """
        given = {"batches": batches, "logits": logits, "routing": routing, "token_ids": token_ids}
        for name, each in given.items():
            if each is not None or name == "batches":
                require_instance(name, each, Sequence)
            if each is not None and len(each) != len(batches):
                raise MoEError(f"{name} has {len(each)} entries; expected {len(batches)}")
        tracked = _tracked(*batches, *logits or (), *routing or ())
        if torch.is_grad_enabled() and tracked:
            with torch.no_grad():
                outputs = MoE.interleave(self, **cast(dict[str, Any], given))
            return [refuse_backward(output, tracked) for output in outputs]
        nothing = [None] * len(batches)
        calls = list(
            zip(batches, logits or nothing, routing or nothing, token_ids or nothing, strict=True)
        )
        outputs = self._run([self._route(*call, may_fuse=True) for call in calls])
        return [_unflatten(output, x) for output, x in zip(outputs, batches, strict=True)]

    def _route(
        self,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        routing: Routing | None,
        token_ids: torch.Tensor | None,
        *,
        may_fuse: bool,
    ) -> _RoutedBatch:
        """Check a call, and route it or else leave that to the experts' kernels."""
        require_tensor("x", x, FLOAT_DTYPES)
        # A child found as an attribute costs a microsecond, which decoding would wait for.
        children: dict[str, Any] = self._modules
        router, experts, to_latent = children["router"], children["experts"], self.to_latent
        # A wrapper may not say its size. The experts inside it then check theirs.
        hidden = getattr(experts, "hidden_size", None) if to_latent is None else None
        if x.dim() == 0 or (hidden is not None and x.shape[-1] != hidden):
            raise MoEError(f"x has shape {list(x.shape)}; expected [..., {hidden or 'hidden'}]")
        if logits is not None and routing is not None:
            raise MoEError("logits and routing were both given; expected at most one")
        rows = _flatten(x)
        inputs = rows if to_latent is None else to_latent(rows)
        if is_autocast(x):
            inputs = inputs.to(plain_dtype(experts) or inputs.dtype)
        plain = self.spread is None and self.route_transform is None
        plain = plain and (is_plain(experts, Experts) or is_plain(experts, CachedExperts))
        if logits is not None:
            logits = _checked_logits(logits, x)
        project = logits is None and routing is None
        found = add_shared = None
        if plain and (project or self.shared is not None):
            found, add_shared = self._fuse_dense(rows, project=project)
        if routing is not None:
            return _RoutedBatch(rows, inputs, routing, add_shared)
        if logits is None:
            logits = self._logits(rows) if found is None else found
        if isinstance(token_ids, torch.Tensor) and token_ids.dim() > 1:
            _require_same_tokens("token_ids", token_ids.shape, x)
        if may_fuse and plain and is_plain(router, Router):
            return _RoutedBatch(rows, inputs, scores_of(router, logits, token_ids), add_shared)
        return _RoutedBatch(rows, inputs, router(logits, token_ids), add_shared)

    def _fuse_dense(
        self, rows: torch.Tensor, *, project: bool
    ) -> tuple[torch.Tensor | None, Callable[[torch.Tensor], None] | None]:
        """The logits, and what adds the shared expert, as far as the backend fuses them."""
        to_logits, shared = self.to_logits if project else None, self.shared
        if shared is not None and (self.from_latent is not None or self.to_latent is not None):
            shared = None
        if to_logits is None and shared is None:
            return None, None
        fused = fuse_dense(
            self, backend_of(self.experts), rows, to_logits, shared, self.shared_gate
        )
        if fused is None:
            return None, None
        logits, started = fused.before(rows)
        return logits, None if started is None else functools.partial(fused.after, started)

    def _logits(self, rows: torch.Tensor) -> torch.Tensor:
        if (to_logits := self.to_logits) is None:
            raise MoEError("this layer has no to_logits, so a call needs logits or routing")
        return to_logits(rows)

    def _run(self, batches: list[_RoutedBatch]) -> list[torch.Tensor]:
        """The `[tokens, hidden]` output of each batch, wherever the experts are."""
        if self.spread is None:
            return [self._combine(batch, *self._run_here(batch)) for batch in batches]
        run = self._run_spread
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        return [
            self._combine(one, *parts) for one, parts in zip(batches, run(batches), strict=True)
        ]

    def _run_here(self, batch: _RoutedBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The routed output and the shared expert's, unless that is already added."""
        rows, inputs, routing, add_shared = batch
        experts: Any = self._modules["experts"]
        if isinstance(routing, Scores):
            routed = route_and_run(experts, inputs, routing)
        else:
            routed = run_experts(experts, inputs, routing, routes=self.route_transform is not None)
        if add_shared is None:
            return routed, self._shared(rows)
        add_shared(routed)
        return routed, None

    def _run_spread(
        self, batches: list[_RoutedBatch]
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        assert self.spread is not None
        routes = self.route_transform is not None
        directly = not routes and self.from_latent is None
        shared = SharedExpertCall(self._shared, self.shared_is_sharded, directly)
        micro_batches = [
            MicroBatch(rows, inputs, cast(Routing, routing)) for rows, inputs, routing, _ in batches
        ]
        return self.spread.run(
            self.experts, micro_batches, routes=routes, around=self._surroundings(), shared=shared
        )

    def _surroundings(self) -> Surroundings:
        optional = ("shared", "shared_gate", "to_latent", "from_latent", "route_transform")
        parts = {name: getattr(self, name) is not None for name in optional}
        parts["shared_is_sharded"] = self.shared_is_sharded
        return Surroundings(self.router, self.to_logits, parts)

    def _combine(
        self, batch: _RoutedBatch, routed: torch.Tensor, shared: torch.Tensor | None
    ) -> torch.Tensor:
        if (transform := self.route_transform) is not None:
            routing, experts = cast(Routing, batch.routing), self.experts
            if self.spread is None:
                holes = backend_of(experts).description.local_ids(routing.ids) < 0
            else:
                holes = find_holes(routing.ids, self.spread.num_experts)
            weights = None if experts.weight_on_input else routing.weights
            routed = transform_and_sum(transform, routed, routing.ids, weights, holes).to(
                routed.dtype
            )
        if (from_latent := self.from_latent) is not None:
            routed = from_latent(routed)
        return routed if shared is None else routed + shared

    def _shared(self, rows: torch.Tensor) -> torch.Tensor | None:
        if (shared := self.shared) is None:
            return None
        output = shared(rows)
        require_tensor("shared's result", output, FLOAT_DTYPES, rows.shape)
        if self.shared_gate is not None:
            output = output * self.shared_gate(rows).sigmoid()
        return output.to(rows.dtype)

    @torch.no_grad()
    def warmup(self, max_tokens: int, *, dtype: torch.dtype | None = None) -> None:
        """Compile every kernel that calls of up to `max_tokens` tokens use.

        `dtype` is that of the activations. It defaults to the weights', or else to bfloat16.
        With `parallel` it also sets up the transport, so every rank must call it.
        """
        require_integer("max_tokens", max_tokens)
        router, experts, spread = self.router, self.experts, self.spread
        backend, top_k, routes = backend_of(experts), router.top_k, self.route_transform is not None
        held = backend.description
        dtype = dtype or usual_dtype(held.up, held.down, *self.parameters())

        def run(rows: torch.Tensor, holes: Routing) -> None:
            for logits, token_ids in usual_logits(router.num_experts, rows):
                ids = router.forward(logits, token_ids).ids
                if spread is None:
                    route_and_run(experts, rows, scores_of(router, logits, token_ids))
            if spread is not None:  # holes, which count as no expert's load
                batches, around = [MicroBatch(rows, rows, holes)], self._surroundings()
                spread.run(experts, batches, routes=routes, around=around, warming_up=True)
                return
            for routing in usual_routings(ids, dtype):
                (experts.routes if routes else experts.forward)(rows, routing)

        if spread is None:
            sizes, device = backend.warmup_sizes(max_tokens, top_k), held.device
            row = torch.zeros(1, top_k, dtype=dtype, device=device)
            scores = [scores_of(router, *one) for one in usual_logits(router.num_experts, row)]
            compile_ahead(
                backend, sizes, dtype, [*scores, *usual_routings(row, dtype)], summed=not routes
            )
        else:
            spread.warm_up_experts(experts, max_tokens, top_k, dtype, routes=routes)
            sizes, device = spread.warmup_sizes(experts, max_tokens, top_k), spread.device(experts)
        warm_up(run, sizes, experts.hidden_size, top_k, dtype, device)
        self._warm_up_dense(dtype, device)

    def _warm_up_dense(self, dtype: torch.dtype, device: torch.device) -> None:
        """Each has one kernel for every token count."""
        weight = getattr(self.to_logits, "weight", None)
        hidden = weight.shape[-1] if isinstance(weight, torch.Tensor) else self.experts.hidden_size
        rows = torch.zeros(1, hidden, dtype=dtype, device=device)
        for project in (True, False) if self.spread is None else ():
            if (add_shared := self._fuse_dense(rows, project=project)[1]) is not None:
                add_shared(torch.zeros_like(rows))
        if is_plain(self.shared, SharedExpert):
            self._shared(rows)

    def workspace_bytes(self, max_tokens: int) -> int:
        """An upper bound on the routed experts' temporaries in a call, whatever the routing.

        With `parallel`, no rank passes more than `max_tokens`, and the bound includes buffers.
        """
        require_integer("max_tokens", max_tokens, least=0)
        top_k, routes = self.router.top_k, self.route_transform is not None
        if self.spread is None:
            total = self.experts.workspace_bytes(max_tokens, top_k)
        else:
            total = self.spread.workspace_bytes(self.experts, max_tokens, top_k, routes=routes)
        if routes:
            total += 5 * 4 * max_tokens * top_k * self.experts.hidden_size
        return total

    def check(self) -> None:
        """Raise a fault that only the device saw, and that made an output NaN. It syncs."""
        if self.spread is not None:  # first, since its wait for the device is bounded
            self.spread.check(self.experts)
        self.router._raise_fault()

    def close(self) -> None:
        """Release what the layer holds besides its weights. It works after a peer has died."""
        for module in self.experts.modules():
            if isinstance(module, Experts):
                module._close()
        if self.spread is not None:
            self.spread.close()

    def expert_load(self) -> torch.Tensor:
        """`[experts]` routes of this rank's tokens since the last `rebalance`, with no sync."""
        return self._require_spread("expert_load").load.read()

    def placement(self) -> Placement:
        """The experts on each rank of the expert group; with `gpu_experts`, the GPU's and CPU's."""
        return self._require_spread("placement").placement(self.experts)

    def rebalance(self, placement: Sequence[Sequence[int]] | None = None) -> None:
        """Move experts to even out the counted load, or to `placement`. Graphs stay valid.

        Every rank must call it. With `gpu_experts`, the busiest experts go to the GPU.
        """
        groups = self.router.groups
        self._require_spread("rebalance").rebalance(self.experts, placement, groups and groups[0])

    def _require_spread(self, method: str) -> Spread:
        if self.spread is None:
            raise MoEError(f"{method} needs parallel or gpu_experts; all experts are in one place")
        return self.spread

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.spread is not None:  # before any child is overwritten
            self.spread.require_own_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, so that captured graphs stay valid.

        A loaded layer takes its checkpoint's names and layouts; any other, those of its
        `state_dict()`. If a tensor is refused, nothing changes. With `parallel` or
        `gpu_experts`, pass whole tensors: each goes where its experts now are. An iterator may
        reuse its buffers.
        """
        state = self._from_checkpoint(collect(named_tensors))
        copy_state(
            self, state if self.spread is None else self.spread.localize(self.experts, state)
        )


def _projection(name: str, given: Transform | torch.Tensor | None) -> Transform | None:
    if isinstance(given, torch.Tensor):
        require_tensor(name, given, FLOAT_DTYPES, ("out", "in"))
        return Linear(name, given)
    if given is not None and not callable(given):
        raise MoEError(f"{name} is a {type(given).__name__}; expected a callable or a tensor")
    return given


def _tracked(*inputs: object) -> list[torch.Tensor]:
    return tracked_by_autograd(
        *(one.weights if isinstance(one, Routing) else one for one in inputs)
    )


def _without_backward(
    result: torch.Tensor | tuple[torch.Tensor, Routing], tracked: list[torch.Tensor]
) -> torch.Tensor | tuple[torch.Tensor, Routing]:
    if isinstance(result, torch.Tensor):
        return refuse_backward(result, tracked)
    output, routing = result
    weights = refuse_backward(routing.weights, tracked)
    return refuse_backward(output, tracked), dataclasses.replace(routing, weights=weights)


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor[None]


def _checked_logits(logits: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    require_tensor("logits", logits, FLOAT_DTYPES)
    if logits.dim() == 2:
        return logits
    _require_same_tokens("logits", logits.shape[:-1], x)
    return _flatten(logits)


def _unflatten(output: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return output.view(*x.shape[:-1], output.shape[-1])


def _require_same_tokens(name: str, found: torch.Size, x: torch.Tensor) -> None:
    """Flat tokens go with any others, but `[3, 2]` of them are not in the order of `[2, 3]`."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (x.shape[:-1], found))
    if len(ours) > 1 and len(theirs) > 1 and ours != theirs:
        raise MoEError(f"{name} is for {list(found)} tokens; x has {list(x.shape[:-1])}")
