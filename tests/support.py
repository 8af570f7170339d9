"""Inputs and comparisons that the tests share."""

import torch

import moekit
from moekit import Experts, Format, Options, Routing

WEIGHT_FORMATS = [
    *("fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"),
    Format("fp8-block", scale_type="ue8m0"),
    Format("int4", group=32, zero_points=True),
]


def relative_error(found, expected):
    """Relative L2 error; NaN if either side is not finite."""
    assert found.shape == expected.shape
    found, expected = found.double().cpu(), expected.double().cpu()
    return float((found - expected).norm() / expected.norm())


def random_weight(experts, rows, columns, format=None, dtype=torch.bfloat16, device="cpu"):
    """Magnitudes vary by expert, row and column, so that a wrong scale index shows."""
    weight = torch.randn(experts, rows, columns, device=device) * columns**-0.5
    for dimension, run in ((0, 1), (1, 1), (1, 128), (2, 16), (2, 128)):
        size = weight.shape[dimension]
        factor = 2 ** (1.5 * torch.rand(-(-size // run), device=device) - 0.8)
        weight.transpose(dimension, 2).mul_(factor.repeat_interleave(run)[:size])
    return moekit.quantize(weight.to(dtype), format) if format else weight.to(dtype)


def random_weights(
    experts=4,
    hidden=128,
    intermediate=128,
    *,
    format=None,
    dtype=torch.bfloat16,
    gated=True,
    bias=False,
    device="cpu",
):
    """Keyword arguments for `Experts`."""
    weights = {}
    for name in ("gate", "up", "down") if gated else ("up", "down"):
        shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        weights[name] = random_weight(experts, *shape, format, dtype, device)
        if bias:
            weights[f"{name}_bias"] = torch.randn(experts, shape[0], device=device).to(dtype) / 2
    return weights


def random_routing(tokens, experts, top_k, *, holes=0.0, device="cpu"):
    """Holes take ids on both sides of the range, and NaN weights."""
    ids = torch.rand(tokens, experts).argsort(1)[:, :top_k]
    weights = torch.rand(tokens, top_k) + 0.1
    hole = torch.rand(tokens, top_k) < holes
    ids = torch.where(hole, torch.where(ids % 2 == 0, -1, experts), ids)
    return Routing(ids.int().to(device), weights.masked_fill(hole, torch.nan).to(device))


def build(backend, weights, *, input_format="none", batch_invariant=False, **arguments):
    options = Options(backend=backend, input_format=input_format, batch_invariant=batch_invariant)
    return Experts(**weights, **arguments, options=options)
