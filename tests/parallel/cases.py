"""What the ranks of the parallel tests build and compare. Every rank seeds alike."""

import dataclasses
import functools

import torch
from torch import distributed

from moekit import Experts, MoE, Options, Parallel, Router, quantize_rows
from tests.support import random_weights, relative_error

# Each rank's part is rounded to the dtype once, and their sum once more.
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 5e-3}
COLLECTIVE_TRANSPORTS = ("all-gather", "all-to-all", "low-latency")
DEEP_EP_TRANSPORTS = ("deepep-high-throughput", "deepep-low-latency", "deepep-v2")
ADAPTERS = (*DEEP_EP_TRANSPORTS, "flashinfer-one-sided", "mooncake")


def over_world(dispatch="all-to-all", **settings):
    settings = {"max_tokens": 16, "timeout": 30} | settings
    return Parallel(expert_group=distributed.group.WORLD, dispatch=dispatch, **settings)


@functools.cache
def grid():
    """Four ranks as two experts groups and two tensor groups; ranks 0 and 1 share tokens."""
    tensor_group, _ = distributed.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    expert_group, _ = distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return {"expert_group": expert_group, "tensor_group": tensor_group}


def pair(
    parallel,
    *,
    experts=7,
    top_k=3,
    hidden=128,
    intermediate=64,
    dtype=torch.float32,
    format=None,
    device="cpu",
    router=None,
    expert_arguments=None,
    options=None,
    whole_backend=None,
    spread_arguments=None,
    **arguments,
):
    """One layer twice: whole, and spread. It has biases, a routed scale and a shared expert."""
    torch.manual_seed(1)
    weights = random_weights(
        experts, hidden, intermediate, format=format, dtype=dtype, bias=True, device=device
    )
    arguments = {
        "to_logits": torch.randn(experts, hidden, device=device) * hidden**-0.5,
        "shared": torch.nn.Linear(hidden, hidden, dtype=dtype, device=device).requires_grad_(False),
    } | arguments
    # Where the cpu backend rounds 16-bit products depends on the processor and an expert's rows.
    backend = "reference" if (device, dtype) == ("cpu", torch.bfloat16) else "auto"
    options = Options(**{"backend": backend, "input_format": "none"} | (options or {}))

    def build(options, **more):
        return MoE(
            Router(experts, top_k, **{"scale": 2.5} | (router or {})),
            Experts(**weights, **(expert_arguments or {}), options=options),
            **arguments | more,
        )

    whole = build(dataclasses.replace(options, backend=whole_backend or options.backend))
    return whole, build(options, parallel=parallel, **(spread_arguments or {}))


def tokens(count, hidden=128, dtype=torch.float32, *, seed=None, device="cpu"):
    """Different on each rank, unless `seed` is given."""
    generator = torch.Generator().manual_seed(distributed.get_rank() if seed is None else seed)
    return torch.randn(count, hidden, generator=generator).to(device, dtype)


def assert_close(found, expected, tolerance=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.numel():
        error = relative_error(found, expected)
        assert error < (tolerance or TOLERANCE[expected.dtype]), f"relative error {error}"


def assert_same_output(whole, spread, x, **arguments):
    before = x.clone()
    assert_close(spread(x, **arguments), whole(x, **arguments))
    assert torch.equal(x, before)


def assert_same_on_rounded_rows(whole, spread, x, wire_format, tolerance=None):
    """The whole layer's experts are given the rows as they travel."""
    found, routing = spread(x, return_routing=True)
    rows = x if wire_format == "none" else quantize_rows(x, wire_format)
    assert_close(found, whole.experts(rows, routing), tolerance)


def assert_padding_is_ignored(spread, x, routing):
    """Every row but the first is padding. Gives the output."""
    x = x.clone()
    x[1:] = 0
    expected = spread(x, routing=routing)
    for garbage in (torch.nan, 1e30):
        x[1:] = garbage
        assert expected[0].any() and torch.equal(spread(x, routing=routing), expected)
    return expected
