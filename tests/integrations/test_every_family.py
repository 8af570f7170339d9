"""Every experts class in transformers that has the interface, on its own, against its forward."""

import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

import moekit
from tests.support import random_routing, relative_error

pytestmark = pytest.mark.filterwarnings("error:moekit leaves")

DECORATED = re.compile(r"^@use_experts_implementation.*?^class (\w+)", re.MULTILINE | re.DOTALL)
CLASSES = [
    pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text(encoding="utf-8"))
]
EXPERTS, INTERMEDIATE = 4, 32
# Under each name that some family has for them.
SIZES = {
    "hidden_size": 64,
    "zero_expert_num": 0,
    **dict.fromkeys(
        ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS
    ),
    **{f"{prefix}intermediate_size": INTERMEDIATE for prefix in ("", "moe_", "expert_")},
    **{f"{prefix}_ffn_hidden_size": INTERMEDIATE for prefix in ("moe", "expert")},
}


def small(source, name):
    """From the first of the family's configs that the class takes: some have several."""
    kind = getattr(importlib.import_module(source), name)
    settings = importlib.import_module(source.replace(".modeling_", ".configuration_"))
    known, parameters = SIZES | {"layer_idx": 0}, inspect.signature(kind.__init__).parameters
    keywords = {key: known[key] for key in parameters if key in known}
    for _, make in inspect.getmembers(settings, inspect.isclass):
        if issubclass(make, transformers.PreTrainedConfig) and make.__module__ == settings.__name__:
            with contextlib.suppress(Exception):
                config = make()
                for key in [key for key in SIZES if hasattr(config, key)]:
                    with contextlib.suppress(Exception):  # a config can refuse or derive a size
                        setattr(config, key, SIZES[key])
                with torch.device("meta"):
                    return kind(config, **keywords)
    pytest.fail(f"no config of its family builds {name}")


def test_the_search_finds_the_families():
    assert len(CLASSES) > 50


@torch.no_grad()
@pytest.mark.parametrize(("source", "name"), CLASSES)
def test_an_experts_class_matches_its_own_forward(source, name):
    moekit.register_with_transformers()
    module = small(source, name)
    assert sum(tensor.numel() for tensor in module.parameters()) < 5e7
    module.to_empty(device="cpu")
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.normal_(std=0.7)  # which reaches every clamp
    x = torch.randn(9, module.down_proj.shape[2 if module.is_transposed else 1])
    routing, outputs = random_routing(9, EXPERTS, 2), []
    for implementation in ("moekit", "eager"):
        module.config._experts_implementation = implementation
        outputs.append(module(x, routing.ids.long(), routing.weights))
    assert module.moekit.gate is not None
    assert relative_error(*outputs) < 1e-5
