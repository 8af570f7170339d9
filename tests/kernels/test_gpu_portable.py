"""The portable kernels' own defaults, at sizes that are too large for the interpreter."""

import pytest
import torch

from moekit import Format, MoE, Router
from moekit.backends.triton.schedule import activation_formats
from moekit.backends.triton.variants import KERNELS
from moekit.experts import backend_of
from moekit.measuring.accuracy import error_bound
from moekit.router import scores_of
from tests.backends.gpu import DEVICE, MARKS
from tests.kernels.support import run_with, tokens_of
from tests.support import TOLERANCE, build, random_weights, relative_error

pytestmark = MARKS

EXPERTS, TOP_K = 16, 3
# Rows of scales do not start on words, and no tile divides either size.
HIDDEN, INTERMEDIATE = 1440, 672
BF16, FP16 = torch.bfloat16, torch.float16
ZEROS = Format("int4", group=32, zero_points=True)


def layers(format, dtype=BF16, *, gated=True, **options):
    """On the Triton backend, and on the reference with no activation quantization."""
    weights = random_weights(
        *(EXPERTS, HIDDEN, INTERMEDIATE),
        **{"format": format, "dtype": dtype, "gated": gated, "bias": True, "device": DEVICE},
    )
    router = Router(EXPERTS, TOP_K)
    both = (build("triton", weights, **options), build("reference", weights))
    return [MoE(router, experts) for experts in both]


def inputs(tokens, dtype=BF16):
    return tokens_of(tokens, HIDDEN, DEVICE, dtype), torch.randn(tokens, EXPERTS, device=DEVICE)


def bound_of(schedule, config):
    format, _ = activation_formats(schedule.call, config)
    return error_bound(format) if format else TOLERANCE[schedule.call.dtype]


@pytest.mark.parametrize(
    ("format", "dtype", "gated"),
    [
        *((format, BF16, True) for format in (None, "fp8-block", "mxfp4", "int4")),
        *((format, BF16, False) for format in ("fp8-channel", "mxfp8", "nvfp4")),
        *((format, FP16, True) for format in ("fp8-block", "int8", ZEROS)),
    ],
    ids=str,
)
@pytest.mark.parametrize("sizes", [(1, 3, 20), (700,)], ids=["decode", "prefill"])
def test_the_defaults_match_the_reference(format, dtype, gated, sizes):
    layer, reference = layers(format, dtype, gated=gated, input_format="auto")
    schedule = backend_of(layer.experts).schedule(TOP_K, dtype)
    for tokens in sizes:
        kernel = KERNELS["portable_gemv" if tokens <= 3 else "portable"]
        config = kernel.default(schedule.problem, 1 if tokens <= 3 else tokens)
        x, logits = inputs(tokens, dtype)
        found = run_with(config, layer.experts, x, scores_of(layer.router, logits, None))
        assert relative_error(found, reference(x, logits=logits)) < bound_of(schedule, config)


@pytest.mark.parametrize(
    ("format", "input_format"),
    [
        *((format, "auto") for format in (None, "fp8-block", "fp8-channel", "int4", "mxfp4")),
        ("fp8-block", "none"),
    ],
)
def test_every_batch_invariant_tile_gives_the_same_bits(format, input_format):
    layer, reference = layers(format, input_format=input_format, batch_invariant=True)
    schedule = backend_of(layer.experts).schedule(TOP_K, BF16)
    x, logits = inputs(1500)
    whole = layer(x, logits=logits)
    error = relative_error(whole[:64], reference(x[:64], logits=logits[:64]))
    assert error < bound_of(schedule, schedule.config(len(x)))
    counts = {schedule.config(tokens): tokens for tokens in range(len(x), 0, -1)}
    assert len(counts) >= 3
    for tokens in counts.values():
        some = torch.randperm(len(x), device=DEVICE)[:tokens]
        assert torch.equal(layer(x[some], logits=logits[some]), whole[some]), tokens
