"""Every kernel on sizes that fill no tile, with poisoned buffers. To check each access as well:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        python -m pytest tests/backends/test_gpu_memcheck.py

Without the cache each tensor is an allocation of its own, whose ends the sanitizer knows. Inputs
and the reference stay on the CPU, so that it spends its time on moekit's kernels.
"""

import pytest
import torch

from moekit import Format, Router, Routing
from moekit.router import scores_of
from tests.backends.gpu import DEVICE, MARKS, config_for
from tests.kernels.conftest import _poisoned_memory  # noqa: F401 (a fixture that applies itself)
from tests.kernels.support import run_with, tokens_of
from tests.support import build, random_routing, random_weights, relative_error

pytestmark = MARKS

EXPERTS, TOP_K = 5, 3
INT4 = Format("int4", group=32, zero_points=True)


@pytest.mark.parametrize(
    ("kernel", "format", "input_format"),
    [
        *(("portable", None, "none"), ("portable", INT4, "none")),
        *(("portable", "fp8-block", "fp8-group128"), ("portable", "mxfp4", "mxfp8")),
        *(("portable_gemv", format, "none") for format in (None, "fp8-block", "mxfp4")),
        *(("gemv", format, "none") for format in (None, "fp8-block", "nvfp4")),
        *(("weight_only", format, "none") for format in ("mxfp4", "nvfp4", INT4)),
        *(("w4a8", "mxfp4", "fp8-token"), ("w4a8", INT4, "fp8-group128")),
        *(("persistent", None, "none"), ("persistent", "fp8-block", "fp8-group128")),
    ],
    ids=str,
)
def test_a_kernel_on_odd_sizes(kernel, format, input_format):
    # The other kernels need rows of whole vectors.
    hidden, intermediate = (203, 77) if kernel == "portable" else (704, 320)
    weights = random_weights(EXPERTS, hidden, intermediate, format=format, bias=True)
    reference = build("reference", weights, input_format=input_format)
    moved = {name: weight.to(DEVICE) for name, weight in weights.items()}
    experts = build("triton", moved, input_format=input_format)
    chosen = config_for(kernel, experts, TOP_K)

    def check(tokens, choice, routes):
        x = tokens_of(tokens, hidden, "cpu")
        found = run_with(chosen, experts, x.to(DEVICE), choice)
        assert relative_error(found.cpu(), reference(x, routes)) < 1e-2

    router, tokens = Router(EXPERTS, TOP_K), 1 if "gemv" in kernel else 7
    logits = torch.randn(tokens, EXPERTS)
    check(tokens, scores_of(router, logits.to(DEVICE), None), router(logits))

    tokens = 13 if "gemv" in kernel else 401
    routes = random_routing(tokens, EXPERTS, TOP_K, holes=0.2)
    check(tokens, Routing(routes.ids.to(DEVICE), routes.weights.to(DEVICE)), routes)


def test_the_router_on_odd_sizes():
    router, logits = Router(39, 5, scoring="sigmoid", groups=(3, 2)), torch.randn(131, 39)
    found, expected = router(logits.to(DEVICE)), router(logits)
    assert torch.equal(found.ids.cpu(), expected.ids)
    assert relative_error(found.weights.cpu(), expected.weights) < 1e-5
