"""Real weights, hidden states and routing, whose outliers random data does not have."""

import os

import pytest
from safetensors.torch import load_file

import moekit
from moekit import Routing
from moekit.formats.weights import as_float
from tests.backends import granite
from tests.support import build, relative_error

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("error:this Triton cannot build")]


@pytest.fixture(scope="module")
def recording():
    path = os.environ.get("MOEKIT_TEST_GRANITE")
    return load_file(path) if path else granite.record()


@pytest.mark.parametrize("tokens", [1, 16, 512])
@pytest.mark.parametrize(
    ("format", "input_format", "bound"),
    [(None, "auto", 1e-2), ("fp8-block", "auto", 6e-2), ("fp8-block", "fp8-group128", 6e-2)],
)
def test_granites_hardest_layer(recording, format, input_format, bound, tokens, device):
    data = {name: tensor.to(device) for name, tensor in recording.items()}
    weights = {
        name: moekit.quantize(data[name], format) if format else data[name]
        for name in ("gate", "up", "down")
    }
    weights["expert_map"] = data["expert_map"]
    experts = build("triton" if device == "cuda" else "cpu", weights, input_format=input_format)
    wide = {name: as_float(weights[name]) for name in ("gate", "up", "down")}
    reference = build("reference", weights | wide)
    peaks = data["peaks"]
    assert peaks.max() > 4000
    # The outliers' outputs are so large that they would hide any error in the other tokens'.
    batches = {
        "largest": peaks.topk(tokens).indices,
        "ordinary": ((peaks > 0) & (peaks < 100)).nonzero()[:tokens, 0],
    }
    for name, some in batches.items():
        assert len(some) == tokens
        x, routing = data["x"][some], Routing(data["ids"][some], data["weights"][some])
        error = relative_error(experts(x, routing), reference(x.float(), routing))
        print(f"{format or 'bf16'}, {input_format}, {tokens} {name} tokens: {error:.2e}")
        assert error <= bound
