"""The block-scaled GEMM's values. Before Blackwell, Triton emulates its instruction."""

import pytest
import torch

from moekit import explain, quantize_rows
from moekit.backends.triton.variants.block_scaled import NATIVE_PAIRS
from moekit.tuning.records import gpu_of
from tests.kernels.support import NEEDS_DOT_SCALED, config, error_of, tokens_of
from tests.support import build, random_routing, random_weights

pytestmark = NEEDS_DOT_SCALED

# Neither fills its last tile.
HIDDEN, INTERMEDIATE = 160, 96
BOUNDS = {"nvfp4": 1e-1, "mxfp8": 3e-2}  # conformance's, where both sides quantize alike


@pytest.fixture(autouse=True)
def _on_any_gpu(device, monkeypatch):
    generation = gpu_of(torch.device(device)).architecture // 10
    monkeypatch.setitem(NATIVE_PAIRS, generation, NATIVE_PAIRS[10])


@pytest.mark.parametrize(
    ("format", "input_format", "parts", "arguments"),
    [
        ("nvfp4", "nvfp4", {}, {}),
        ("nvfp4", "nvfp4", {"gated": False}, {"activation": "relu2", "weight_on_input": True}),
        ("mxfp8", "mxfp8", {}, {"activation": "gelu"}),
        ("mxfp4", "mxfp8", {"bias": True}, {"activation": "swiglu-oai"}),
    ],
)
def test_it_matches_the_reference(device, format, input_format, parts, arguments):
    weights = random_weights(3, HIDDEN, INTERMEDIATE, format=format, device=device, **parts)
    x, routing = tokens_of(30, HIDDEN, device), random_routing(30, 3, 2, holes=0.1, device=device)
    rows = quantize_rows(x, input_format) if parts else x
    chosen = config("block_scaled", 16, (128, 128, 2, 4))
    error = error_of(weights, rows, routing, chosen, input_format=input_format, **arguments)
    assert error < BOUNDS[input_format]


def test_it_runs_only_where_the_activations_format_is_named(device):
    weights = random_weights(3, HIDDEN, INTERMEDIATE, format="nvfp4", device=device)
    texts = {
        name: explain(build("triton", weights, input_format=name)) for name in (*BOUNDS, "auto")
    }
    assert "from 1 token: block_scaled kernel, activations nvfp4" in texts["nvfp4"]
    assert "does not multiply nvfp4 by mxfp8 natively" in texts["mxfp8"]
    assert "no block_scaled kernel: it needs an input_format" in texts["auto"]
