"""Inputs and comparisons that the tests share."""

import itertools
from collections.abc import Mapping

import pytest
import torch

import moekit
from moekit import Experts, Format, Options, Routing
from moekit.experts import backend_of

WEIGHT_FORMATS = [
    *("fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"),
    Format("fp8-block", scale_type="ue8m0"),
    Format("int4", group=32, zero_points=True),
    Format("int8", group=64),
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


# Relative L2 error against the fp32 reference, where both multiply the same values.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def on_devices(*cases, gpu):
    """Parameters `(device, *case)`: every case on the CPU, and those of `gpu` on CUDA.

    For tests whose every case would compile kernels of its own.
    """

    def parameters(device, case, *marks):
        values = (device, *case) if isinstance(case, tuple) else (device, case)
        return pytest.param(*values, id="-".join(map(str, values)), marks=marks)

    return [
        *(parameters("cpu", case) for case in cases),
        *(parameters("cuda", case, pytest.mark.gpu) for case in gpu),
    ]


def random_rows(tokens, hidden=128, *, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(tokens, hidden).to(device, dtype)


def routing_of(ids, weights=None, *, device="cpu"):
    """From lists. The weights default to one."""
    ids = torch.tensor(ids, dtype=torch.int32, device=device)
    weights = torch.ones_like(ids) if weights is None else torch.tensor(weights, device=device)
    return Routing(ids, weights.float())


def error_against_reference(weights, x, routing, **arguments):
    """Of the backend that `auto` chooses, which must not be the reference itself."""
    experts = build("auto", weights, **arguments)
    assert backend_of(experts).name != "reference"
    found = experts(x, routing)
    assert found.dtype == x.dtype
    return relative_error(found, build("reference", weights, **arguments)(x, routing))


def peak_bytes(call):
    """The most that a call adds to the host's memory."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


class ThroughOneBuffer(Mapping):
    """Gives each tensor in a buffer that the next one of its shape overwrites."""

    def __init__(self, tensors):
        self._tensors, self.buffers = tensors, {}

    def __getitem__(self, name):
        tensor = self._tensors[name]
        return self.buffers.setdefault((tensor.shape, tensor.dtype), tensor.clone()).copy_(tensor)

    def __iter__(self):
        return iter(self._tensors)

    def __len__(self):
        return len(self._tensors)
