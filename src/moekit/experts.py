"""The experts module: it owns the weights, checks each call and hands it to a backend."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from moekit.activation import Activation, resolve_activation
from moekit.attachments import has_hooks, overrides
from moekit.backends.interface import PARTS, PROJECTIONS, Backend, Description, Rows, weight_named
from moekit.backends.repacking import Repacked, repack
from moekit.backends.selector import choose, require_known
from moekit.backends.tracing import TracedBackend, build_backend
from moekit.backends.validation import check_description
from moekit.errors import (
    FLOAT_DTYPES,
    ID_DTYPES,
    MoEError,
    dtype_name,
    require_instance,
    require_integer,
    require_shape,
    require_tensor,
)
from moekit.formats.tensors import (
    QuantizedRows,
    QuantizedWeight,
    static_scale,
)
from moekit.formats.weights import Weight, format_name, format_of, usual_dtype
from moekit.inference import InferenceModule, without_backward
from moekit.options import Options
from moekit.routing import Routing, Scores, require_usual_ids
from moekit.warmup import compile_ahead, usual_routings, warm_up

STATIC_SCALES = ("input_scale", "down_input_scale")
_SETTINGS = ("activation", "weight_on_input", "options")


class Experts(InferenceModule):
    """down(activation(gate(x), up(x))) for each route, weighted and summed for each token.

    Tensors are borrowed, not copied, and may have any strides.

    Args:
        up, gate: `[experts, intermediate, hidden]`, in one format. Without `gate` the experts
            are not gated.
        down: `[experts, hidden, intermediate]`.
        activation: an `Activation` or its kind.
        gate_bias, up_bias, down_bias: `[experts, out]`.
        input_scale, down_input_scale: static scales for "fp8-tensor" or "nvfp4" activations.
            Where each expert has one, the largest serves all.
        expert_map: `[global experts]`: each routed id's index into the weights, or -1.
        weight_on_input: a route's weight multiplies its input, not its output.
    """

    _version = 1  # of the state dict's names and layouts
    expert_map: torch.Tensor | None
    _owns_weights = False
    _repacked: Repacked | None = None

    def __init__(
        self,
        *,
        up: Weight,
        down: Weight,
        gate: Weight | None = None,
        activation: str | Activation = "silu",
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_scale: torch.Tensor | float | None = None,
        down_input_scale: torch.Tensor | float | None = None,
        expert_map: torch.Tensor | None = None,
        weight_on_input: bool = False,
        options: Options = Options(),
    ) -> None:
        super().__init__()
        require_instance("options", options, Options)
        if not isinstance(up, QuantizedWeight):
            require_tensor("up", up, FLOAT_DTYPES)

        def scalar(name: str, scale: torch.Tensor | float | None) -> torch.Tensor | None:
            return None if scale is None else static_scale(name, scale, up.device)

        layer = Description(
            up=up,
            down=down,
            gate=gate,
            activation=resolve_activation(activation, gated=gate is not None),
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            input_scale=scalar("input_scale", input_scale),
            down_input_scale=scalar("down_input_scale", down_input_scale),
            expert_map=expert_map,
            weight_on_input=bool(weight_on_input),
            options=options,
        )
        check_description(layer)
        require_known(options.backend)
        self.activation = layer.activation
        self.weight_on_input = layer.weight_on_input
        self.options = options
        self._sizes = (layer.global_experts, layer.hidden_size, layer.intermediate_size)
        self._formats = {"gate": format_of(up), "up": format_of(up), "down": format_of(down)}
        tensors = {name: getattr(layer, name) for name in STATIC_SCALES}
        tensors |= layer.per_expert_tensors()
        for name, tensor in (tensors | {"expert_map": expert_map}).items():
            self.register_buffer(name, None if tensor is None else tensor.detach())

    @property
    def num_experts(self) -> int:
        """How many experts routing ids refer to: with an `expert_map`, its length."""
        return self._sizes[0]

    @property
    def hidden_size(self) -> int:
        return self._sizes[1]

    @property
    def intermediate_size(self) -> int:
        return self._sizes[2]

    @property
    def gate(self) -> Weight | None:
        """Like `up` and `down`: a view of the weights, or a copy if the backend repacked them."""
        return description_of(self).gate

    @property
    def up(self) -> Weight:
        return description_of(self).up

    @property
    def down(self) -> Weight:
        return description_of(self).down

    def forward(self, x: Rows, routing: Routing) -> torch.Tensor:
        """`[tokens, hidden]` rows to each token's weighted sum of its routes, in `x.dtype`."""
        backend = self._checked_backend(x, routing)
        if not routing.ids.numel():
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        return without_backward(lambda: backend.run(x, routing), x, routing.weights)

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        """`[tokens, top_k, hidden]` outputs, neither weighted nor summed. Holes are zero.

        With `weight_on_input` the weights are part of the input, so they are still applied.
        """
        backend = self._checked_backend(x, routing)
        if not routing.ids.numel():
            return torch.zeros(*routing.ids.shape, x.shape[1], dtype=x.dtype, device=x.device)
        return without_backward(lambda: backend.routes(x, routing), x, routing.weights)

    def warmup(self, max_tokens: int, top_k: int, *, dtype: torch.dtype | None = None) -> None:
        """Compile every kernel that calls of up to `max_tokens` tokens and `top_k` routes use.

        `dtype` is that of the activations. It defaults to the weights', or else to bfloat16.
        """
        require_integer("max_tokens", max_tokens)
        require_integer("top_k", top_k)
        backend = backend_of(self)
        layer = backend.description
        dtype = dtype or usual_dtype(layer.up, layer.down)

        def run(rows: torch.Tensor, holes: Routing) -> None:
            for routing in usual_routings(holes.ids.clamp(min=0), dtype):
                self.forward(rows, routing)

        sizes = backend.warmup_sizes(max_tokens, top_k)
        ids = torch.zeros(1, top_k, device=layer.device)
        compile_ahead(backend, sizes, dtype, usual_routings(ids, dtype))
        warm_up(run, sizes, self.hidden_size, top_k, dtype, layer.device)

    def workspace_bytes(self, max_tokens: int, top_k: int) -> int:
        """An upper bound on a call's temporaries, whatever the routing, without the output."""
        require_integer("max_tokens", max_tokens, least=0)
        require_integer("top_k", top_k)
        return backend_of(self).workspace_bytes(max_tokens, top_k)

    def _checked_backend(self, x: Rows, routing: Routing) -> Backend:
        backend = backend_of(self)
        require_instance("routing", routing, Routing)
        self._check_rows(x, routing.ids, "routing", backend.description)
        if self.options.check_ids:
            require_usual_ids(routing, self.num_experts)
        return backend

    def _check_rows(self, x: Rows, per_token: torch.Tensor, name: str, layer: Description) -> None:
        if not isinstance(x, QuantizedRows):
            require_tensor("x", x, FLOAT_DTYPES)
        shape, device = x.shape, layer.device
        if len(shape) != 2 or shape[1] != self._sizes[1]:
            require_shape("x", shape, ("tokens", self._sizes[1]))
        if per_token.shape[0] != shape[0]:
            raise MoEError(f"{name} is for {len(per_token)} tokens; x has {shape[0]}")
        if x.device != device or per_token.device != device:
            label, found = ("x", x.device) if x.device != device else (name, per_token.device)
            raise MoEError(f"{label} is on {found}; expected the weights' device, {device}")
        for weight in (layer.up, layer.down):
            if isinstance(weight, torch.Tensor) and weight.dtype != x.dtype:
                raise MoEError(
                    f"x has dtype {dtype_name(x.dtype)}; expected the weights' dtype, "
                    f"{dtype_name(weight.dtype)}"
                )

    def _build_backend(self) -> Backend:
        layer = held_description(self)
        if layer.device.type == "meta":
            raise MoEError("the experts' weights are on the meta device; expected real ones")
        return build_backend(layer)

    def _traced_backend(self) -> Backend:
        return TracedBackend(held_description(self))

    def _before_writing(self) -> None:
        """For a subclass that keeps copies of the weights, like the next two."""

    def _after_writing(self) -> None: ...

    def _close(self) -> None:
        release_backend(self)

    def __setattr__(self, name: str, value: Any) -> None:
        release_backend(self)
        if not self._owns_weights or not (name in self._buffers or name in _SETTINGS):
            super().__setattr__(name, value)
            return
        self._restore()
        super().__setattr__(name, value)
        self._repack(owned=not (isinstance(value, torch.Tensor) and _is_per_expert(name)))

    def _repack(self, *, owned: bool) -> None:
        """At once, not at the first call, which a graph may be capturing."""
        release_backend(self)
        self.__dict__["_owns_weights"] = owned
        if not owned or (layer := description_of(self)).device.type == "meta":
            return
        try:
            backend = choose(layer, layer.device).backend
        except MoEError:  # a call will say so, unless the module moves first
            return
        if (layout := backend.weight_layout(layer)) is not None:
            self._hold(repack(backend.name, layout, per_expert_buffers(self)))

    def _hold(self, repacked: Repacked) -> None:
        self.__dict__["_repacked"] = repacked
        self._buffers.update(repacked.placeholders)

    def _restore(self) -> Repacked | None:
        """Put the standard tensors back in the buffers, and give what was there."""
        if (repacked := self._repacked) is not None:
            self._buffers.update(_standard_tensors(self))
            self.__dict__["_repacked"] = None
        return repacked

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_chosen", None)
        state.pop("_addresses", None)
        return state

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        release_backend(self)
        before = per_expert_buffers(self)

        def changes(name: str, tensor: torch.Tensor) -> bool:
            probe = fn(tensor.new_empty(0))
            cast = probe.dtype != tensor.dtype and not self._keeps_dtype(name)
            return cast or probe.device != tensor.device

        if self._repacked is not None and not any(itertools.starmap(changes, before.items())):
            return self  # repacking again would move the weights from under a captured graph
        self._restore()
        super()._apply(fn, recurse)
        after = per_expert_buffers(self)
        # A move to another device makes copies, which nobody else holds.
        moved = all(after[name].device != tensor.device for name, tensor in before.items())
        del before, after
        self._repack(owned=self._owns_weights or moved)
        return self

    def _keeps_dtype(self, buffer: str) -> bool:
        projection, _, suffix = buffer.partition("_")
        return suffix != "bias" and (suffix != "weight" or self._formats[projection] is not None)

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        """Refuse the tensors of a state dict that the constructor would refuse."""
        incoming = {}
        for name, held in self._buffers.items():
            if held is not None and (tensor := state.get(prefix + name)) is not None:
                # Copying would convert codes and scales to the held dtype without a word.
                exact = self._keeps_dtype(name) and name != "expert_map"
                dtypes = FLOAT_DTYPES if held.is_floating_point() else ID_DTYPES
                require_tensor(
                    prefix + name, tensor, (held.dtype,) if exact else dtypes, held.shape
                )
                incoming[name] = tensor
        if not incoming:
            return
        device = next(iter(incoming.values())).device
        for name in STATIC_SCALES:
            if name in incoming:
                static_scale(prefix + name, incoming[name], device)
        # Plain weights and biases have no invalid values, so only their shapes take part.
        layer = _describe(
            self,
            {
                name: incoming.get(name, held).to(device)
                if self._keeps_dtype(name)
                else held.new_empty((), device=device).expand(held.shape)
                for name, held in self._buffers.items()
                if held is not None
            },
        )
        check_description(layer)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if metadata.get("version", 1) > self._version:
            raise MoEError(
                f"the state dict's experts have version {metadata['version']}; "
                f"this moekit reads up to {self._version}"
            )
        with standard_layout(self):
            self._check_state(state_dict, prefix)
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: one for name, one in _standard_tensors(self).items()})

    def extra_repr(self) -> str:
        layer = held_description(self)
        return (
            f"{layer.local_experts} x {self.hidden_size} x {self.intermediate_size}, "
            f"{format_name(layer.up)}, {self.activation.kind}"
        )


def description_of(experts: Experts) -> Description:
    """The layer in the standard layout: views of its weights, or copies of repacked ones."""
    return _describe(experts, _standard_tensors(experts))


def held_description(experts: Experts) -> Description:
    """The layer as its backend gets it. It copies nothing, and so may hold placeholders."""
    layer, repacked = _describe(experts, {}), experts._repacked
    if repacked is None:
        return layer
    _require_placeholders(experts, repacked)
    options = dataclasses.replace(layer.options, backend=repacked.backend)
    return dataclasses.replace(layer, repacked=repacked.tensors, options=options)


def _describe(experts: Experts, replacements: dict[str, torch.Tensor]) -> Description:
    buffers: dict[str, Any] = experts._buffers | replacements
    weights: dict[str, Any] = {}
    for name in PROJECTIONS:
        weights[name] = buffers[f"{name}_weight"]
        if weights[name] is not None and (format := experts._formats[name]) is not None:
            columns = experts.intermediate_size if name == "down" else experts.hidden_size
            weights[name] = weight_named(name, buffers, format, columns)
    others = (*(f"{name}_bias" for name in PROJECTIONS), *STATIC_SCALES, "expert_map")
    return Description(
        **weights,
        **{name: buffers[name] for name in others},
        activation=experts.activation,
        weight_on_input=experts.weight_on_input,
        options=experts.options,
        owns_weights=experts._owns_weights,
    )


def backend_of(experts: Experts) -> Backend:
    """Chosen on first use, and again after anything that it was chosen for changes."""
    if torch.compiler.is_compiling():
        return experts._traced_backend()
    cache = experts.__dict__
    backend: Backend | None = cache.get("_chosen")
    # Offloading hooks and torch.func swap tensors without telling the module.
    addresses = [held.data_ptr() for held in experts._buffers.values() if held is not None]
    if addresses != cache.get("_addresses"):
        backend = cache["_chosen"] = None
        cache["_addresses"] = addresses
    if backend is None:
        backend = cache["_chosen"] = experts._build_backend()
    return backend


def plain_dtype(experts: torch.nn.Module) -> torch.dtype | None:
    """The dtype that `x` must have. None if any will do, or if a wrapper hides the weights."""
    plain = (name for name, format in getattr(experts, "_formats", {}).items() if format is None)
    weights = (experts._buffers[f"{name}_weight"] for name in plain)
    return next((weight.dtype for weight in weights if weight is not None), None)


def release_backend(experts: Experts) -> None:
    """Let go of all that the backend keeps. The next call builds it again."""
    experts.__dict__.pop("_chosen", None)


def route_and_run(experts: Experts, x: Rows, scores: Scores) -> torch.Tensor:
    """`Experts.forward` from logits, with the routing fused."""
    backend = backend_of(experts)
    experts._check_rows(x, scores.logits, "logits", backend.description)
    if not x.shape[0]:
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return without_backward(lambda: backend.route_and_run(x, scores), x, scores.logits)


def run_experts(
    experts: Experts, x: torch.Tensor, routing: Routing, *, routes: bool
) -> torch.Tensor:
    """`experts(x, routing)`, or `experts.routes(x, routing)` with all that is attached to it."""
    if not routes:
        return experts(x, routing)
    only_forward = overrides(experts, Experts, "forward") and not overrides(
        experts, Experts, "routes"
    )
    if not only_forward and not has_hooks(experts):
        return experts.routes(x, routing)
    return experts(*routes_as_tokens(experts, x, routing)).unflatten(0, routing.ids.shape)


def routes_as_tokens(
    experts: Experts, x: torch.Tensor, routing: Routing
) -> tuple[torch.Tensor, Routing]:
    """Each route as a token of its own, whose sum is that route's unweighted output."""
    weights = routing.weights if experts.weight_on_input else torch.ones_like(routing.weights)
    rows = x[:, None].expand(-1, routing.ids.shape[1], -1).flatten(0, 1)
    return rows, Routing(routing.ids.reshape(-1, 1), weights.reshape(-1, 1))


def per_expert_buffers(experts: Experts) -> dict[str, torch.Tensor]:
    """Weights, their scales and zero points, and biases: all that moves when an expert does."""
    return {
        name: tensor
        for name, tensor in experts._buffers.items()
        if tensor is not None and _is_per_expert(name)
    }


def _is_per_expert(buffer: str) -> bool:
    projection, _, part = buffer.partition("_")
    return projection in PROJECTIONS and part in (*PARTS, "bias")


def own_weights(experts: Experts) -> Experts:
    """Say that nobody else holds these experts' tensors, so that a backend may repack them."""
    experts._restore()
    experts._repack(owned=True)
    return experts


@contextlib.contextmanager
def standard_layout(*modules: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, the buffers of all experts in `modules` can be read and written, but not run.

    Afterwards repacked weights hold the new values, at the addresses that they had.
    """
    found = [one for module in modules for one in module.modules() if isinstance(one, Experts)]
    for experts in found:
        experts._before_writing()
    restored = [(experts, experts._restore()) for experts in found]
    try:
        yield
    finally:
        for experts, repacked in restored:
            # Tensors that were assigned meanwhile are borrowed.
            if repacked is not None and experts._owns_weights and experts._repacked is None:
                repacked.rewrite(per_expert_buffers(experts))
                experts._hold(repacked)
            experts._after_writing()


def _standard_tensors(experts: Experts) -> dict[str, torch.Tensor]:
    """Copies of those that are repacked."""
    if (repacked := experts._repacked) is None:
        return {}
    _require_placeholders(experts, repacked)
    return repacked.standard()


def _require_placeholders(experts: Experts, repacked: Repacked) -> None:
    for name, placeholder in repacked.placeholders.items():
        if experts._buffers[name] is not placeholder:
            raise MoEError(
                f"{name} was swapped without telling the experts, whose backend "
                f"{repacked.backend!r} has repacked it; use update_weights or load_state_dict"
            )
