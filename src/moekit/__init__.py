"""The Mixture-of-Experts layer of an LLM, for inference.

The names in `__all__` are the public API. Submodules are private unless the manual names them.

Each name is imported at its first use. So the command can catch Ctrl-C before torch loads, and a
server whose plug-in is switched off loads nothing of moekit but the switch.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

_MODULES = {
    "Activation": "activation",
    "Experts": "experts",
    "Format": "formats.format",
    "MoE": "layer",
    "MoEError": "errors",
    "Options": "options",
    "Parallel": "parallel.settings",
    "PeerLostError": "errors",
    "QuantizedRows": "formats.tensors",
    "QuantizedWeight": "formats.tensors",
    "Router": "router",
    "Routing": "routing",
    "explain": "explanation",
    "generate": "generation",
    "load_layer": "checkpoints.layers",
    "load_model": "checkpoints.models",
    "patch": "checkpoints.patching",
    "quantize": "formats.tensors",
    "quantize_rows": "formats.tensors",
    "record_routing": "checkpoints.replay",
    "register_with_transformers": "integrations.transformers",
    "replay_routing": "checkpoints.replay",
    "update_weights": "checkpoints.model_updates",
}

if TYPE_CHECKING:
    from moekit.activation import Activation as Activation
    from moekit.checkpoints.layers import load_layer as load_layer
    from moekit.checkpoints.model_updates import update_weights as update_weights
    from moekit.checkpoints.models import load_model as load_model
    from moekit.checkpoints.patching import patch as patch
    from moekit.checkpoints.replay import record_routing as record_routing
    from moekit.checkpoints.replay import replay_routing as replay_routing
    from moekit.errors import MoEError as MoEError
    from moekit.errors import PeerLostError as PeerLostError
    from moekit.experts import Experts as Experts
    from moekit.explanation import explain as explain
    from moekit.formats.format import Format as Format
    from moekit.formats.tensors import QuantizedRows as QuantizedRows
    from moekit.formats.tensors import QuantizedWeight as QuantizedWeight
    from moekit.formats.tensors import quantize as quantize
    from moekit.formats.tensors import quantize_rows as quantize_rows
    from moekit.generation import generate as generate
    from moekit.integrations.transformers import (
        register_with_transformers as register_with_transformers,
    )
    from moekit.layer import MoE as MoE
    from moekit.options import Options as Options
    from moekit.parallel.settings import Parallel as Parallel
    from moekit.router import Router as Router
    from moekit.routing import Routing as Routing
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name in ("backends", "formats", "parallel"):  # which the manual names
            return importlib.import_module(f"moekit.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'moekit' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"moekit.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
