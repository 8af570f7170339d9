"""The memory that generating from a checkpoint takes, from its config and tensor headers."""

import dataclasses

import torch

from moekit.backends.selector import choose
from moekit.caching.budget import Footprint
from moekit.checkpoints.families import text_config
from moekit.checkpoints.layers import Model, Request
from moekit.checkpoints.summary import dense_bytes
from moekit.experts import description_of


def footprint_of(model: Model, request: Request, prompt: int, length: int) -> Footprint:
    """For `length` tokens, of which `prompt` come at once. `model` has headers only."""
    architecture = model.architecture
    outline = dataclasses.replace(request, device=torch.device("meta"))
    layer_bytes, other_bytes = [], dense_bytes(model, request.dtype)
    for index in architecture.moe_layers:
        layer = model.layer(index, outline)
        layer_bytes.append(sum(tensor.nbytes for tensor in layer.experts.buffers()))
        other_bytes += sum(one.nbytes for one in layer.state_dict().values()) - layer_bytes[-1]
    experts = description_of(layer.experts)
    backend = choose(experts, request.device).backend(experts)
    cached, expanded = _attention_values(model)
    # The cache of every layer, one layer's keys and values for each query head, and its mask.
    attention = length * (architecture.num_layers * cached + expanded + 2 * prompt)
    # The hidden states that a decoder layer has alive at once, in fp32.
    activations = 8 * 4 * prompt * architecture.hidden_size
    other_bytes += attention * request.dtype.itemsize + activations
    return Footprint(
        experts=architecture.num_experts,
        top_k=architecture.top_k,
        layer_bytes=tuple(layer_bytes),
        other_bytes=other_bytes + backend.workspace_bytes(prompt, architecture.top_k),
    )


def _attention_values(model: Model) -> tuple[int, int]:
    """A token's keys and values in one layer: as cached, and repeated for every query head.

    It takes every layer for full attention, which no other kind exceeds on a long text.
    """
    config = text_config(model.tensors.config)

    def size(name: str, default: int) -> int:
        return value if isinstance(value := config.get(name), int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    head = size("head_dim", model.architecture.hidden_size // heads)
    key = size("qk_nope_head_dim", 0) + size("qk_rope_head_dim", 0)
    both = max(head, key) + size("v_head_dim", head)
    return size("num_key_value_heads", heads) * both, heads * both
