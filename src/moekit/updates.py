"""Overwriting a live module's tensors in place, all of them or none."""

import torch

from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_tensor
from moekit.experts import Experts
from moekit.router import Router


@torch.no_grad()
def copy_state(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    """Copy some of `module.state_dict()`'s entries in, once every one has passed its checks."""
    held = module.state_dict()
    for name, tensor in state.items():
        if name not in held:
            raise MoEError(f"tensor {name} is not in this layer, which has {', '.join(held)}")
        dtype = held[name].dtype
        alike = next((kind for kind in (FLOAT_DTYPES, ID_DTYPES) if dtype in kind), (dtype,))
        require_tensor(name, tensor, alike, held[name].shape)
        if tensor.is_meta:
            raise MoEError(f"tensor {name} is on the meta device; expected real values")
    for prefix, child in module.named_modules():
        if isinstance(child, Experts | Router):
            child._check_state(state, f"{prefix}." if prefix else "")
    for name, tensor in state.items():
        held[name].copy_(tensor)
