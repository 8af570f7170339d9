"""The FlashInfer backend on the real kernels. They compile, or are downloaded, at first use."""

import pytest
import torch

from moekit import explain
from moekit.backends import check_backend
from moekit.backends.conformance.cases import CASES
from moekit.backends.flashinfer import FlashInferBackend, library
from moekit.errors import MoEError
from tests.backends.flashinfer_layers import KINDS, register
from tests.backends.gpu import MARKS
from tests.support import random_routing, random_rows, relative_error

pytestmark = [*MARKS, pytest.mark.filterwarnings("error:the flashinfer backend")]
BIT_FOR_BIT = ("serving/repeats", "serving/graph-replay")


@pytest.fixture
def architecture(monkeypatch):
    """Of the kinds of layer that this GPU takes."""
    pytest.importorskip("flashinfer")
    register(monkeypatch)
    found = library.architecture_of(torch.device("cuda", 0))
    if found not in (90, 100, 103):
        pytest.skip("needs sm_90, sm_100 or sm_103")
    return min(found, 100)


@pytest.mark.parametrize("case", CASES)
def test_it_conforms(architecture, case, request):
    if architecture == 90 and case in BIT_FOR_BIT:
        request.applymarker(pytest.mark.xfail(reason="Colonels sums with atomics", raises=MoEError))
    try:
        assert check_backend(FlashInferBackend, device="cuda", only=case) == {case: "passed"}
    except MoEError as error:
        if "ran no case" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_kernel_at_nemotrons_sizes(architecture, kind):
    if kind.architecture != architecture:
        pytest.skip(f"needs sm_{kind.architecture}")
    weights = kind.weights(8, 2688, 1856, device="cuda")
    experts, reference = (kind.build(name, weights) for name in ("flashinfer", "reference"))
    assert "backend: flashinfer" in explain(experts)
    for tokens in (1, 300):
        x = random_rows(tokens, 2688, device="cuda")
        routing = random_routing(tokens, 8, 6, device="cuda")
        assert relative_error(experts(x, routing), reference(x, routing)) < kind.tolerance
