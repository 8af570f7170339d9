"""Families with no row: the host keeps its router and shared expert, and gets moekit's experts.

This serves every experts module that has transformers' interface for other implementations.
"""

import copy
import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from moekit.attachments import share_hooks
from moekit.checkpoints.architecture import Architecture, BlockLayout, Stacking
from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.conversions import Conversions, ExpertNames
from moekit.checkpoints.families import dense_refusal
from moekit.checkpoints.gates import recognise
from moekit.checkpoints.hosts import one_line, skeleton
from moekit.checkpoints.projections import find_projections
from moekit.checkpoints.routed import LoadPlan, build_experts
from moekit.checkpoints.stored import Modules
from moekit.errors import MoEError
from moekit.experts import plain_dtype
from moekit.layer import MoE
from moekit.options import Options
from moekit.router import Router
from moekit.routing import Routing

_WEIGHT_NAME = re.compile(r"(?:gate_up|up|down)_proj")
# The check's experts are few and narrow, so that it costs nothing beside loading the real ones.
_CHECKED_EXPERTS, _CHECKED_WIDTH, _CHECKED_ROWS = 2, 8, 6


class HostedExperts(torch.nn.Module):
    """A layer that is called as the host's experts module was, with the host's routing."""

    def __init__(self, layer: MoE, host: Any) -> None:
        super().__init__()
        self.layer, self.num_experts = layer, layer.router.num_experts
        drop_weights(host)
        for name, child in host.named_children():
            if name != "moekit":  # what `experts_implementation` had borrowed
                self.add_module(name, child)
        if getattr(host, "has_post_expert_norm", False):
            layer.route_transform = host._apply_post_expert_norm
        share_hooks(host, self)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        # They differ under autocast, or where a loader left the experts in a dtype of their own.
        x = hidden_states.to(plain_dtype(self.layer.experts) or hidden_states.dtype)
        return self.layer(x, routing=Routing(top_k_index, top_k_weights)).to(hidden_states.dtype)


def is_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def expert_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """An experts module's weights, with their biases and scales."""
    return {name: one for name, one in module.state_dict().items() if _WEIGHT_NAME.match(name)}


def usual_top_k(module: Any) -> int:
    """For warm-ups and reports only: each call's ids say how many experts its tokens have."""
    keys = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "top_k")
    counts = (getattr(module.config, key, None) for key in keys)
    return next((count for count in counts if isinstance(count, int)), 1)


def drop_weights(module: torch.nn.Module) -> None:
    """Empty tensors stay in their place, for transformers' initializers to find."""
    for name in expert_weights(module):
        delattr(module, name)
        module.register_buffer(name, torch.empty(0, 0, 0), persistent=False)
    if hasattr(module, "moekit"):
        del module.moekit


def find_experts(model: Any) -> dict[int, str]:
    """The language model's experts modules, by layer."""
    paths = [path for path, module in model.named_modules() if is_experts(module)]
    language = type(model.config.get_text_config())
    own = [path for path in paths if type(model.get_submodule(path).config) is language]
    if (numbered := by_layer(own or paths)) is None:
        raise MoEError(
            f"{type(model).__name__} has several groups of experts to a layer, which moekit "
            "cannot load; load it with from_pretrained, and patch it"
        )
    return numbered


def by_layer(paths: list[str]) -> dict[int, str] | None:
    """By the last number in each path, or None if those do not tell the paths apart."""
    numbers = [re.findall(r"\b\d+\b", path)[-1:] for path in paths]
    numbered = {int(one[0]): path for one, path in zip(numbers, paths, strict=True) if one}
    return numbered if len(numbered) == len(paths) else None


def no_experts(model: torch.nn.Module, config: JsonConfig) -> MoEError:
    """The refusal of a model in which no module has the interface."""
    for module in model.modules():
        if re.search(r"Experts$|Mo[Ee]$", name := type(module).__name__):
            return MoEError(
                f"{config.origin} describes a {config.text('model_type')} model, whose {name} "
                "lacks transformers' interface for experts; moekit has no row for that family"
            )
    return dense_refusal(config)


def describe_checkpoint(stored: JsonConfig) -> Architecture:
    host = skeleton(stored)
    if not (paths := find_experts(host)):
        raise no_experts(host, stored)
    layers = describe_modules(
        host, {index: host.get_submodule(paths[index]) for index in paths}, paths
    )
    first = next(iter(layers.values()))
    for index, one in layers.items():
        found, expected = (
            (each.layout, each.num_experts, each.shape("up")) for each in (one, first)
        )
        if found != expected:
            raise MoEError(
                f"{stored.origin}: layer {index}'s experts differ in size from the first MoE "
                "layer's, which moekit cannot load; load it with from_pretrained, and patch it"
            )
    activations = {index: one.activation for index, one in layers.items()}
    return dataclasses.replace(first, moe_layers=tuple(paths), routed_activations=activations)


def describe_modules(
    host: Any, modules: Mapping[int, Any], paths: Mapping[int, str]
) -> dict[int, Architecture]:
    """Each module's own description, checked against its own forward."""
    conversions, described = Conversions(host), {}
    for index, module in modules.items():
        try:
            described[index] = _describe(host, module, index)
            _require_same_output(module, described[index])
        except Exception as error:  # the module's own code runs here, and may raise anything
            raise MoEError(
                f"moekit cannot run {paths[index]}, the {type(module).__name__} of this "
                f"{host.config.model_type} model: {one_line(error)}"
            ) from error
    stacking = {
        index: Stacking(one.layout.transposed, one.layout.interleaved)
        for index, one in described.items()
    }
    names = ExpertNames(conversions, paths, stacking)
    numbered = any(names.locate(f"{path}.0.w2.weight") for path in list(paths.values())[:1])
    return {
        index: dataclasses.replace(
            one, name_rules=names, layout=dataclasses.replace(one.layout, numbered=numbered)
        )
        for index, one in described.items()
    }


def _describe(host: Any, module: Any, index: int) -> Architecture:
    first = module.gate_up_proj if module.has_gate else module.up_proj
    # Only the output axes are read, since packing can shorten the input axes.
    axis = 2 if module.is_transposed else 1
    width = first.shape[axis] // (2 if module.has_gate else 1)
    function = module._apply_gate if module.has_gate else module.act_fn
    with torch.no_grad():
        gate = recognise(function, width, torch.device("cpu"), gated=module.has_gate)
    layout = BlockLayout(
        blocks=(),
        router=(),
        biases=module.has_bias,
        gated=module.has_gate,
        stacked_gate_up=("experts.gate_up_proj" if module.has_gate else "experts.up_proj",),
        transposed=module.is_transposed,
        interleaved=gate.interleaved,
        call=None,
    )
    return Architecture(
        family=host.config.model_type,
        layout=layout,
        num_layers=getattr(module.config, "num_hidden_layers", index + 1),
        moe_layers=(index,),
        num_experts=len(first),
        top_k=min(usual_top_k(module), len(first)),
        activation=gate.activation,
        hidden_size=module.down_proj.shape[axis],
        intermediate_size=width,
    )


@torch.no_grad()
def _require_same_output(module: Any, architecture: Architecture) -> None:
    """Run a copy of the module and moekit on the same random weights, rows and routing."""
    if module.down_proj.element_size() == 1:  # its forward is a quantizer's, and needs a GPU
        return
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=cpu)

    small = dataclasses.replace(
        architecture, num_experts=_CHECKED_EXPERTS, intermediate_size=_CHECKED_WIDTH
    )
    layout, hidden = small.layout, small.hidden_size
    first = layout.stacked_gate_up[0].removeprefix("experts.")
    shapes = {
        first: ((1 + layout.gated) * _CHECKED_WIDTH, hidden),
        "down_proj": (hidden, _CHECKED_WIDTH),
    }
    weights = {}
    for name, (rows, columns) in shapes.items():
        weight = random(_CHECKED_EXPERTS, rows, columns) / columns**0.5
        weights[name] = weight.mT if layout.transposed else weight
        if layout.biases:
            weights[f"{name}_bias"] = random(_CHECKED_EXPERTS, rows)
    replacements: dict[int, Any] = {id(module.config): module.config}
    for name, tensor in module.state_dict(keep_vars=True).items():
        replacements[id(tensor)] = weights[name] if name in weights else random(*tensor.shape)
    twin = copy.deepcopy(module, replacements)

    block = Modules(weights, ((name, f"experts.{name}") for name in weights), "")
    options = Options(backend="reference")
    plan = LoadPlan(dict.fromkeys(layout.projections), torch.float32, options, static=False)
    experts = build_experts(find_projections(block, small, None), small, plan, cpu, borrow=True)
    transform = twin._apply_post_expert_norm if getattr(twin, "has_post_expert_norm", 0) else None
    layer = MoE(Router(_CHECKED_EXPERTS, 1), experts, route_transform=transform)
    # The last rows are large enough to reach any clamp.
    x = random(_CHECKED_ROWS, hidden) * torch.logspace(0, 1.5, _CHECKED_ROWS, device=cpu)[:, None]
    ids, shares = random(_CHECKED_ROWS, _CHECKED_EXPERTS).argsort(1), random(_CHECKED_ROWS, 2)
    with torch.autocast("cpu", enabled=False):
        expected = inspect.unwrap(type(module).forward)(twin, x, ids, shares)
        found = layer(x, routing=Routing(ids, shares))
    error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not error < 1e-3:
        raise MoEError(f"its forward differs from moekit's experts, by a relative {error:.2g}")
