"""The plug-in beside stock vLLM on a GPU. `VllmProcess` calls these functions by name."""

import contextlib
import functools
import sys
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins

import moekit
from moekit.experts import backend_of
from tests.backends.gpu import compilations, host_microseconds
from tests.integrations import vllm_layers
from tests.integrations.dialects import FORMATS
from tests.integrations.test_vllm_routing import RULES, settings_of
from tests.integrations.vllm_layers import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    TOP_K,
    Layer,
    inputs,
    make_weights,
)
from tests.support import relative_error

PREFILL = 300
_case = ""


def run(function, *arguments):
    global _case
    _case = " ".join([function, *arguments])
    load_general_plugins()
    torch.manual_seed(0)
    return globals()[function](*arguments)


def stock_backend(dialect):
    """Triton wherever vLLM has it for the dialect on Hopper."""
    in_humming = ("mxfp", "nvfp4", "gptq", "awq")
    return "humming" if any(word in dialect for word in in_humming) else "triton"


def _stock(dialect, weights, **settings):
    """The plug-in leaves a layer with a named backend alone."""
    # Marlin, its only backend on Hopper, comes as PTX that needs a newer driver than CUDA 13.0's.
    dialect = "mxfp4" if dialect == "compressed-mxfp4" else dialect
    backend = stock_backend(dialect)
    with _two_humming_configs() if backend == "humming" else contextlib.nullcontext():
        layer = Layer(dialect, backend=backend, max_tokens=2048, **settings)
        assert type(layer.experts.quant_method).__module__.startswith("vllm.")
        return layer.load(weights)


def _two_humming_configs():
    """Its first call compiles the kernels of all batch sizes. Keep those of the two in use."""
    from vllm.utils import humming

    choose = humming.get_heuristics_config

    def two(**layer):
        small, large = (choose(**layer, shape_m=tokens * TOP_K) for tokens in (1, PREFILL))
        return [[0, PREFILL // 2, small], [PREFILL // 2, 2**30, large]]

    return mock.patch.object(humming, "get_heuristics_config", two)


def _weights(dialect):
    """Gate and up share a per-tensor or global scale, as stock vLLM would make them."""
    weights = make_weights(dialect)
    if part := {"nvfp4": "global_scale", "fp8-tensor": "scale"}.get(str(FORMATS[dialect])):
        getattr(weights["up"], part).copy_(getattr(weights["gate"], part))
    return weights


def _replayed(layer, x, logits):
    """Captured on other tokens and another routing than it is replayed on."""
    held, graph = inputs(len(x)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*held)
    held[0].copy_(x)
    held[1].copy_(logits)
    graph.replay()
    return output.clone()


def _note(*words):
    """So that a run that is cut short shows how far it came."""
    print(f"{_case}:", *words, file=sys.stderr, flush=True)


def _batches():
    # Several single tokens, since the quantization error of one is noisy.
    return {"prefill": [inputs(PREFILL)], "decode": [inputs(1) for _ in range(16)]}


def _outputs(call, batches):
    return {name: torch.cat([call(*one) for one in each]) for name, each in batches.items()}


def _errors(label, found, expected):
    errors = [relative_error(found[name], expected[name]) for name in found]
    _note(label, errors)
    return {label: errors}


def compare_formats(dialect):
    weights, batches = _weights(dialect), _batches()
    plugged = Layer(dialect).load(weights)
    method = plugged.experts.quant_method
    eager = _outputs(plugged, batches)
    _note(*backend_of(method.experts(plugged.experts)).describe(TOP_K))
    fp32 = _outputs(functools.partial(vllm_layers.exact, dialect, weights), batches)
    replayed = _outputs(functools.partial(_replayed, plugged), batches)
    errors = _errors("plug-in to fp32", eager, fp32) | _errors("graph to eager", replayed, eager)
    # Last, since Humming compiles its kernels, which can be slow.
    stock = _outputs(_stock(dialect, weights), batches)
    return (
        errors | _errors("stock to fp32", stock, fp32) | _errors("plug-in to stock", eager, stock)
    )


def compare_rule(rule):
    weights, batches = make_weights("bf16"), _batches()
    settings = settings_of(vllm_layers, **RULES[rule])
    plugged = Layer("bf16", **settings).load(weights)
    assert plugged.runner._fusable_router(inputs(1)[1]) is not None
    with torch.compiler.set_stance("force_eager"):
        stock = _outputs(_stock("bf16", weights, **settings), batches)
    return _errors(rule, _outputs(plugged, batches), stock)


def compare_projections():
    """The runner holds the gate, as in most models. Past two tokens, vLLM routes."""
    weights, errors = make_weights("bf16"), {}
    plugged, stock = Layer("bf16", gate=True).load(weights), _stock("bf16", weights, gate=True)
    stock.runner.gate.load_state_dict(plugged.runner.gate.state_dict())
    plugged(*inputs(1))
    for tokens in (1, 2, 5, 8):
        x, logits = inputs(tokens)
        is_padding = torch.zeros(tokens, dtype=torch.bool, device=DEVICE)
        with mock.patch("torch.nn.functional.linear", side_effect=AssertionError):
            found = plugged(x, logits, is_padding)
        errors[tokens] = relative_error(found, stock(x, logits, is_padding))
    _note(errors)
    return errors


def compare_shared_expert():
    """vLLM runs that of a few tokens on another stream."""
    weights, batches = make_weights("bf16"), _batches()
    shared = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    plugged = Layer("bf16", shared_experts=shared).load(weights)
    eager = _outputs(plugged, batches)
    replayed = _outputs(functools.partial(_replayed, plugged), batches)
    stock = _outputs(_stock("bf16", weights, shared_experts=shared), batches)
    return _errors("eager", eager, stock) | _errors("graph", replayed, stock)


def compare_modular(dialect):
    """vLLM's own router gives the padding rows no expert. They hold NaN."""
    weights, (x, logits) = _weights(dialect), inputs(48)
    is_padding = torch.arange(48, device=DEVICE) >= 41
    stock, errors = _stock(dialect, weights)(x, logits, is_padding), {}
    x[is_padding] = torch.nan
    for format in ("standard", "batched"):
        ranks = vllm_layers.behind_a_transport(dialect, weights, format, capacity=64)
        found = sum(layer(x, logits, is_padding).float() for layer in ranks)
        errors[f"{format} padding"] = int(found[is_padding].count_nonzero())
        errors |= _errors(format, {"rows": found[~is_padding]}, {"rows": stock[~is_padding]})
    return errors


def compiles_after_the_first_call(dialect):
    layer = Layer(dialect, max_tokens=12).load(make_weights(dialect))
    with compilations() as first:
        layer(*inputs(12))
    with compilations() as later:
        for tokens in range(1, 13):
            layer(*inputs(tokens))
            layer(*inputs(tokens), torch.zeros(tokens, dtype=torch.bool, device=DEVICE))
    return {"first": len(first), "later": later}


@torch.no_grad()
def host_times(dialect):
    """Microseconds from logits to output. vLLM enters its contexts once a step, so not in these."""
    weights, (x, logits) = make_weights(dialect), inputs(1)

    def in_vllm(layer):
        with set_current_vllm_config(layer.config), set_forward_context(None, layer.config, 1):
            return host_microseconds(lambda: layer.runner(x, logits))

    own = moekit.MoE(moekit.Router(EXPERTS, TOP_K), moekit.Experts(**weights))
    return {
        "stock": in_vllm(_stock(dialect, weights)),
        "plugged": in_vllm(Layer(dialect).load(weights)),
        "moekit": host_microseconds(lambda: own(x, logits=logits)),
    }
