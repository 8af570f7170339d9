"""LoRA on routed experts: merged into plain weights, and run beside packed ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from moekit.activation import activate
from moekit.backends.interface import Rows
from moekit.checkpoints.architecture import BlockLayout
from moekit.errors import MoEError, require_instance
from moekit.experts import Experts, description_of
from moekit.formats.gate_up import gate_up_rows
from moekit.formats.weights import as_float, select_experts
from moekit.inference import without_autocast, without_backward
from moekit.options import Options
from moekit.parallel.share import Share
from moekit.routing import Routing, find_holes


class Factors(NamedTuple):
    """A weight changes by `b @ a`. For experts, each has a leading axis of experts."""

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank], with the adapter's scale


ExpertFactors = Mapping[str, Factors]  # by projection


class LoraExperts(Experts):
    """Packed experts with an adapter, which packing again would round away.

    The adapter acts before the activation, where the kernels take no input. So this runs in plain
    PyTorch, on one unpacked matrix at a time, and reads the routing on the host.
    """

    _instead_of_backend = "plain PyTorch, an expert at a time, for a LoRA adapter on packed weights"

    def __init__(self, factors: ExpertFactors, **arguments: Any) -> None:
        super().__init__(**arguments)
        usual = dataclasses.replace(self.options, input_format="auto", check_ids=False)
        if usual != Options() or self.options.input_format not in ("auto", "none"):
            raise MoEError(
                f"options is {self.options}; an adapter on packed experts runs on no backend, "
                "and needs the default options"
            )
        for name, (a, b) in factors.items():
            self.register_buffer(f"{name}_lora_a", a)
            self.register_buffer(f"{name}_lora_b", b)

    def forward(self, x: Rows, routing: Routing) -> torch.Tensor:
        routes = self.routes(x, routing).float()
        if not self.weight_on_input:
            holes = find_holes(routing.ids, self.num_experts)
            routes = routes * routing.weights.masked_fill(holes, 0)[..., None]
        return routes.sum(1).to(x.dtype)

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        self._checked_backend(x, routing)
        require_instance("x", x, torch.Tensor)
        assert isinstance(x, torch.Tensor)
        # As a decorator, `disable` would import the compiler for everyone who loads a checkpoint.
        loop = torch.compiler.disable(self._loop) if torch.compiler.is_compiling() else self._loop
        with without_autocast(x.device):
            return without_backward(lambda: loop(x, routing), x, routing.weights)

    def _loop(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        layer, ids = description_of(self), routing.ids

        def project(name: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
            weight = as_float(select_experts(getattr(layer, name), expert))
            bias, a, b = (
                self._buffers.get(f"{name}_{one}") for one in ("bias", "lora_a", "lora_b")
            )
            output = functional.linear(rows, weight, None if bias is None else bias[expert].float())
            if a is None or b is None:
                return output
            return output + functional.linear(functional.linear(rows, a[expert]), b[expert])

        routes = x.new_zeros(*ids.shape, self.hidden_size)
        for expert in ids[~find_holes(ids, self.num_experts)].unique().tolist():
            chosen = torch.where(ids == expert)
            rows = x[chosen[0]].float()
            if self.weight_on_input:
                rows = rows * routing.weights[chosen][:, None]
            gate = None if layer.gate is None else project("gate", expert, rows)
            hidden = activate(self.activation, gate, project("up", expert, rows))
            routes[chosen] = project("down", expert, hidden).to(x.dtype)
        return routes


def adapted_experts(
    arguments: dict[str, Any], factors: ExpertFactors, share: Share | None
) -> Experts:
    """`Experts(**arguments)` with the adapter. `arguments` holds only `share` of the weights."""
    device = arguments["down"].device
    factors = {name: Factors(*(one.to(device) for one in factors[name])) for name in factors}
    if not all(isinstance(arguments[name], torch.Tensor) for name in ("up", "down")):
        return LoraExperts(factors, **arguments)
    merged: dict[str, Any] = {}
    for name, (a, b) in factors.items():
        if share is not None:
            a, b, span = a[list(share.experts)], b[list(share.experts)], share.intermediate
            a, b = (a[..., span], b) if name == "down" else (a, b[:, span])
        weight = arguments[name]
        merged[name] = torch.empty_like(weight, memory_format=torch.contiguous_format)
        for expert in range(0 if weight.is_meta else len(weight)):
            merged[name][expert] = torch.addmm(weight[expert].float(), b[expert], a[expert])
    return Experts(**arguments | merged)


def unstack_factors(
    parameter: str, stacked: Factors, module: Any, layout: BlockLayout
) -> dict[str, Factors]:
    """PEFT's two matrices for a whole `[experts, ...]` parameter of `module`, by projection."""
    experts, *shape = getattr(module, parameter).shape
    rank = len(stacked.a) // experts
    # PEFT takes the last two axes for [out, in], unless the module says that they are not.
    says_transposed = getattr(module, "is_transposed", False)
    rows, columns = reversed(shape) if says_transposed else shape
    expected = [[experts * rank, columns], [rows, experts * rank]]
    if (found := [list(one.shape) for one in stacked]) != expected:
        raise MoEError(f"the adapter's matrices for {parameter} are {found}; expected {expected}")
    a = stacked.a.view(experts, rank, columns)
    b = stacked.b.view(rows, rank, experts).permute(2, 0, 1)
    if layout.transposed and not says_transposed:
        a, b = b.mT, a.mT
    if parameter != "gate_up_proj":
        return {parameter.removesuffix("_proj"): Factors(a, b)}
    gate, up = gate_up_rows(b.shape[1] // 2, interleaved=layout.interleaved)
    return {"gate": Factors(a, b[:, gate]), "up": Factors(a, b[:, up])}
