"""Overwriting a live module's tensors in place, all of them or none."""

import copy
import warnings
from collections.abc import Iterable, Mapping

import torch

from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_tensor
from moekit.experts import Experts, standard_layout
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.quantized_linear import QuantizedLinear
from moekit.router import Router

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


def is_streamed(named_tensors: NamedTensors) -> bool:
    """Whether it may make each tensor on demand, and so reuse one buffer. A lazy mapping may."""
    return not isinstance(named_tensors, dict | type({}.items()) | list | tuple)


def collect(named_tensors: NamedTensors) -> dict[str, torch.Tensor]:
    """All of an update. A stream's tensors are copied."""
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if is_streamed(named_tensors):
        tensors = {
            name: one.detach().clone() if isinstance(one, torch.Tensor) else copy.deepcopy(one)
            for name, one in pairs
        }
    else:
        tensors = dict(pairs)
    if not tensors:
        warnings.warn("update_weights got no tensor, as from a used iterator", stacklevel=3)
    if names := _sharing_memory(tensors):
        warnings.warn(
            f"update_weights got one tensor's memory as both {names[0]} and {names[1]}. If they "
            "came from an iterator that reuses its buffer, pass the iterator itself",
            stacklevel=3,
        )
    return tensors


def _sharing_memory(tensors: Mapping[str, torch.Tensor]) -> tuple[str, str] | None:
    """Two matrices that start at one address. Experts often have a scalar or a vector in common."""
    owners: dict[int, str] = {}
    for name, one in tensors.items():
        is_dense = isinstance(one, torch.Tensor) and one.layout == torch.strided
        if is_dense and one.squeeze().dim() > 1 and one.data_ptr():
            if (first := owners.setdefault(one.data_ptr(), name)) != name:
                return first, name
    return None


def copy_state(module: torch.nn.Module, state: Mapping[str, Weight]) -> None:
    """Copy some of `module.state_dict()`'s entries in, once every one has passed its checks."""
    with standard_layout(module):
        _copy_state(module, _as_held(module, state))


def _as_held(module: torch.nn.Module, state: Mapping[str, Weight]) -> dict[str, torch.Tensor]:
    """Dense weights in the formats that `module` holds them in."""
    children = dict(module.named_modules())
    entries: dict[str, torch.Tensor] = {}
    for name, given in state.items():
        path, _, part = str(name).rpartition(".")
        is_whole = isinstance(given, QuantizedWeight) or getattr(given, "dtype", 0) in FLOAT_DTYPES
        if (
            isinstance(child := children.get(path), QuantizedLinear)
            and part == "weight"
            and is_whole
        ):
            entries |= child.as_entries(given, f"{path}.")
        else:
            entries[name] = given.dequantize() if isinstance(given, QuantizedWeight) else given
    return entries


def _copy_state(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    held = module.state_dict()
    for name, tensor in state.items():
        if name not in held:
            raise MoEError(f"tensor {name} is not in this layer, which has {', '.join(held)}")
        dtype = held[name].dtype
        alike = next((kind for kind in (FLOAT_DTYPES, ID_DTYPES) if dtype in kind), (dtype,))
        require_tensor(name, tensor, alike, held[name].shape)
        if tensor.is_meta or held[name].is_meta:
            raise MoEError(f"tensor {name} is on the meta device; expected real values")
        if _is_broadcast(held[name]):
            raise MoEError(f"the layer's {name} is a broadcast view; expected memory to write to")
    for prefix, child in module.named_modules():
        if isinstance(child, Experts | Router | QuantizedLinear):
            child._check_state(state, f"{prefix}." if prefix else "")
    # A source that is a view of the layer, as in a swap, would be overwritten before it is read.
    written = {_storage(held[name]) for name in state}
    sources = {
        name: tensor.clone() if _storage(tensor) in written else tensor
        for name, tensor in state.items()
    }
    with torch.inference_mode():  # the only mode that can write a layer built in it
        for name, tensor in sources.items():
            held[name].copy_(tensor)


def _is_broadcast(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not tensor.stride(axis) for axis, size in enumerate(tensor.shape))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
