"""A layer's launches, graphs and workspace. tests/backends has the rest of what a server needs.

Where the host's side decides, launches are recorded and not run, so those tests need no GPU.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moekit import MoE, Router, Routing
from moekit.backends.interface import WORKSPACE_CEILING
from tests.support import build, random_routing, random_rows, random_weights

JITFunction = pytest.importorskip("triton.runtime.jit").JITFunction
offline = pytest.importorskip("tests.kernels.offline")

HIDDEN, EXPERTS, TOP_K = 320, 8, 2
FORMATS = [None, "fp8-block", "nvfp4"]
# Hopper, with kernels of its own, and a GPU with little shared memory.
every_design = pytest.mark.parametrize("architecture", [89, 90])


def make_layer(format=None, *, device="cpu", backend="triton", input_format="auto", **rule):
    weights = random_weights(EXPERTS, HIDDEN, 192, format=format, device=device)
    return MoE(
        Router(EXPERTS, TOP_K, **rule).to(device),
        build(backend, weights, input_format=input_format),
        to_logits=random_rows(EXPERTS, HIDDEN, device=device) * HIDDEN**-0.5,
        shared=torch.tanh,
    )


@contextlib.contextmanager
def as_on(architecture):
    """The Triton backend takes CPU tensors, and compiles for this GPU instead of launching."""
    with (
        offline.compiling_for(architecture) as kernels,
        mock.patch("moekit.backends.triton.backend.why_unavailable", lambda device: None),
    ):
        yield kernels


@contextlib.contextmanager
def recording_for(architecture):
    """Gives the variants that Triton would have compiled, and every launch's grid."""
    variants, grids = set(), []

    def note_variant(function, key, *rest):
        variants.add((function.__name__, key))

    with as_on(architecture):
        run = JITFunction.run

        def note_grid(function, *arguments, grid, **options):
            if not options["warmup"]:
                grids.append(grid)
            run(function, *arguments, grid=grid, **options)

        with (
            mock.patch.object(JITFunction, "_do_compile", note_variant),
            mock.patch.object(JITFunction, "run", note_grid),
        ):
            yield variants, grids


@pytest.mark.parametrize("format", FORMATS)
def test_no_token_count_compiles_a_portable_kernel_after_warmup(format):
    x = random_rows(512, HIDDEN)
    with recording_for(89) as (variants, _):
        layer = make_layer(format)
        layer.warmup(len(x))
        warm = set(variants)
        for tokens in range(1, len(x) + 1):
            layer(x[-tokens:], return_routing=tokens % 3 == 0)
    assert len(warm) > 5
    assert [name for name, _ in variants - warm] == []


@every_design
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("expected_rows", [None, 1], ids=["prefill", "decode"])
def test_token_counts_go_on_a_grid_s_first_axis(expected_rows, format, architecture):
    tokens = 2**17
    x, ids = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16), torch.empty(tokens, TOP_K).int()
    routing = Routing(ids, ids.float(), expected_rows=expected_rows)
    with recording_for(architecture) as (_, grids):
        experts = make_layer(format).experts
        experts(x, routing)
        experts.routes(x, routing)
    assert max(grid[0] for grid in grids) >= 2**16
    assert all(size < 2**16 for grid in grids for size in grid[1:])


class RefuseReads(TorchDispatchMode):
    """Fails at an operator whose result, or its shape, the host would have to wait for."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operator is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in arguments[1])
        else:
            assert waits.isdisjoint(operator.tags), operator
        return operator(*arguments, **keywords or {})


@every_design
@pytest.mark.parametrize(
    ("format", "input_format"),
    [(None, "auto"), ("fp8-block", "auto"), ("fp8-tensor", "fp8-tensor"), ("nvfp4", "nvfp4")],
)
def test_the_host_reads_no_value_during_a_call(format, input_format, architecture):
    layer, x = make_layer(format, input_format=input_format), random_rows(600, HIDDEN)
    with recording_for(architecture) as (_, grids), RefuseReads():
        for tokens in (1, 9, 600):
            layer(x[:tokens])
            layer(x[:tokens], return_routing=True)
    assert grids


def test_an_unknown_card_gets_tiles_that_fit_its_shared_memory():
    with as_on(120) as kernels:
        make_layer("fp8-block")(random_rows(1024, HIDDEN))
    assert 16 << 10 < max(kernel.metadata.shared for kernel in kernels) <= 99 << 10


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_the_workspace_stops_growing_at_its_ceiling(backend):
    with as_on(90):
        layer = make_layer(backend=backend)
        small, large, larger = (layer.workspace_bytes(2**power) for power in (10, 21, 22))
    assert small < WORKSPACE_CEILING / 16
    assert large <= larger < 1.1 * WORKSPACE_CEILING


def captured(layer, x, **arguments):
    """The graph of a call, which must not sync, and its output."""
    layer(x, **arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, **arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, layer(x, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_keeps_its_workspace_through_a_larger_call(tokens):
    layer, x = make_layer(device="cuda"), random_rows(tokens, HIDDEN, device="cuda")
    graph, output = captured(layer, x)
    layer(random_rows(4096, HIDDEN, device="cuda"))
    # They take whatever blocks the calls have freed.
    canaries = [torch.full((2**power,), 7.0, device="cuda") for power in [*range(6, 22)] * 4]
    for _ in range(3):
        x.copy_(random_rows(tokens, HIDDEN, device="cuda"))
        graph.replay()
        assert torch.equal(output, layer(x))
    assert all(canary.eq(7).all() for canary in canaries)


@pytest.mark.gpu
def test_a_hash_router_replays_from_a_graph():
    layer = make_layer(device="cuda", table=random_routing(50, EXPERTS, TOP_K).ids)
    x, token_ids = random_rows(1, HIDDEN, device="cuda"), torch.tensor([3], device="cuda")
    graph, output = captured(layer, x, token_ids=token_ids)
    for token in (7, 49):
        token_ids.fill_(token)
        graph.replay()
        assert torch.equal(output, layer(x, token_ids=token_ids))
    layer.check()
