"""On a platform that a kernel has not been run on, its first use is compared with the reference."""

import warnings
from unittest import mock

import pytest
import torch

from moekit import MoE, Router, explain, quantize_rows
from moekit.backends.first_use import verdicts
from moekit.backends.triton.variants import KERNELS
from moekit.backends.triton.variants.portable import PortableKernel
from moekit.kernels.gemm.dense import DenseLaunches
from moekit.kernels.gemm.projection import Projection
from tests.kernels import test_dense
from tests.support import build, random_routing, random_rows, random_weights, relative_error

SIZE = 32


class Swapped(PortableKernel):
    """It takes the gate's weights for up's."""

    name, runs_everything, has_run_on = "swapped", False, ()

    def launch(self, launcher, pipeline, gemm):
        first, second, *rest = gemm.projection
        swapped = Projection(second, first, *rest)
        super().launch(launcher, pipeline, gemm._replace(projection=swapped))


@pytest.fixture(autouse=True)
def _a_new_platform(monkeypatch):
    for module in ("backend", "dense"):
        monkeypatch.setattr(f"moekit.backends.triton.{module}.platform_of", lambda _: "sm_130")
    monkeypatch.setattr(verdicts, "_WRONG", {})
    monkeypatch.setattr(verdicts, "_RIGHT", set())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(is wrong here|cannot be checked)")
        yield


def layers(device):
    weights = random_weights(4, SIZE, SIZE, device=device)
    return [MoE(Router(4, 2), build(backend, weights)) for backend in ("triton", "reference")]


def assert_right(layer, reference, device):
    x, logits = random_rows(9, SIZE, device=device), torch.randn(9, 4, device=device)
    assert relative_error(layer(x, logits=logits), reference(x, logits=logits)) < 1e-2
    routing = layer.router(logits)
    found, expected = (one.experts.routes(x, routing) for one in (layer, reference))
    assert relative_error(found, expected) < 1e-2


def test_a_broken_kernel_is_caught_in_the_warm_up_and_the_next_one_runs(device):
    with mock.patch.dict(KERNELS, {"swapped": Swapped(), **KERNELS}, clear=True):
        layer, reference = layers(device)
        with pytest.warns(UserWarning, match="the swapped kernel is wrong here") as caught:
            layer.experts.warmup(1, 2)
        assert len(caught) == 1
        assert_right(layer, reference, device)
        assert_right(*layers(device), device)
        assert "no swapped kernel: its first use was" in explain(layer)


def test_the_reference_runs_where_the_last_kernel_is_broken(device):
    last = type("Last", (Swapped,), {"name": "portable", "runs_everything": True})()
    with mock.patch.dict(KERNELS, {"portable": last}, clear=True):
        layer, reference = layers(device)
        with pytest.warns(UserWarning, match="the portable kernel is wrong here"):
            assert_right(layer, reference, device)
        assert "from 1 token: the reference" in explain(layer)


@pytest.mark.parametrize(
    ("format", "arguments", "rows"),
    [
        ("int4", {"expert_map": torch.tensor([-1] * 12 + [3, 2, 1, 0])}, None),
        ("fp8-tensor", {"input_format": "fp8-tensor"}, None),
        ("fp8-block", {}, "fp8-group128"),
    ],
)
def test_a_right_kernel_passes_and_is_checked_once(device, format, arguments, rows):
    weights = random_weights(4, 128, 128, format=format)
    x, routing = random_rows(20, 128, device=device), random_routing(20, 4, 2, device=device)
    x = x if rows is None else quantize_rows(x, rows)
    with mock.patch.object(verdicts, "_judge", wraps=verdicts._judge) as judge:
        for _ in range(2):
            experts = build("triton", weights, **arguments).to(device)
            experts(x, routing)
    assert judge.call_count == len(verdicts._RIGHT) == 1
    assert "not run before on sm_130" in explain(experts)


def test_broken_dense_projections_are_left_to_pytorch(device, monkeypatch):
    test_dense.assert_same(*test_dense.layers(device, bias=True), device)
    monkeypatch.setattr(DenseLaunches, "after", lambda *_: None)
    with pytest.warns(UserWarning, match="dense projections is wrong here"):
        test_dense.assert_same(*test_dense.layers(device, bias=True), device)


@pytest.mark.gpu
def test_a_capture_is_never_checked():
    layer, reference = layers("cuda")
    x, logits = random_rows(9, SIZE, device="cuda"), torch.randn(9, 4, device="cuda")
    layer(x, logits=logits)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x, logits=logits)
    verdicts._RIGHT.clear()
    layer.close()
    with (
        pytest.warns(UserWarning, match="cannot be checked while a graph is captured"),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
    ):
        output = layer(x, logits=logits)
    graph.replay()
    assert relative_error(output, reference(x, logits=logits)) < 1e-2
