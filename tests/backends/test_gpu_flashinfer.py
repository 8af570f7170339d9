"""The FlashInfer backend on the real kernels. They compile, or are downloaded, at first use."""

import pytest
import torch

from moekit import explain
from moekit.backends import check_backend
from moekit.backends.conformance.cases import CASES
from moekit.backends.flashinfer import FlashInferBackend, backend, library
from moekit.backends.tolerances import error_bound
from moekit.errors import MoEError
from moekit.experts import backend_of, description_of
from tests.backends.flashinfer_layers import KINDS, Kind, register
from tests.backends.gpu import MARKS, with_workspace
from tests.support import random_routing, random_rows, relative_error

pytestmark = [*MARKS, pytest.mark.filterwarnings("error:the flashinfer backend")]
COLONELS = Kind(90, "fp8-block")


@pytest.fixture
def architecture(monkeypatch):
    pytest.importorskip("flashinfer")
    register(monkeypatch)
    return library.architecture_of(torch.device("cuda", 0))


@pytest.fixture
def layers(architecture):
    def layers(kind, *sizes, **changes):
        if kind.architecture != {103: 100}.get(architecture, architecture):
            pytest.skip(f"needs sm_{kind.architecture}")
        weights = kind.weights(*sizes, device="cuda")
        both = [kind.build(name, weights, **changes) for name in ("flashinfer", "reference")]
        assert "backend: flashinfer" in explain(both[0])
        return both

    return layers


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", backend.KERNELS, ids=lambda kernel: kernel.__name__)
def test_each_kernel_conforms(architecture, monkeypatch, kernel, case):
    """Alone, since a case that leaves the format open would run on the first kernel only."""
    if architecture not in kernel.architectures:
        pytest.skip(f"needs sm_{kernel.architectures[0]}")
    monkeypatch.setattr(backend, "KERNELS", (kernel,))
    try:
        assert check_backend(FlashInferBackend, device="cuda", only=case) == {case: "passed"}
    except MoEError as error:
        if "ran no case" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("kind", "sizes", "changes"),
    [
        *((kind, (8, 2688, 1856), {}) for kind in KINDS),  # Nemotron-3-Nano's
        (Kind(90, None), (8, 80, 48), {}),
        (COLONELS, (8, 4096, 768), {}),  # the widest that takes a named input_format
        (COLONELS, (8, 7168, 1024), {"input_format": "auto"}),
        (COLONELS, (600, 256, 384), {}),  # past 1024 slices, the sort takes other paths
    ],
    ids=str,
)
def test_each_tactic_is_right_and_repeats_within_its_workspace(layers, kind, sizes, changes):
    experts, reference = layers(kind, *sizes, **changes)
    bound = error_bound(description_of(reference), torch.bfloat16)
    for tokens in (1, 3, 20, 100, 1500):
        x = random_rows(tokens, sizes[1], device="cuda")
        routing = random_routing(tokens, sizes[0], 6, holes=0.1, device="cuda")
        first = experts(x, routing)
        assert relative_error(first, reference(x, routing)) < bound
        again, used = with_workspace(lambda: experts(x, routing))  # noqa: B023 (it is called at once)
        assert torch.equal(again, first)
        assert used <= backend_of(experts).workspace_bytes(tokens, 6)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.gated], ids=str)
def test_any_batch_can_be_captured_after_a_warmup(layers, kind):
    experts, _ = layers(kind, 8, 256, 768)
    experts.warmup(600, top_k=3)
    for tokens in (2, 37, 411):
        x = random_rows(tokens, 256, device="cuda")
        routing = random_routing(tokens, 8, 3, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = experts(x, routing)
        graph.replay()
        assert torch.equal(output, experts(x, routing))
