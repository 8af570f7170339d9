"""Layers under `torch.compile(fullgraph=True)`."""

import gc
import weakref

import pytest
import torch

import moekit
from moekit import Activation, Format, MoE, MoEError, Router
from tests.support import build, random_routing, random_rows, random_weights, relative_error


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def compiled(function, device="cpu", **keywords):
    # Inductor would need a C++ compiler on the CPU.
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def make_layer(device="cpu", format=None, **arguments):
    weights = random_weights(format=format, bias=True, device=device)
    router = Router(4, 2, scoring="sigmoid", groups=(2, 1), scale=2.5)
    to_logits = torch.nn.Linear(128, 4, bias=False).to(device, torch.bfloat16)
    return MoE(router, build("auto", weights, **arguments), to_logits=to_logits)


@torch.no_grad()
@pytest.mark.parametrize("format", [None, Format("int4", group=32, zero_points=True)], ids=str)
def test_a_layer_traces_before_its_first_call_and_takes_any_token_count(format, device):
    layer = make_layer(device, format, activation=Activation("swiglu-oai", limit=0.5))
    traced = compiled(layer, device, dynamic=True)
    for tokens in (9, 40):  # for fewer, an eager call fuses `to_logits`, which changes last bits
        x = random_rows(tokens, device=device)
        assert torch.equal(traced(x), layer(x))


def test_quantized_rows_and_routes_trace(device):
    experts = make_layer(device, "fp8-block").experts
    x, routing = random_rows(5, device=device), random_routing(5, 4, 2, holes=0.2, device=device)

    def both(rows, routing):
        return experts(rows, routing), experts.routes(rows, routing)

    rows = moekit.quantize_rows(x, "fp8-group128")
    assert all(map(torch.equal, compiled(both, device)(rows, routing), both(rows, routing)))


@torch.no_grad()
def test_layers_that_are_alike_share_a_graph_but_not_their_weights():
    first, second, x = make_layer(), make_layer(), random_rows(5)
    traced = compiled(lambda layer: layer(x))
    assert torch.equal(traced(first), first(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(traced(second), second(x))
        first.experts.down_weight = 2 * first.experts.down_weight
        assert torch.equal(traced(first), first(x))


@torch.no_grad()
def test_tracing_does_not_keep_the_weights_alive():
    layer = make_layer()
    compiled(layer)(random_rows(5))
    storage = weakref.ref(layer.experts.down_weight.untyped_storage())
    del layer
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("return_routing", [False, True])
def test_forward_traces_under_autograd_and_backward_raises(return_routing):
    layer, x = make_layer(), random_rows(5)
    found = compiled(layer)(x, return_routing=return_routing)
    found = found[0] if return_routing else found
    assert relative_error(found.detach(), layer(x).detach()) == 0
    with pytest.raises(MoEError, match="no backward pass"):
        found.sum().backward()
