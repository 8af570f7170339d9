"""The whole MoE layer: router projection, routing, experts and the shared expert."""

import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence

import torch

from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.experts import Experts, backend_of
from moekit.inference import without_backward
from moekit.linear import Linear
from moekit.parallel.offload import offload
from moekit.parallel.placement import Placement
from moekit.parallel.ranks import spread_over_ranks
from moekit.parallel.settings import Parallel
from moekit.parallel.share import Share
from moekit.parallel.spread import Spread, finish
from moekit.router import Router, scores_of
from moekit.routing import Routing, find_holes
from moekit.updates import copy_state

Transform = Callable[[torch.Tensor], torch.Tensor]
RouteTransform = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Call = tuple[torch.Tensor, torch.Tensor | None, Routing | None, torch.Tensor | None]
NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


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
        self.experts, self.spread = self._place(experts, parallel, _share, gpu_experts)
        # A loader sets this, to turn its checkpoint's tensors into entries of `state_dict()`.
        self._from_checkpoint: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] = dict

    def _place(
        self,
        experts: Experts,
        parallel: Parallel | None,
        share: Share | None,
        gpu_experts: int | Sequence[int] | None,
    ) -> tuple[Experts, Spread | None]:
        if parallel is not None:
            require_instance("parallel", parallel, Parallel)
            if parallel.expert_group is None and parallel.tensor_group is None:
                parallel = None
        if parallel is None and gpu_experts is None:
            return experts, None
        if experts.expert_map is not None:
            raise MoEError("experts has an expert_map; parallel and gpu_experts need all experts")
        if gpu_experts is None:
            assert parallel is not None
            return spread_over_ranks(experts, parallel, share)
        if parallel is not None:
            raise MoEError("parallel and gpu_experts were both given; expected at most one")
        # Experts too large for the card arrive on the CPU, so any tensor may name the GPU.
        devices = (one.device for one in itertools.chain(self.buffers(), self.parameters()))
        gpu = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        return offload(experts, gpu_experts, gpu)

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
        if self.spread is not None:
            [result] = self._in_turns([(x, logits, routing, token_ids)])
            return result if return_routing else result[0]
        rows = self._rows(x, logits, routing)
        inputs = rows if self.to_latent is None else self.to_latent(rows)
        if routing is None and not return_routing and self.route_transform is None:
            scores = scores_of(self.router, self._logits(rows, logits), token_ids)
            output = self.experts._route_and_run(inputs, scores)
        else:
            if routing is None:
                routing = self.router(self._logits(rows, logits), token_ids)
            output = self._routed(inputs, routing)
        if self.from_latent is not None:
            output = self.from_latent(output)
        if self.shared is not None:
            output = output + self._shared(rows)
        if x.dim() != 2:
            output = output.view(*x.shape[:-1], output.shape[-1])
        return (output, routing) if return_routing and routing is not None else output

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
        nothing = [None] * len(batches)
        calls = list(
            zip(batches, logits or nothing, routing or nothing, token_ids or nothing, strict=True)
        )
        if self.spread is not None:
            return [output for output, _ in self._in_turns(calls)]
        return [self(x, logits=one, routing=two, token_ids=ids) for x, one, two, ids in calls]

    def _in_turns(self, calls: Sequence[Call]) -> list[tuple[torch.Tensor, Routing]]:
        assert self.spread is not None
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._in_turns)(calls)
        # Every call is checked and routed before anything is sent.
        steps = [self._steps(*self._prepare(*call), lane) for lane, call in enumerate(calls)]
        results = finish(steps)
        if calls and calls[0][0].is_cpu:  # where reading the flags costs nothing
            self.spread.check(self.experts)
        return results

    def _prepare(
        self,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        routing: Routing | None,
        token_ids: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor, Routing]:
        assert self.spread is not None
        rows = self._rows(x, logits, routing)
        inputs = rows if self.to_latent is None else self.to_latent(rows)
        if routing is None:
            routing = self.router(self._logits(rows, logits), token_ids)
        self.spread.require_call(self.experts, inputs, routing)
        return x, inputs, routing

    def _steps(
        self, x: torch.Tensor, inputs: torch.Tensor, routing: Routing, lane: int
    ) -> Generator[None, None, tuple[torch.Tensor, Routing]]:
        """`forward` for spread experts. It yields wherever another batch can go ahead."""
        spread, experts, routes = self.spread, self.experts, self.route_transform is not None
        assert spread is not None
        detached = Routing(routing.ids, routing.weights.detach())
        steps = spread.steps(experts, inputs.detach(), detached, routes=routes, lane=lane)
        next(steps)
        shared = None if self.shared is None else self._shared(_flatten(x))
        yield
        partial = yield from steps
        if shared is not None and self.shared_is_sharded:
            if routes or self.from_latent is not None:
                shared = spread.total(experts, shared.detach())
            else:  # one all-reduce serves both
                partial, shared = partial + shared.detach(), None
        total = spread.total(experts, partial)
        output = without_backward(lambda: total, inputs, routing.weights)
        if routes:
            holes = find_holes(routing.ids, spread.num_experts)
            output = self._transform_and_sum(output, routing, holes)
        if self.from_latent is not None:
            output = self.from_latent(output)
        if shared is not None:
            output = output + shared
        return output.view(*x.shape[:-1], output.shape[-1]), routing

    def _rows(
        self, x: torch.Tensor, logits: torch.Tensor | None, routing: Routing | None
    ) -> torch.Tensor:
        require_tensor("x", x, FLOAT_DTYPES)
        if x.dim() == 0 or (self.to_latent is None and x.shape[-1] != self.experts.hidden_size):
            raise MoEError(
                f"x has shape {list(x.shape)}; expected [..., {self.experts.hidden_size}]"
            )
        if logits is not None and routing is not None:
            raise MoEError("logits and routing were both given; expected at most one")
        return _flatten(x)

    def _logits(self, rows: torch.Tensor, logits: torch.Tensor | None) -> torch.Tensor:
        if logits is not None:
            require_tensor("logits", logits, FLOAT_DTYPES)
            return _flatten(logits)
        if self.to_logits is None:
            raise MoEError("this layer has no to_logits, so a call needs logits or routing")
        return self.to_logits(rows)

    def _routed(self, rows: torch.Tensor, routing: Routing) -> torch.Tensor:
        if self.route_transform is None:
            output: torch.Tensor = self.experts(rows, routing)
            return output
        routes = self.experts.routes(rows, routing)
        holes = backend_of(self.experts).description.local_ids(routing.ids) < 0
        return self._transform_and_sum(routes, routing, holes)

    def _transform_and_sum(
        self, routes: torch.Tensor, routing: Routing, holes: torch.Tensor
    ) -> torch.Tensor:
        assert self.route_transform is not None
        ids = routing.ids.masked_fill(holes, 0).flatten()
        transformed = self.route_transform(routes.flatten(0, 1), ids)
        require_tensor("route_transform's result", transformed, FLOAT_DTYPES, (len(ids), "hidden"))
        weighted = transformed.unflatten(0, holes.shape).float()
        if not self.experts.weight_on_input:
            weighted = weighted * routing.weights[..., None]
        return weighted.masked_fill(holes[..., None], 0).sum(1).to(routes.dtype)

    def _shared(self, rows: torch.Tensor) -> torch.Tensor:
        assert self.shared is not None
        output = self.shared(rows)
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
        backend = backend_of(self.experts)
        spread, routes = self.spread, self.route_transform is not None
        device = backend.description.device if spread is None else spread.device(self.experts)
        tensors = (backend.description.up, backend.description.down, *self.parameters())
        plain = [tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)]
        dtype = dtype or next((one for one in plain if one != torch.float32), None)
        dtype = dtype or (plain[0] if plain else torch.bfloat16)
        for tokens in backend.warmup_sizes(max_tokens, self.router.top_k):
            rows = torch.zeros(tokens, self.experts.hidden_size, dtype=dtype, device=device)
            token_ids = torch.zeros(tokens, dtype=torch.int64, device=device)
            for logits_dtype in {dtype, torch.float32}:
                logits = rows.new_zeros(tokens, self.router.num_experts, dtype=logits_dtype)
                routing = self.router(logits, token_ids)
                if spread is None:
                    self.experts._route_and_run(rows, scores_of(self.router, logits, token_ids))
                    # A recorded routing can come from torch.topk, as well as from the router.
                    for ids in (routing.ids, routing.ids.long()):
                        self._routed(rows, Routing(ids, routing.weights.to(logits_dtype)))
        if spread is not None:
            spread.warmup(self.experts, max_tokens, self.router.top_k, dtype, routes=routes)

    def workspace_bytes(self, max_tokens: int) -> int:
        """An upper bound on the routed experts' temporaries in a call, whatever the routing.

        With `parallel`, no rank passes more than `max_tokens`, and the bound includes buffers.
        """
        require_integer("max_tokens", max_tokens, least=0)
        top_k, routes = self.router.top_k, self.route_transform is not None
        if self.spread is None:
            total = backend_of(self.experts).workspace_bytes(max_tokens, top_k)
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
        self.experts.__dict__.pop("_chosen", None)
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

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, so that captured graphs stay valid.

        A loaded layer takes its checkpoint's names and layouts; any other, those of its
        `state_dict()`. If a tensor is refused, nothing changes. With `parallel` or
        `gpu_experts`, pass whole tensors: each goes where its experts now are.
        """
        state = self._from_checkpoint(dict(named_tensors))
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


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor[None]
