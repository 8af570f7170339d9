"""The Gluon kernels, on a GPU that runs them."""

import pytest
import torch

import moekit
from moekit import Activation, Format, Router, routing
from moekit.router import scores_of
from tests.kernels.support import config, error_of, run_with, tokens_of
from tests.support import build, random_routing, random_weights, relative_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs sm_90",
    ),
]
PACKED = [
    *("mxfp8", "mxfp4", "nvfp4", "int4", "fp8-tensor", "fp8-channel", "fp8-block"),
    Format("int4", group=32, zero_points=True),
]
# Sizes that fill no tile, with each optional part in one of the two.
LAYERS = {
    "gated": ({"bias": True}, {"activation": Activation("swiglu-oai", limit=2.0)}),
    "ungated": ({"gated": False}, {"activation": "relu2", "weight_on_input": True}),
}
HIDDEN, INTERMEDIATE = 704, 320
TWO_CONSUMERS = config("persistent", 128, (256, 128, 4, 4, 1, 1, 0, 2), (256, 128, 3, 4, 1, 2))
THREE_CONSUMERS = config("persistent", 192, (256, 128, 3, 4, 1, 1, 0, 2), (256, 128, 3, 4, 1, 2))
STATIC = {"input_format": "fp8-tensor", "input_scale": 0.03, "down_input_scale": 0.1}
NARROW_AND_BROAD = pytest.mark.parametrize(
    ("tokens", "chosen"),
    [
        (19, config("weight_only", 16, (64, 128, 5, 4, 1, 4), (128, 128, 3, 4, 4))),
        (330, config("weight_only", 64, (128, 64, 4, 4, 2), (128, 64, 4, 8, 1, 2))),
    ],
    ids=["narrow", "broad"],
)


def error_on(layer, format, tokens, chosen, dtype=torch.bfloat16, rows=None, **arguments):
    parts, options = LAYERS[layer]
    width = arguments.pop("intermediate", INTERMEDIATE)
    weights = random_weights(5, HIDDEN, width, format=format, dtype=dtype, device="cuda", **parts)
    x = tokens_of(tokens, HIDDEN, "cuda", dtype)
    x = moekit.quantize_rows(x, rows) if rows else x
    return error_of(
        weights,
        x,
        random_routing(tokens, 5, 3, holes=0.2, device="cuda"),
        chosen,
        **options,
        **arguments,
    )


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("format", [None, *PACKED], ids=str)
def test_gemv(format, layer):
    # Each format meets both numbers of stages, in either projection.
    up, down = (1, 2) if layer == "gated" else (2, 1)
    chosen = config("gemv", 1, (4, 2, up, 4, 2), (8, 1, down, 4, 1, 2))
    assert error_on(layer, format, 3, chosen) < 1e-2


@pytest.mark.parametrize(
    "options", [{}, {"scoring": "sigmoid", "groups": (4, 2), "selection_bias": torch.randn(40) / 8}]
)
@pytest.mark.parametrize(
    "chosen",
    [
        config("gemv", 1, (2, 1, 1, 4, 4, 4), (16, 2, 1, 16, 2)),
        config("weight_only", 8, (64, 128, 3, 4)),
    ],
    ids=str,
)
def test_fused_routing_with_an_expert_map(options, chosen):
    weights = random_weights(20, 256, 128, format="nvfp4", device="cuda")
    expert_map = torch.where(torch.arange(40) % 2 == 0, torch.arange(40) // 2, -1).cuda()
    router = Router(40, 10, **options).cuda()
    for _ in range(4):
        x, scores = (
            tokens_of(1, 256, "cuda"),
            scores_of(router, torch.randn(1, 40, device="cuda"), None),
        )
        found = run_with(chosen, build("triton", weights, expert_map=expert_map), x, scores)
        expected = build("reference", weights, expert_map=expert_map)(x, routing.route(scores))
        assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("format", PACKED, ids=str)
@NARROW_AND_BROAD
def test_weight_only_gemm(format, layer, tokens, chosen):
    assert error_on(layer, format, tokens, chosen) < 1e-2


@pytest.mark.parametrize(
    "chosen",
    [
        config("weight_only", 128, (128, 64, 4, 4, 1, 4), (128, 64, 6, 4, 4)),
        config("weight_only", 128, (128, 64, 4, 8, 1, 4, 128)),
        config("weight_only", 256, (128, 64, 5, 8, 1, 4)),
        config("weight_only", 8, (128, 256, 2, 4), (64, 256, 3, 4, 8)),
    ],
    ids=str,
)
def test_weight_only_gemm_at_the_ends_of_its_range(chosen):
    assert error_on("gated", "nvfp4", 700, chosen) < 1e-2


@pytest.mark.parametrize(
    ("format", "layer", "intermediate"),
    [
        ("mxfp4", "gated", 352),
        ("nvfp4", "ungated", 288),
        ("nvfp4", "gated", 32),
        ("mxfp8", "ungated", 96),
        ("fp8-channel", "gated", 160),
        (Format("int4", group=32, zero_points=True), "gated", 224),
    ],
    ids=str,
)
@NARROW_AND_BROAD
def test_weight_only_gemm_ends_with_half_a_block(format, layer, intermediate, tokens, chosen):
    assert error_on(layer, format, tokens, chosen, intermediate=intermediate) < 1e-2


@pytest.mark.parametrize(
    ("intermediate", "input_format", "bound"),
    [(96, "none", 1e-2), (320, "none", 1e-2), (320, "fp8-token", 3e-2)],
)
def test_scales_may_start_on_any_byte_and_lie_between_nans(intermediate, input_format, bound):
    weights = random_weights(3, HIDDEN, intermediate, format="mxfp4", device="cuda")
    for name, weight in weights.items():
        scale = torch.nn.functional.pad(weight.scale.view(torch.uint8), (1, 2), value=255)
        weights[name] = moekit.QuantizedWeight(weight.format, weight.data, scale[..., 1:-2])
    assert "no weight_only" not in moekit.explain(build("triton", weights))
    x, routes = tokens_of(40, HIDDEN, "cuda"), random_routing(40, 3, 2, device="cuda")
    assert error_of(weights, x, routes, input_format=input_format) < bound


def experts_of_every_load(format, layer):
    parts, options = LAYERS[layer]
    loads = torch.arange(1, 600, 13)
    ids = torch.arange(len(loads)).repeat_interleave(loads)[torch.randperm(int(loads.sum()))]
    routes = routing.Routing(ids[:, None].cuda(), 0.5 + torch.rand(len(ids), 1).cuda())
    weights = random_weights(
        len(loads), HIDDEN, INTERMEDIATE, format=format, device="cuda", **parts
    )
    return weights, options, tokens_of(len(ids), HIDDEN, "cuda"), routes


WITH_REMAINDERS = [
    ("mxfp4", config("weight_only", 96, (128, 64, 4, 8, 1, 4, 128), (128, 64, 5, 4, 4))),
    ("int4", config("weight_only", 144, (128, 64, 4, 8, 1, 4, 128), (128, 64, 5, 8, 4))),
    ("mxfp8", config("weight_only", 272, (128, 64, 5, 8, 1, 2))),
    (None, THREE_CONSUMERS),
]


@pytest.mark.parametrize(
    ("format", "chosen", "arguments", "layer"),
    [
        *((*each, {}, layer) for each in WITH_REMAINDERS for layer in LAYERS),
        ("fp8-tensor", THREE_CONSUMERS, STATIC, "gated"),
    ],
    ids=str,
)
def test_every_width_of_a_tile_with_a_remainder(format, chosen, arguments, layer):
    weights, options, x, routes = experts_of_every_load(format, layer)
    found = run_with(chosen, build("triton", weights, **options, **arguments), x, routes)
    expected = build("reference", weights, **options, **arguments)(x, routes)
    # Row by row, as a single wrong one would vanish among so many.
    assert ((found - expected).float().norm(dim=1) / expected.float().norm(dim=1)).max() < 0.05
    assert relative_error(found, expected) < 1e-2


def test_a_remainder_changes_no_bit_of_squared_fp8_activations():
    """The reference cannot judge single rows here. One channel can carry most of a row, and at a
    tie between two FP8 codes either is right, though they are up to an eighth apart."""
    weights, options, x, routes = experts_of_every_load("fp8-tensor", "ungated")
    experts = build("triton", weights, **options, **STATIC)
    assert torch.equal(
        run_with(THREE_CONSUMERS, experts, x, routes), run_with(TWO_CONSUMERS, experts, x, routes)
    )


def test_what_lies_between_rows_of_scales_is_not_read():
    weights = random_weights(5, HIDDEN, INTERMEDIATE, format="mxfp4", device="cuda")
    for name, weight in weights.items():
        scale = weight.scale.view(torch.uint8)
        nans = scale.new_full((*scale.shape[:2], scale.shape[2] + 4), 255)
        inside = nans[..., 2:-2].copy_(scale).view(weight.scale.dtype)
        weights[name] = moekit.QuantizedWeight("mxfp4", weight.data, inside)
    x, routes = tokens_of(19, HIDDEN, "cuda"), random_routing(19, 5, 3, device="cuda")
    assert error_of(weights, x, routes, config("weight_only", 8, (64, 256, 3, 4))) < 1e-2


@pytest.mark.parametrize("tokens", [8, 300, 1500])
@pytest.mark.parametrize(
    ("format", "chosen"),
    [
        ("nvfp4", config("weight_only", 8, (64, 256, 3, 4))),
        ("fp8-block", TWO_CONSUMERS),
        (None, THREE_CONSUMERS),
    ],
    ids=["weight-only", "two consumers", "three consumers"],
)
def test_overlapping_launches_give_the_bits_of_calls_made_one_at_a_time(format, chosen, tokens):
    """A graph leaves no gap between launches, so a row that was read early would be another's."""
    weights = random_weights(64, 2048, 512, format=format, device="cuda")
    experts, router = build("triton", weights, input_format="auto"), Router(64, 6)
    calls = [
        (tokens_of(tokens, 2048, "cuda"), scores_of(router, torch.randn(tokens, 64).cuda(), None))
        for _ in range(8)
    ]
    alone = [run_with(chosen, experts, *call).cpu() for call in calls]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [run_with(chosen, experts, *call) for call in calls]
    for _ in range(50):
        graph.replay()
        assert torch.equal(torch.stack(outputs).cpu(), torch.stack(alone))


@pytest.mark.parametrize(
    ("format", "chosen"),
    [
        (None, TWO_CONSUMERS),
        *((format, config("gemv", 1, (16, 2, 1, 4))) for format in (None, "int4")),
        ("int4", config("weight_only", 32, (128, 64, 3, 4))),
    ],
    ids=str,
)
def test_fp16(format, chosen):
    assert error_on("gated", format, 40, chosen, torch.float16) < 2e-3


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("tokens", [2, 4000])
def test_persistent_gemm(layer, tokens):
    assert error_on(layer, None, tokens, TWO_CONSUMERS) < 1e-2


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("format", "rows", "arguments"),
    [
        ("fp8-block", None, {"input_format": "fp8-group128"}),
        ("fp8-block", "fp8-token", {"input_format": "fp8-group128"}),
        ("fp8-channel", None, {"input_format": "fp8-group128"}),
        ("fp8-channel", "fp8-token", {"input_format": "fp8-group128"}),
        ("fp8-tensor", None, STATIC),
    ],
    ids=str,
)
def test_persistent_gemm_in_fp8(layer, format, rows, arguments):
    assert error_on(layer, format, 700, TWO_CONSUMERS, rows=rows, **arguments) < 1e-2
