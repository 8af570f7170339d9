"""Every backend as one operator, for `torch.compile`, which could not trace their Python.

The operator takes the layer's tensors and a string that says the rest. So the graph sees what it
depends on, and layers that are alike share one compiled graph.
"""

import ast
import dataclasses
import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from moekit.activation import Activation
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.selector import choose
from moekit.backends.validation import check_structure
from moekit.errors import dtype_name
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows, QuantizedWeight
from moekit.options import Options
from moekit.routing import Routing, Rule, Scores

_DATACLASSES = (Activation, Description, Options, QuantizedRows, QuantizedWeight, Routing, Rule)
_RECORDS: dict[str, Any] = {
    record.__name__: record for record in (*_DATACLASSES, Format, Scores, dict)
}
# For a layer's first tensor, and for as long as that lives: {outline: (addresses, backend)}.
_BACKENDS = WeakIdKeyDictionary()


class TracedBackend(Backend):
    """Stands in during tracing for the backend that the selector chooses when the graph runs."""

    name = "traced"

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        return None

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._call("run", x, routing, [*x.shape])

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._call("routes", x, routing, [*routing.ids.shape, x.shape[1]])

    def route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        return self._call("route_and_run", x, scores, [*x.shape])

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        return build_backend(self.description).workspace_bytes(tokens, top_k)

    def _call(
        self, method: str, x: Rows, choice: Routing | Scores, shape: list[int]
    ) -> torch.Tensor:
        weights: list[torch.Tensor] = []
        inputs: list[torch.Tensor] = []
        layer = _outline(self.description, weights)
        call = f"({method!r}, {_outline(x, inputs)}, {_outline(choice, inputs)})"
        return _experts(layer, weights, call, inputs, shape, x.dtype)


def build_backend(layer: Description) -> Backend:
    check_structure(layer)
    return choose(layer, layer.device).backend(layer)


@torch.library.custom_op("moekit::experts", mutates_args=())
def _experts(
    layer: str,
    weights: list[torch.Tensor],
    call: str,
    inputs: list[torch.Tensor],
    shape: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    built = _BACKENDS.setdefault(weights[0], {})
    addresses = [weight.data_ptr() for weight in weights]
    if layer not in built or built[layer][0] != addresses:
        # From aliases, or the entry would keep its own key alive.
        aliases = [weight.detach() for weight in weights]
        built[layer] = addresses, build_backend(_restore(_parse(layer), aliases))
    method, x, choice = _parse(call)
    run = getattr(built[layer][1], method)
    return run(_restore(x, inputs), _restore(choice, inputs)).contiguous()


@_experts.register_fake
def _(
    layer: str,
    weights: list[torch.Tensor],
    call: str,
    inputs: list[torch.Tensor],
    shape: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return inputs[0].new_empty(shape, dtype=dtype)


def _outline(value: Any, tensors: list[torch.Tensor]) -> str:
    """`value` as a Python literal, `[kind, content]` unless it is one. Tensors go to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return f"['tensor', {len(tensors) - 1}]"
    if isinstance(value, torch.dtype):
        return f"['dtype', {dtype_name(value)!r}]"
    if isinstance(value, int | float) and not isinstance(value, bool):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # a slow import

        # With dynamic=True, even a module's numbers are traced as symbols.
        return repr(guard_scalar(value))
    if isinstance(value, dict):
        arguments = value
    elif isinstance(value, Format):
        arguments = value._arguments()
    elif isinstance(value, Scores):
        arguments = dict(zip(Scores._fields, value, strict=True))
    elif isinstance(value, _DATACLASSES):  # torch 2.11 cannot trace `is_dataclass`
        arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return repr(value)
    content = ", ".join([f"{name!r}: {_outline(one, tensors)}" for name, one in arguments.items()])
    return f"[{type(value).__name__!r}, {{{content}}}]"


_parse = functools.lru_cache(1024)(ast.literal_eval)


def _restore(outline: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, content = outline
    if kind == "tensor":
        return tensors[content]
    if kind == "dtype":
        return getattr(torch, content)
    return _RECORDS[kind](**{name: _restore(one, tensors) for name, one in content.items()})
