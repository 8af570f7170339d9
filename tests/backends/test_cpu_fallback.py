"""The CPU backend on PyTorch's operators. Each path is forced, as a processor takes only some."""

import pytest
import torch

from moekit import MoE, Router
from moekit.backends import check_backend
from moekit.backends.cpu import CpuBackend, products
from moekit.experts import backend_of
from moekit.formats.codec import Codec
from moekit.kernels.cpu import isa
from tests.support import (
    TOLERANCE,
    WEIGHT_FORMATS,
    build,
    error_against_reference,
    peak_bytes,
    random_routing,
    random_rows,
    random_weights,
    routing_of,
)


@pytest.fixture(autouse=True)
def _no_native_kernels(monkeypatch):
    monkeypatch.setattr(isa, "best", lambda: None)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_with_and_without_instructions_for_them(dtype, native, monkeypatch):
    monkeypatch.setattr(products, "multiplies_natively", lambda dtype: native)
    routing = routing_of([[0, 1], [1, 2], [2, 3], [3, 2], [3, 3]])  # one to four rows an expert
    arguments = random_weights(dtype=dtype, bias=True), random_rows(5, dtype=dtype), routing
    assert error_against_reference(*arguments) < TOLERANCE[dtype]


@pytest.mark.parametrize(("hidden", "intermediate"), [(31, 64), (64, 34)])
def test_a_row_of_nan_stays_out_of_its_neighbours(hidden, intermediate):
    experts = build("cpu", random_weights(1, hidden, intermediate))
    x, routing = random_rows(63, hidden), routing_of([[0]] * 63)
    clean = experts(x, routing)
    x[1::2] = torch.nan
    assert torch.equal(experts(x, routing)[::2], clean[::2])


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("tokens", [1, 70])
def test_large_fp32_matrices_with_and_without_onednn(tokens, onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(products, "_has_onednn_product", lambda: False)
    weights = random_weights(3, 515, 517, dtype=torch.float32)
    x, routing = random_rows(tokens, 515, dtype=torch.float32), random_routing(tokens, 3, 2)
    assert error_against_reference(weights, x, routing) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("ids", [[3, 1], [1, 1], [-1, 2], [2, 4]], ids=str)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"weight_on_input": True},
        {"input_format": "mxfp8"},
        {"expert_map": torch.tensor([3, 0, 1, 2])},
    ],
    ids=["plain", "weight_on_input", "input_format", "expert_map"],
)
def test_one_token_takes_its_shortcut_only_where_that_is_right(arguments, ids):
    weights = random_weights(dtype=torch.float32, bias=True)
    x, routing = random_rows(1, dtype=torch.float32), routing_of([ids], [[0.25, 2]])
    assert error_against_reference(weights, x, routing, **arguments) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("input_format", ["fp8-tensor", "nvfp4"])
def test_a_dynamic_scale_spans_the_routes_of_every_expert(input_format):
    weights, x = random_weights(dtype=torch.float32), random_rows(300, dtype=torch.float32)
    routing = random_routing(300, 4, 2)
    # A scale for each batch of experts would round most values differently, by over 1e-2.
    assert error_against_reference(weights, x, routing, input_format=input_format) < 3e-3


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_only_the_experts_in_use_are_dequantized_a_piece_at_a_time(format, monkeypatch):
    weights = random_weights(4, 300, 300, format=format)
    x, routing = random_rows(3, 300, dtype=torch.float32), routing_of([[2], [-1], [2]])
    monkeypatch.setattr(products, "PIECE", 128 * 300)
    assert error_against_reference(weights, x, routing) < TOLERANCE[torch.float32]

    heights, dequantize = [], Codec.dequantize

    def recording(codec, parts, columns):
        heights.append(parts.data.shape[:-1].numel())
        return dequantize(codec, parts, columns)

    monkeypatch.setattr(Codec, "dequantize", recording)
    build("cpu", weights)(x, routing)
    assert heights == [128, 128, 44] * 3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("format", "input_format"), [(None, "none"), ("int4", "none"), ("nvfp4", "nvfp4")]
)
def test_the_workspace_bound_holds_when_every_token_takes_one_expert(backend, format, input_format):
    experts = build(backend, random_weights(4, 256, 192, format=format), input_format=input_format)
    x, routing = random_rows(2048, 256), routing_of([[1, 1]] * 2048)
    bound = MoE(Router(4, 2), experts).workspace_bytes(2048)
    assert bound / 16 < peak_bytes(lambda: experts(x, routing)) <= bound


def test_it_passes_the_conformance_check_but_for_batch_invariance():
    assert "declined" in check_backend(CpuBackend)["serving/batch-invariance"]
    assert backend_of(build("auto", random_weights(), batch_invariant=True)).name == "reference"
