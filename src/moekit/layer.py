"""The whole MoE layer: router projection, routing, experts and the shared expert."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch.nn import functional

from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.experts import Experts
from moekit.router import Router
from moekit.routing import Routing
from moekit.updates import copy_state

Transform = Callable[[torch.Tensor], torch.Tensor]
RouteTransform = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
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

    Each of these is a module or a function. A projection may also be an `[out, in]` tensor.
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
    ) -> None:
        super().__init__()
        require_instance("router", router, Router)
        require_instance("experts", experts, Experts)
        if router.num_experts != experts.num_experts:
            raise MoEError(
                f"router chooses among {router.num_experts} experts; "
                f"experts has {experts.num_experts}"
            )
        if shared_gate is not None and shared is None:
            raise MoEError("shared_gate was given, but shared is None")
        for name, function in (("shared", shared), ("route_transform", route_transform)):
            if function is not None and not callable(function):
                raise MoEError(f"{name} is a {type(function).__name__}; expected a callable")
        self.router = router
        self.experts = experts
        self.to_logits = _projection("to_logits", to_logits)
        self.shared = shared
        self.shared_gate = _projection("shared_gate", shared_gate)
        self.to_latent = _projection("to_latent", to_latent)
        self.from_latent = _projection("from_latent", from_latent)
        self.route_transform = route_transform
        # A loader sets this, to turn its checkpoint's tensors into entries of `state_dict()`.
        self._from_checkpoint: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]] = dict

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
        require_tensor("x", x, FLOAT_DTYPES)
        if x.dim() == 0 or (self.to_latent is None and x.shape[-1] != self.experts.hidden_size):
            raise MoEError(
                f"x has shape {list(x.shape)}; expected [..., {self.experts.hidden_size}]"
            )
        if logits is not None and routing is not None:
            raise MoEError("logits and routing were both given; expected at most one")
        rows = _flatten(x)
        inputs = rows if self.to_latent is None else self.to_latent(rows)
        if routing is None and not return_routing and self.route_transform is None:
            scores = self.router._scores(self._logits(rows, logits), token_ids)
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
        holes = self.experts._backend().description.local_ids(routing.ids) < 0
        ids = routing.ids.masked_fill(holes, 0).flatten()
        transformed = self.route_transform(routes.flatten(0, 1), ids)
        require_tensor("route_transform's result", transformed, FLOAT_DTYPES, (len(ids), "hidden"))
        weighted = transformed.unflatten(0, holes.shape).float()
        if not self.experts.weight_on_input:
            weighted = weighted * routing.weights[..., None]
        return weighted.masked_fill(holes[..., None], 0).sum(1).to(rows.dtype)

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
        """
        require_integer("max_tokens", max_tokens)
        backend = self.experts._backend()
        device = backend.description.device
        tensors = (backend.description.up, backend.description.down, *self.parameters())
        plain = [tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)]
        dtype = dtype or next((one for one in plain if one != torch.float32), None)
        dtype = dtype or (plain[0] if plain else torch.bfloat16)
        for tokens in backend.warmup_sizes(max_tokens, self.router.top_k):
            rows = torch.zeros(tokens, self.experts.hidden_size, dtype=dtype, device=device)
            token_ids = torch.zeros(tokens, dtype=torch.int64, device=device)
            for logits_dtype in {dtype, torch.float32}:
                logits = rows.new_zeros(tokens, self.router.num_experts, dtype=logits_dtype)
                self.experts._route_and_run(rows, self.router._scores(logits, token_ids))
                self._routed(rows, self.router(logits, token_ids))

    def workspace_bytes(self, max_tokens: int) -> int:
        """An upper bound on the routed experts' temporaries in a call, whatever the routing."""
        require_integer("max_tokens", max_tokens, least=0)
        total = self.experts._backend().workspace_bytes(max_tokens, self.router.top_k)
        if self.route_transform is not None:
            total += 5 * 4 * max_tokens * self.router.top_k * self.experts.hidden_size
        return total

    def check(self) -> None:
        """Raise a fault that only the device saw, and that made an output NaN. It syncs."""
        self.router._raise_fault()

    def close(self) -> None:
        """Release what the layer holds besides its weights."""
        self.experts.__dict__.pop("_chosen", None)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, so that captured graphs stay valid.

        A loaded layer takes its checkpoint's names and layouts; any other, those of its
        `state_dict()`. If a tensor is refused, nothing changes.
        """
        copy_state(self, self._from_checkpoint(dict(named_tensors)))


class _Linear(torch.nn.Module):
    """A borrowed weight, applied in its own dtype: fp32 router weights give fp32 logits."""

    weight: torch.Tensor

    def __init__(self, name: str, weight: torch.Tensor) -> None:
        super().__init__()
        require_tensor(name, weight, FLOAT_DTYPES, ("out", "in"))
        self.name = name
        self.weight = torch.nn.Parameter(weight.detach(), requires_grad=False)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        require_tensor(
            f"{self.name}'s input", rows, FLOAT_DTYPES, ("tokens", weight.shape[1]), weight.device
        )
        return functional.linear(rows.to(weight.dtype), weight)


def _projection(name: str, given: Transform | torch.Tensor | None) -> Transform | None:
    if isinstance(given, torch.Tensor):
        return _Linear(name, given)
    if given is not None and not callable(given):
        raise MoEError(f"{name} is a {type(given).__name__}; expected a callable or a tensor")
    return given


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor[None]
