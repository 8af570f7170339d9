"""Finding moekit's layers in a whole model."""

import torch

from moekit.errors import MoEError, require_instance
from moekit.layer import MoE


def find_layers(model: torch.nn.Module) -> dict[str, MoE]:
    """By path, in the order of the model's layers."""
    require_instance("model", model, torch.nn.Module)
    layers = {path: module for path, module in model.named_modules() if isinstance(module, MoE)}
    if not layers:
        raise MoEError(f"this {type(model).__name__} has no moekit layer; patch it first")
    return layers
