"""What a checkpoint holds and what would run it, from its config and tensor headers."""

from typing import Any

import torch

from moekit.backends.selector import choose
from moekit.checkpoints.dense import dense_tensors, is_language_model, warn_of_extra_layers
from moekit.checkpoints.layers import Model, Request
from moekit.errors import dtype_name
from moekit.experts import description_of
from moekit.formats.weights import format_name

VERSION = 1  # of the summary's keys


def summarize(model: Model, request: Request, device: torch.device) -> dict[str, Any]:
    """`model` has headers only, and `request` the meta device. `device` is where it would run."""
    architecture = model.architecture
    model.tensors.check_shards(spare=True)
    warn_of_extra_layers(model)
    kinds: dict[tuple[str, ...], dict[str, Any]] = {}
    expert_bytes = other_bytes = 0
    for index in architecture.moe_layers:
        layer = model.layer(index, request)
        experts = description_of(layer.experts)
        size = sum(tensor.nbytes for tensor in layer.experts.buffers())
        expert_bytes += size
        other_bytes += sum(tensor.nbytes for tensor in layer.state_dict().values()) - size
        formats = dict.fromkeys(map(format_name, (experts.up, experts.down)))
        if (key := (*formats, str(experts.options.input_format))) not in kinds:
            choice = choose(experts, device)
            kinds[key] = {
                "layers": [],
                "format": " and ".join(formats),
                "input_format": str(experts.options.input_format),
                "backend": choice.backend.name,
                "declined": choice.declined,
            }
        kinds[key]["layers"].append(index)
    other_bytes += dense_bytes(model, request.dtype)
    return {
        "version": VERSION,
        "model": model.tensors.name,
        "family": architecture.family,
        "num_layers": architecture.num_layers,
        "moe_layers": list(architecture.moe_layers),
        "num_experts": architecture.num_experts,
        "top_k": architecture.top_k,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.intermediate_size,
        "shared_size": architecture.shared_size,
        "latent_size": architecture.latent_size,
        "activation": architecture.activation.kind,
        "gated": architecture.layout.gated,
        "scoring": architecture.rule.get(
            "scoring", "softmax" if architecture.layout.router else "host"
        ),
        "dialect": None if model.dialect is None else model.dialect.name,
        "dtype": dtype_name(request.dtype),
        "format": ", ".join(dict.fromkeys(kind["format"] for kind in kinds.values())),
        "device": str(device),
        "backend": ", ".join(dict.fromkeys(kind["backend"] for kind in kinds.values())),
        "groups": list(kinds.values()),
        "expert_bytes": expert_bytes,
        "total_bytes": expert_bytes + other_bytes,
        "stored_bytes": sum(tensor.nbytes for tensor in model.tensors.values()),
    }


def dense_bytes(model: Model, dtype: torch.dtype) -> int:
    """The language model's weights outside its MoE blocks, once loaded."""
    names = [name for name in model.other_names if is_language_model(model, name)]
    return sum(
        tensor.numel() * (dtype.itemsize if tensor.is_floating_point() else tensor.element_size())
        for _, tensor in dense_tensors(model, names, dtype)
    )
