import re
import subprocess
import sys
from pathlib import Path

import moekit

# Later releases may add to this, and never take from it.
PROMISED = {
    *("Activation", "Experts", "Format", "MoE", "MoEError", "Options", "QuantizedRows"),
    *("QuantizedWeight", "Router", "Routing", "explain", "quantize", "quantize_rows"),
    *("Parallel", "load_layer", "load_model", "patch", "register_with_transformers"),
    *("record_routing", "replay_routing", "update_weights"),
    *("PeerLostError", "generate"),
}

WITHOUT_EXTRAS = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None  # importing either now raises
import torch
from moekit import *
experts = Experts(up=torch.ones(2, 3, 4), down=torch.ones(2, 4, 3), activation="relu2")
layer = MoE(Router(2, 1), experts, to_logits=torch.ones(2, 4))
print(layer(torch.ones(1, 4)).tolist(), explain(layer))
"""


def test_every_promised_name_is_exported():
    assert PROMISED <= set(moekit.__all__)
    assert all(hasattr(moekit, name) for name in moekit.__all__)


def test_type_checkers_see_the_same_names():
    source = Path(moekit.__file__).read_text(encoding="utf-8")
    assert sorted(re.findall(r"(\w+) as \1\b", source)) == sorted(moekit.__all__)


def test_a_layer_runs_without_triton_or_transformers():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert result.stdout.startswith("[[48.0, 48.0, 48.0, 48.0]]"), result.stderr
    assert "backend: cpu" in result.stdout
