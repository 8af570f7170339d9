"""The DeepGEMM backend's layouts, on a CPU double of DeepGEMM's two GEMMs."""

import pytest
import torch

from moekit.backends import check_backend, deep_gemm
from moekit.backends.conformance.trial import Layer
from tests.backends.doubles.deep_gemm import install


@pytest.fixture
def double(monkeypatch):
    return install(monkeypatch)


def test_it_conforms_in_both_layouts(double):
    outcomes = check_backend(deep_gemm.DeepGemmBackend)
    passed = {name for name, outcome in outcomes.items() if outcome == "passed"}
    assert passed >= {name for name in outcomes if name.startswith(("routing/", "activation/"))}
    assert passed >= {"format/fp8-block", "layer/halves", "layer/expert-map", "rows/fp8-token"}
    assert {layout for layout, _ in double.calls} == {"contiguous", "masked"}


def test_warmup_reaches_every_shape(double):
    layer = Layer(format="fp8-block", input_format="auto").describe(
        "deep_gemm", torch.device("cpu")
    )
    sizes = deep_gemm.DeepGemmBackend(layer).warmup_sizes(500, 3)
    reached = {deep_gemm._shape(3 * tokens, 4) for tokens in sizes}
    assert reached == {deep_gemm._shape(3 * tokens, 4) for tokens in range(1, 501)}
    assert len(sizes) < 100
