"""4-bit weights on the FP8 tensor cores, on a GPU that has the kernel."""

import pytest
import torch

from moekit import Format, Router
from moekit.experts import backend_of
from moekit.router import scores_of
from tests.kernels.support import config, run_with, tokens_of
from tests.kernels.test_sm90 import HIDDEN, error_on, experts_of_every_load, pytestmark  # noqa: F401
from tests.support import build, random_weights, relative_error

ZEROS = Format("int4", group=128, zero_points=True)
NARROW = config("w4a8", 16, (64, 128, 4, 4, 1, 4), (128, 128, 3, 4, 1, 2))
SPECIALIZED = config("w4a8", 128, (256, 128, 4, 8, 1, 2))
STATIC = {"input_format": "fp8-tensor", "input_scale": 0.03, "down_input_scale": 0.1}


@pytest.mark.parametrize(
    ("format", "layer", "arguments"),
    [
        ("int4", "gated", {"input_format": "fp8-group128", "rows": "fp8-token"}),
        (ZEROS, "ungated", {"input_format": "fp8-token", "rows": "fp8-group128"}),
        (Format("int4", group=64), "gated", {"input_format": "fp8-tensor", "dtype": torch.float16}),
        (Format("int4", group=32), "ungated", {"input_format": "fp8-token"}),
        ("mxfp4", "gated", STATIC),
        ("mxfp4", "ungated", {"input_format": "fp8-group128"}),
    ],
    ids=str,
)
def test_small_batches(format, layer, arguments):
    assert error_on(layer, format, 19, NARROW, **arguments) < 1e-2


@pytest.mark.parametrize(
    ("format", "layer", "input_format"),
    [
        ("int4", "gated", "fp8-token"),
        (ZEROS, "ungated", "fp8-group128"),
        ("mxfp4", "ungated", "fp8-token"),
        ("mxfp4", "gated", "fp8-group128"),
    ],
    ids=str,
)
def test_every_width_of_a_large_batchs_tiles(format, layer, input_format):
    weights, options, x, routes = experts_of_every_load(format, layer)
    experts, reference = (
        build(name, weights, input_format=input_format, **options)
        for name in ("triton", "reference")
    )
    backend = backend_of(experts)
    assert backend.config(backend.schedule(1, x.dtype), len(x)).kernel == "w4a8"
    found, expected = experts(x, routes).float(), reference(x, routes).float()
    # Row by row, as a single wrong one would vanish among so many. Rounding to bf16 first tips a
    # few activations into the next FP8 code, which is up to an eighth away.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.15
    assert relative_error(found, expected) < 2e-2


def test_a_graph_gives_the_bits_of_calls_made_one_at_a_time():
    """Programs take many tiles each, and a stage that was refilled early would show."""
    weights = random_weights(64, HIDDEN, 320, format="int4", device="cuda")
    experts, router = build("triton", weights, input_format="fp8-token"), Router(64, 6)
    calls = [
        (tokens_of(1500, HIDDEN, "cuda"), scores_of(router, torch.randn(1500, 64).cuda(), None))
        for _ in range(4)
    ]
    alone = torch.stack([run_with(SPECIALIZED, experts, *call) for call in calls])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [run_with(SPECIALIZED, experts, *call) for call in calls]
    for _ in range(50):
        graph.replay()
        assert torch.equal(torch.stack(outputs), alone)
