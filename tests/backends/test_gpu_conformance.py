"""Conformance on a GPU, a case to a test, since most cases compile kernels of their own."""

import importlib.util

import pytest
import torch

from moekit import MoEError, explain
from moekit.backends import check_backend, selector
from moekit.backends.conformance.cases import CASES
from moekit.backends.deep_gemm import DeepGemmBackend
from tests.backends.gpu import MARKS
from tests.integrations.installed import write_moekit_metadata
from tests.support import build, random_routing, random_rows, random_weights, relative_error

pytestmark = MARKS


@pytest.mark.parametrize("case", CASES)
def test_triton_conforms(case):
    assert check_backend("triton", device="cuda", only=case) == {case: "passed"}


def test_the_reference_conforms():
    assert "passed" == check_backend("reference", device="cuda")["serving/workspace"]


@pytest.fixture
def deep_gemm(tmp_path, monkeypatch):
    if not any(map(importlib.util.find_spec, ("deep_gemm", "vllm"))):
        pytest.skip("needs DeepGEMM")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    monkeypatch.syspath_prepend(write_moekit_metadata(tmp_path))
    monkeypatch.setattr(selector, "BACKENDS", dict(selector.BACKENDS))
    selector._installed.cache_clear()
    yield
    selector._installed.cache_clear()


@pytest.mark.parametrize(
    "group", ["format", "activation", "layer", "routing", "rounding", "rows", "serving"]
)
def test_deep_gemm_conforms(deep_gemm, group):
    print(check_backend(DeepGemmBackend, device="cuda", only=f"{group}/*"))


def test_deep_gemm_runs_by_name_and_leaves_auto_to_triton(deep_gemm):
    weights = random_weights(4, 256, 384, format="fp8-block", device="cuda")
    named = build("deep_gemm", weights, input_format="auto")
    for tokens in (7, 200):
        x, routing = (
            random_rows(tokens, 256, device="cuda"),
            random_routing(tokens, 4, 3, device="cuda"),
        )
        assert relative_error(named(x, routing), build("reference", weights)(x, routing)) < 6e-2
    assert "backend: triton" in explain(build("auto", weights, input_format="auto"))


def test_a_backend_that_understates_its_workspace_fails():
    class Greedy(selector.BACKENDS["reference"]):
        def workspace_bytes(self, tokens, top_k):
            return 1024

    with pytest.raises(MoEError, match="workspace_bytes promised 1024"):
        check_backend(Greedy, device="cuda", only="serving/workspace")
