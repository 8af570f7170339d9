"""The Mixture-of-Experts layer of an LLM, for inference.

The names in `__all__` are the public API. Submodules are private unless the manual names them.
"""

from moekit.activation import Activation
from moekit.checkpoints.layers import load_layer
from moekit.checkpoints.models import load_model
from moekit.checkpoints.patching import patch
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.explanation import explain
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows, QuantizedWeight, quantize, quantize_rows
from moekit.integrations.transformers import register_with_transformers
from moekit.layer import MoE
from moekit.options import Options
from moekit.parallel.settings import Parallel
from moekit.router import Router
from moekit.routing import Routing

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "Experts",
    "Format",
    "MoE",
    "MoEError",
    "Options",
    "Parallel",
    "QuantizedRows",
    "QuantizedWeight",
    "Router",
    "Routing",
    "explain",
    "load_layer",
    "load_model",
    "patch",
    "quantize",
    "quantize_rows",
    "register_with_transformers",
]
