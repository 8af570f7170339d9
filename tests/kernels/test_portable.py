import pytest
import torch

import moekit
from moekit import Activation, Format, MoE, Router, Routing
from moekit.backends import chunks
from moekit.tuning.records import Gpu
from tests.kernels.support import config, error_of, run_with, tokens_of
from tests.support import WEIGHT_FORMATS, build, random_routing, random_weights, relative_error

BOUNDS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-5}
ZEROS = Format("int4", group=32, zero_points=True)
ACTIVATIONS = [
    *("silu", "gelu", "gelu-tanh", "relu2", "swiglu-oai", "situ"),
    *(Activation(kind, limit=0.5) for kind in ("silu", "swiglu-oai", "swiglu-step", "situ")),
]


def inputs(tokens, hidden, device, dtype=torch.bfloat16, experts=3, top_k=2):
    return tokens_of(tokens, hidden, device, dtype), random_routing(
        tokens, experts, top_k, holes=0.2, device=device
    )


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 64), (75, 37)])
def test_plain_weights_of_any_size(dtype, hidden, intermediate, device):
    weights = random_weights(3, hidden, intermediate, dtype=dtype, bias=True, device=device)
    assert error_of(weights, *inputs(11, hidden, device, dtype)) < BOUNDS[dtype]


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 160), (torch.float16, 131)])
def test_every_weight_format(format, dtype, hidden, device):
    weights = random_weights(2, hidden, 144, format=format, dtype=dtype, device=device)
    chosen = config("portable", 16, (64, 128, 2, 4))
    assert error_of(weights, *inputs(5, hidden, device, dtype, experts=2), chosen) < BOUNDS[dtype]


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *((format, torch.bfloat16) for format in ("fp8-channel", "mxfp4", "nvfp4", "mxfp8")),
        *((format, torch.float16) for format in (Format("int8", group=32), ZEROS)),
    ],
    ids=str,
)
def test_both_gemms_in_planes(format, dtype, device):
    """Rows of scales start inside words, and K ends inside a step."""
    weights = random_weights(1, 96, 32, format=format, dtype=dtype, bias=True, device=device)
    x = tokens_of(3, 96, device, dtype)
    chosen = config("portable", 8, (32, 64, 2, 2), (128, 32, 2, 2))
    assert error_of(weights, x, random_routing(3, 1, 1, device=device), chosen) < BOUNDS[dtype]


@pytest.mark.parametrize(
    ("format", "top_k", "on_input"),
    [(None, 9, False), ("fp8-block", 1, True), (ZEROS, 3, False)],
    ids=str,
)
def test_the_gemv(format, top_k, on_input, device):
    weights = random_weights(3, 64, 32, format=format, bias=True, device=device)
    expert_map = torch.tensor([2, -1, 0, 1, *[-1] * 6], device=device)
    ids = torch.tensor([[0, 1, 3, -1, 4, 5, 6, 7, 2], [2, -1, 4, 5, 6, 7, 8, 9, 1]], device=device)
    routing = Routing(ids[:, :top_k], torch.rand(2, top_k, device=device))
    chosen = config("portable_gemv", 1, (16, 64, 2, 4))
    arguments = {"expert_map": expert_map, "weight_on_input": on_input}
    assert error_of(weights, tokens_of(2, 64, device), routing, chosen, **arguments) < 1e-2


def test_a_block_of_256_rows_is_promoted_in_halves(device):
    weights = random_weights(1, 160, 32, format="fp8-block", device=device)
    chosen = config("portable", 64, (32, 128, 2, 4), (256, 128, 2, 8))
    x, routing = tokens_of(3, 160, device), random_routing(3, 1, 1, device=device)
    assert error_of(weights, x, routing, chosen, input_format="fp8-group128") < 1e-2


@pytest.mark.parametrize("rows", ["fp8-group128", "mxfp8"])
def test_the_up_gemm_quantizes_its_output(rows, device, monkeypatch):
    if device == "cpu":
        ada = Gpu("interpreted", 89, 1, 99 << 10)
        monkeypatch.setattr("moekit.backends.triton.backend.gpu_of", lambda device: ada)
    weights = random_weights(1, 64, 160, format="fp8-block", device=device)
    x = moekit.quantize_rows(tokens_of(5, 64, device), rows)
    routing, experts = (
        random_routing(5, 1, 1, device=device),
        build("triton", weights, input_format="auto"),
    )
    in_epilogue, apart = (
        run_with(config("portable", 64, (block_n, 64, 2, 4), (64, 128, 2, 4)), experts, x, routing)
        for block_n in (128, 64)
    )
    assert relative_error(in_epilogue, apart) < 1e-2
    assert 1e-2 < relative_error(in_epilogue, build("reference", weights)(x, routing)) < 6e-2


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation(activation, device):
    weights = random_weights(3, 32, 32, dtype=torch.float32, device=device)
    x, routing = inputs(6, 32, device, torch.float32)
    for size in (8, 1e-3):
        assert error_of(weights, size * x, routing, activation=activation) < 2e-5


def test_experts_without_a_gate_and_with_weights_on_the_input(device):
    weights = random_weights(3, 48, 80, gated=False, bias=True, device=device)
    assert (
        error_of(weights, *inputs(9, 48, device), activation="relu2", weight_on_input=True) < 1e-2
    )


@pytest.mark.parametrize(
    ("format", "rows"),
    [
        *(
            ("fp8-tensor", "fp8-tensor"),
            ("fp8-channel", "fp8-token"),
            ("fp8-block", "fp8-group128"),
        ),
        *(("fp8-block", "fp8-group32"), ("mxfp8", "fp8-group128"), ("mxfp8", "mxfp8")),
        *(("mxfp4", "mxfp8"), ("nvfp4", "nvfp4"), ("int8", "int8-token"), (None, "fp8-token")),
    ],
)
def test_quantized_activations(format, rows, device):
    weights = random_weights(2, 160, 144, format=format, device=device)
    x, routing = inputs(6, 160, device, experts=2)
    assert error_of(weights, moekit.quantize_rows(x, rows), routing) < 1e-2
    if rows != "fp8-group32":
        assert error_of(weights, x, routing, input_format=rows) < 1e-2


def test_static_activation_scales(device):
    weights = random_weights(3, 64, 64, format="fp8-tensor", device=device)
    scales = {"input_scale": 0.01, "down_input_scale": 0.02}
    assert error_of(weights, *inputs(6, 64, device), input_format="fp8-tensor", **scales) < 1e-2


def test_weights_are_read_through_their_strides(device):
    weights = random_weights(3, 64, 48, bias=True, device=device)
    both = torch.stack([weights["gate"], weights["up"]], 2).flatten(1, 2).mT.contiguous().mT
    weights |= {
        "gate": both[:, ::2],
        "up": both[:, 1::2],
        "down_bias": weights["down_bias"].T.contiguous().T,
    }
    x, routing = inputs(7, 64, device)
    assert error_of(weights, x.T.contiguous().T, routing) < 1e-2


@pytest.mark.parametrize(
    "tiles", [((16, 32, 2, 1, 2), (16, 64, 3, 1, 4)), ((32, 256, 1, 2), (64, 32, 4, 4))]
)
def test_tile_shapes_and_more_than_one_band(tiles, device):
    weights = random_weights(
        2, 80, 48, format=Format("fp8-block", group=32), bias=True, device=device
    )
    x = tokens_of(140, 80, device)
    routing = Routing(
        torch.ones(140, 1, dtype=torch.int64, device=device), torch.rand(140, 1, device=device)
    )
    assert error_of(weights, x, routing, config("portable", 8, *tiles)) < 1e-2


def test_routes_an_expert_map_and_chunks(device, monkeypatch):
    monkeypatch.setattr(chunks, "WORKSPACE_CEILING", 8000)
    weights = random_weights(2, 64, 32, bias=True, device=device)
    expert_map = torch.tensor([-1, 1, -1, 0], device=device)
    x, routing = inputs(13, 64, device, experts=4)
    found, expected = (
        build(name, weights, expert_map=expert_map).routes(x, routing)
        for name in ("triton", "reference")
    )
    assert relative_error(found, expected) < 1e-2
    assert torch.equal(found == 0, expected == 0)


@pytest.mark.parametrize("tokens", [1, 7, 20, 40])
def test_routing_from_logits(tokens, device):
    weights = random_weights(6, 64, 32, device=device)
    x, logits = tokens_of(tokens, 64, device), torch.randn(tokens, 6, device=device)
    found, expected = (
        MoE(Router(6, 2), build(name, weights))(x, logits=logits)
        for name in ("triton", "reference")
    )
    assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize("rows", ["none", "fp8-group128", "fp8-tensor", "int8-token", "nvfp4"])
def test_a_non_finite_token_spoils_only_itself(rows, device):
    experts = build(
        "triton",
        random_weights(3, 64, 32, device=device),
        input_format=rows,
        activation="swiglu-oai",
    )
    x = tokens_of(6, 64, device)
    x[2, 5] = torch.nan
    found = experts(x, random_routing(6, 3, 2, device=device))
    assert found.isfinite().all(1).tolist() == [True, True, False, True, True, True]


def test_a_batch_of_holes_is_zero(device):
    experts = build("triton", random_weights(3, 64, 32, device=device))
    x = torch.full((40, 64), torch.nan, dtype=torch.bfloat16, device=device)
    assert not experts(x, random_routing(40, 3, 2, holes=1.0, device=device)).any()
