"""Random calls on a layer's own weights, beside the reference's result for a few of their rows.

A caller's first rows will not do: a warm-up's are zeros, and its routes are holes.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from moekit.activation import activate
from moekit.backends.chunks import slice_rows
from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.first_use.verdicts import Comparison
from moekit.backends.interface import Backend, Description, Rows, in_own_layout
from moekit.backends.reference import ReferenceBackend
from moekit.backends.tolerances import error_bound
from moekit.formats.tensors import QuantizedRows, has_tensor_scale, quantize_rows
from moekit.formats.weights import as_float, format_of, usual_dtype
from moekit.routing import Routing, Rule, Scores, route, routes_shape, slab_routing

_COMPARED_ROWS = 8
_BACKEND_TOKENS = (1, 200)
_SLAB_CAPACITY = 8
# Real weights have outliers, and one row is noisier than a batch. A fault is off by far more.
_SLACK = 2
_LEAST_BOUND = 2e-2  # the reference itself may multiply in TF32


def kind_of(layer: Description) -> Hashable:
    """All but the values: layers of one kind run the same code."""
    weights = (layer.up, layer.down)
    tensors = (*layer.per_expert_tensors().values(), layer.expert_map, layer.down_input_scale)
    layouts = [None if one is None else (one.shape, one.stride(), one.dtype) for one in tensors]
    rules = (layer.activation, layer.weight_on_input, layer.options, layer.input_scale is None)
    return *map(format_of, weights), *layouts, *rules


def compare_backend(backend: type[Backend], layer: Description) -> Iterator[Comparison]:
    built, dtype = backend(in_own_layout(backend, layer)[0]), usual_dtype(layer.up, layer.down)
    for tokens in _BACKEND_TOKENS:
        x = torch.empty(tokens, layer.hidden_size, dtype=dtype, device="meta")
        ids = torch.empty(tokens, min(2, layer.global_experts), dtype=torch.int32, device="meta")
        yield compare_call(layer, built.run, x, Routing(ids, ids.float()), summed=True)
        yield compare_call(layer, built.routes, x, Routing(ids, ids.float()), summed=False)
    rule = Rule(layer.global_experts, ids.shape[1], "sigmoid", True, 1.0, None, "top2")
    logits = torch.empty(len(x), layer.global_experts, device="meta")
    yield compare_call(layer, built.route_and_run, x, Scores(rule, logits, None, None), summed=True)
    # A backend may have another kernel for the slabs that a transport gives.
    counts = _SLAB_CAPACITY - torch.arange(layer.global_experts, device=layer.device).int() % 3
    slabs = slab_routing(counts, _SLAB_CAPACITY, _SLAB_CAPACITY * layer.global_experts)
    x = x.new_empty(len(slabs.ids), layer.hidden_size)
    yield compare_call(layer, built.run, x, slabs, summed=True, as_given=True)


def compare_call(
    layer: Description,
    run: Callable[[Rows, Any], torch.Tensor],
    x: Rows,
    choice: Routing | Scores,
    *,
    summed: bool,
    as_given: bool = False,
) -> Comparison:
    """`run` on a call with the sizes and types of `x` and `choice`, and so with their kernels.

    With `as_given`, `choice` also keeps its values.
    """
    draw = _Draws(layer.device)
    x, choice = draw.rows_like(x), choice if as_given else draw.choice_like(choice, layer)
    step = -(-x.shape[0] // _COMPARED_ROWS)
    span = slice(None, None, step | 1 if as_given else step)  # odd, to meet slabs at other rows
    found = run(x, choice)[span]
    routing = route(choice) if isinstance(choice, Scores) else choice
    few = slice_rows(x, span), Routing(routing.ids[span], routing.weights[span])

    def reference(layer: Description) -> torch.Tensor:
        backend = ReferenceBackend(layer)
        return backend.run(*few) if summed else backend.routes(*few)

    expected, bound = reference(layer), max(_LEAST_BOUND, _SLACK * error_bound(layer, x.dtype))
    # A scale that rows share was calibrated on other rows, or found from more of them.
    named = layer.named_input_format
    is_static = layer.options.input_format == "auto" and layer.down_input_scale is not None
    if is_static or (named is not None and has_tensor_scale(named)):
        other = reference(with_input_format(layer, "fp8-tensor" if is_static else "none"))
        bound += _SLACK * ((other - expected).float().norm() / expected.float().norm()).item()
    return Comparison(found, expected, bound)


def with_input_format(layer: Description, name: str) -> Description:
    return dataclasses.replace(layer, options=dataclasses.replace(layer.options, input_format=name))


def compare_dense(
    fused: FusedDense, router: DenseProjection | None, shared: SharedWeights | None, x: torch.Tensor
) -> Iterator[Comparison]:
    """`x` gives only a dtype and a width."""
    x = _Draws(x.device).normal(2, x.shape[1]).to(x.dtype)

    def project(projection: DenseProjection, rows: torch.Tensor) -> torch.Tensor:
        products = rows.float() @ as_float(projection.weight).T
        return products if projection.bias is None else products + projection.bias

    logits, started = fused.before(x)
    if router is not None and logits is not None:
        yield Comparison(logits, project(router, x), _LEAST_BOUND)
    if shared is not None:
        gate = None if shared.gate is None else project(shared.gate, x)
        expected = project(shared.down, activate(shared.activation, gate, project(shared.up, x)))
        if shared.output_gate is not None:
            expected *= project(shared.output_gate, x).sigmoid()
        routed = expected.to(x.dtype, copy=True)  # of a size that does not hide the sum's error
        fused.after(started, routed)
        yield Comparison(routed, 2 * expected, _LEAST_BOUND)


class _Draws:
    """From a generator of their own, which leaves the caller's random numbers as they were."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self._device, generator=self._generator)

    def rows_like(self, x: Rows) -> Rows:
        rows = self.normal(*x.shape).to(x.dtype)
        return quantize_rows(rows, x.format) if isinstance(x, QuantizedRows) else rows

    def choice_like(self, choice: Routing | Scores, layer: Description) -> Routing | Scores:
        """It favours the experts that `layer` holds."""
        is_held = layer.local_ids(torch.arange(layer.global_experts, device=self._device)) >= 0
        tokens, top_k = routes_shape(choice)
        logits = self.normal(tokens, layer.global_experts) - 8 * ~is_held
        ids = logits.argsort(1, descending=True)[:, torch.arange(top_k) % layer.global_experts]
        if isinstance(choice, Scores):
            table = None if choice.ids is None else ids.to(choice.ids.dtype)
            return choice._replace(logits=logits.to(choice.logits.dtype), ids=table)
        weights = self.normal(tokens, top_k).sigmoid()
        return Routing(ids.to(choice.ids.dtype), weights.to(choice.weights.dtype))
