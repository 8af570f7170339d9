"""What a server relies on: no sync, graphs, warm-up, batch invariance and `torch.compile`."""

import pytest
import torch

from moekit import MoE, Router
from tests.backends.gpu import DEVICE, MARKS, compilations, with_workspace
from tests.support import build, random_rows, random_weights, relative_error

pytestmark = MARKS

EXPERTS, TOP_K, HIDDEN = 16, 4, 512
FORMATS = [None, "fp8-block", "nvfp4"]
# One token, a batch of decodes and a prefill: each has kernels of its own.
SIZES = (1, 24, 700)


def layers(format, intermediate=256, input_format="auto", **options):
    """On the Triton backend, and on the reference."""
    weights = random_weights(EXPERTS, HIDDEN, intermediate, format=format, device=DEVICE)
    return [
        MoE(Router(EXPERTS, TOP_K), build(name, weights, input_format=input_format, **options))
        for name in ("triton", "reference")
    ]


def inputs(tokens):
    return random_rows(tokens, HIDDEN, device=DEVICE), torch.randn(tokens, EXPERTS, device=DEVICE)


@pytest.mark.parametrize("tokens", SIZES)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_call_does_not_sync_and_its_graph_replays_on_new_inputs(format, tokens):
    (layer, reference), (x, logits) = layers(format), inputs(tokens)
    layer(x, logits=logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, logits=logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(x, logits=logits)
    # The larger skews send every token to the same few experts.
    for skew in (0, 2, 50):
        new_x, new_logits = inputs(tokens)
        x.copy_(new_x)
        logits.copy_(new_logits + skew * torch.randn(EXPERTS, device=DEVICE))
        graph.replay()
        eager, workspace = with_workspace(lambda: layer(x, logits=logits))
        assert torch.equal(replayed, eager)
        assert 0 < workspace <= layer.workspace_bytes(tokens)
        bound = 6e-2 if format == "fp8-block" and tokens > 1 else 1e-2
        assert relative_error(eager, reference(x, logits=logits)) < bound


@pytest.mark.parametrize("tokens", SIZES)
def test_a_profiler_attached_after_the_first_call_sees_the_launches(tokens):
    from triton import knobs

    (layer, _), (x, logits), seen = layers(None), inputs(tokens), []
    first = layer(x, logits=logits)
    knobs.runtime.launch_enter_hook.add(note := seen.append)
    try:
        second = layer(x, logits=logits)
    finally:
        knobs.runtime.launch_enter_hook.remove(note)
    assert seen
    assert torch.equal(first, second)


def test_no_token_count_compiles_after_warmup():
    """test_warmup.py follows the launches much further, without running them."""
    most = 12
    layer, _ = layers(None, intermediate=192)  # a size that no other test has compiled
    with compilations() as compiled:
        layer.warmup(most)
        assert compiled
        compiled.clear()
        for tokens in range(1, most + 1):
            x, logits = inputs(tokens)
            layer(x, logits=logits.bfloat16())
            _, routing = layer(x, logits=logits, return_routing=True)
            layer(x, logits=logits)
            layer(x, routing=routing)
        assert compiled == []


@pytest.mark.parametrize(
    ("format", "input_format"), [(None, "auto"), ("fp8-block", "fp8-group128"), ("nvfp4", "auto")]
)
def test_a_batch_invariant_token_has_the_same_bits_in_any_batch(format, input_format):
    layer, reference = layers(format, input_format=input_format, batch_invariant=True)
    x, logits = inputs(SIZES[-1])
    x[::9] *= 50
    whole = layer(x, logits=logits)
    assert relative_error(whole[1:9], reference(x[1:9], logits=logits[1:9])) < 1e-2
    for tokens in SIZES * 3:
        some = torch.randperm(len(x), device=DEVICE)[:tokens]
        assert torch.equal(layer(x[some], logits=logits[some]), whole[some])


@torch.no_grad()
def test_one_compiled_graph_serves_decode_and_prefill():
    layer, _ = layers("fp8-block")
    traced = torch.compile(lambda x, logits: layer(x, logits=logits), fullgraph=True, dynamic=True)
    try:
        traced(*inputs(SIZES[1]))
        with torch.compiler.set_stance("fail_on_recompile"):
            for tokens in (SIZES[1] + 1, SIZES[2]):
                x, logits = inputs(tokens)
                assert torch.equal(traced(x, logits), layer(x, logits=logits))
    finally:
        torch.compiler.reset()
