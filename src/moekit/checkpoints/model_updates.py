"""`update_weights` for a whole model: each tensor goes to its MoE layer, or to the host."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from moekit.checkpoints.conversions import Conversions, host_tensors
from moekit.checkpoints.installed import find_layers
from moekit.checkpoints.patching import transformers_model
from moekit.checkpoints.refresh import Refresh
from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_tensor
from moekit.layer import MoE
from moekit.updates import NamedTensors, is_streamed


def update_weights(model: torch.nn.Module, named_tensors: NamedTensors) -> None:
    """Overwrite weights of a loaded or patched model in place, by transformers' names.

    An iterator is read once, and may reuse its buffers. It must give the tensors of one MoE layer
    before those of the next. What was written before a refusal stays written.
    """
    destinations = _Destinations(transformers_model(model))
    pairs: Iterable[tuple[str, torch.Tensor]]
    if isinstance(named_tensors, Mapping):
        names = sorted(named_tensors, key=lambda name: id(destinations.layer(name)))
        pairs = ((name, named_tensors[name]) for name in names)
    else:
        pairs = named_tensors
    current, is_empty = None, True
    pending: dict[str, torch.Tensor] = {}
    for name, tensor in pairs:
        is_empty = False
        require_instance(f"tensor {name}", tensor, torch.Tensor)
        if (layer := destinations.layer(name)) is None:
            destinations.copy_dense(name, tensor)
            continue
        if current is not None and layer is not current:
            current.update_weights(pending)
            pending = {}
        current = layer
        pending[name] = tensor.detach().clone() if is_streamed(named_tensors) else tensor
    if current is not None:
        current.update_weights(pending)
    if is_empty:
        warnings.warn("update_weights got no tensor, as from a used iterator", stacklevel=2)


class _Destinations:
    def __init__(self, host: Any) -> None:
        if vars(host).get("_moekit_merged_adapter"):
            raise MoEError(
                "an adapter is merged into this model's weights, and new ones would drop it; "
                "load the model without the adapter, and pass merged weights"
            )
        self._conversions = Conversions(host)
        self._held = host_tensors(host)
        # One description finds the names of all the layers that share its rules.
        self._groups: dict[int, tuple[Refresh, dict[int, MoE]]] = {}
        for layer in find_layers(host).values():
            if isinstance(refresh := layer._from_checkpoint, Refresh):
                rules = id(refresh.architecture.name_rules)
                self._groups.setdefault(rules, (refresh, {}))[1][refresh.index] = layer

    def layer(self, name: str) -> MoE | None:
        require_instance("a tensor's name", name, str)
        for refresh, layers in self._groups.values():
            if (place := refresh.architecture.locate(name)) and place[0] in layers:
                return layers[place[0]]
        return None

    def copy_dense(self, name: str, tensor: torch.Tensor) -> None:
        found = self._conversions.destination(name)
        if found is None:
            raise MoEError(f"tensor {name} is unexpected: the model has no place for it")
        if found.converter is not None and found.name != name:
            raise MoEError(
                f"tensor {name} is converted as transformers loads it; pass {found.name}"
            )
        held = self._held[found.name].detach()
        dtypes = FLOAT_DTYPES if held.dtype in FLOAT_DTYPES else (held.dtype,)
        require_tensor(f"tensor {name}", tensor, dtypes, held.shape)
        if tensor.is_meta:
            raise MoEError(f"tensor {name} is on the meta device; expected real values")
        with torch.inference_mode():  # the only mode that can write a model built in it
            held.copy_(tensor)
