"""The experts module: it owns the weights, checks each call and hands it to a backend."""

from collections.abc import Callable
from typing import Any, Self

import torch

from moekit.activation import Activation, resolve_activation
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.selector import require_known
from moekit.backends.tracing import TracedBackend, build_backend
from moekit.backends.validation import check_description
from moekit.errors import (
    FLOAT_DTYPES,
    ID_DTYPES,
    MoEError,
    dtype_name,
    require_instance,
    require_shape,
    require_tensor,
)
from moekit.formats.codec import Parts
from moekit.formats.tensors import (
    QuantizedRows,
    QuantizedWeight,
    parts_of,
    static_scale,
    weight_from_parts,
)
from moekit.formats.weights import Weight, format_name, format_of
from moekit.inference import InferenceModule, without_backward
from moekit.options import Options
from moekit.routing import Routing, Scores, require_usual_ids

PROJECTIONS = ("gate", "up", "down")
# A projection's buffers are "<projection>_<suffix>", in the order of `Parts`.
_SUFFIXES = ("weight", "scale", "global_scale", "zero_point")
_STATIC_SCALES = ("input_scale", "down_input_scale")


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
        tensors = {name: getattr(layer, name) for name in _STATIC_SCALES}
        for name in PROJECTIONS:
            weight = getattr(layer, name)
            parts = parts_of(weight) if isinstance(weight, QuantizedWeight) else (weight,)
            tensors |= {
                f"{name}_{suffix}": part for suffix, part in zip(_SUFFIXES, parts, strict=False)
            }
            tensors[f"{name}_bias"] = getattr(layer, f"{name}_bias")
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

    def _route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        """`forward` from logits, for callers that do not need the routing."""
        backend = backend_of(self)
        self._check_rows(x, scores.logits, "logits", backend.description)
        if not x.shape[0]:
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        return without_backward(lambda: backend.route_and_run(x, scores), x, scores.logits)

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
        require_shape("x", x.shape, ("tokens", self._sizes[1]))
        if per_token.shape[0] != x.shape[0]:
            raise MoEError(f"{name} is for {len(per_token)} tokens; x has {x.shape[0]}")
        device = layer.device
        for label, found in (("x", x.device), (name, per_token.device)):
            if found != device:
                raise MoEError(f"{label} is on {found}; expected the weights' device, {device}")
        for weight in (layer.up, layer.down):
            if isinstance(weight, torch.Tensor) and weight.dtype != x.dtype:
                raise MoEError(
                    f"x has dtype {dtype_name(x.dtype)}; expected the weights' dtype, "
                    f"{dtype_name(weight.dtype)}"
                )

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop("_chosen", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_chosen", None)
        state.pop("_addresses", None)
        return state

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.__dict__.pop("_chosen", None)
        return super()._apply(fn, recurse)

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
        for name in _STATIC_SCALES:
            if name in incoming:
                static_scale(prefix + name, incoming[name], device)
        # Plain weights and biases have no invalid values, so only their shapes take part.
        layer = description_of(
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
        self._check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        layer = description_of(self)
        return (
            f"{layer.local_experts} x {self.hidden_size} x {self.intermediate_size}, "
            f"{format_name(layer.up)}, {self.activation.kind}"
        )


def description_of(
    experts: Experts, replacements: dict[str, torch.Tensor] | None = None
) -> Description:
    """The layer as its buffers hold it now, or would with some of them replaced."""
    buffers: dict[str, Any] = experts._buffers | (replacements or {})
    weights: dict[str, Any] = {}
    for name in PROJECTIONS:
        weights[name] = buffers[f"{name}_weight"]
        if weights[name] is not None and (format := experts._formats[name]) is not None:
            parts = Parts(*(buffers[f"{name}_{suffix}"] for suffix in _SUFFIXES))
            columns = experts.intermediate_size if name == "down" else experts.hidden_size
            weights[name] = weight_from_parts(format, parts, columns)
    others = (*(f"{name}_bias" for name in PROJECTIONS), *_STATIC_SCALES, "expert_map")
    return Description(
        **weights,
        **{name: buffers[name] for name in others},
        activation=experts.activation,
        weight_on_input=experts.weight_on_input,
        options=experts.options,
    )


def backend_of(experts: Experts) -> Backend:
    """Chosen on first use, and again after anything that it was chosen for changes."""
    if torch.compiler.is_compiling():
        return TracedBackend(description_of(experts))
    cache = experts.__dict__
    backend: Backend | None = cache.get("_chosen")
    # Offloading hooks and torch.func swap tensors without telling the module.
    addresses = [held.data_ptr() for held in experts._buffers.values() if held is not None]
    if addresses != cache.get("_addresses"):
        backend = cache["_chosen"] = None
        cache["_addresses"] = addresses
    if backend is None:
        layer = description_of(experts)
        if layer.device.type == "meta":
            raise MoEError("the experts' weights are on the meta device; expected real ones")
        backend = cache["_chosen"] = build_backend(layer)
    return backend
