"""`experts_implementation="moekit"` on the GPU kernels."""

import logging

import pytest
import torch

import moekit
from tests.integrations.models import experts_of, tiny_model
from tests.integrations.test_transformers_fp8 import CASES, error, fp8_module
from tests.support import random_routing, random_rows, random_weights, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:moekit leaves")]


def experts(family):
    moekit.register_with_transformers()
    return experts_of(tiny_model(family, implementation="moekit"))[0].to("cuda", torch.bfloat16)


def inputs(module, tokens):
    routing = random_routing(tokens, 4, 2, device="cuda")
    hidden = module.down_proj.shape[2 if module.is_transposed else 1]
    return random_rows(tokens, hidden, device="cuda"), routing.ids.long(), routing.weights


def exact(module, x, ids, weights):
    """The module's own forward, in fp32."""
    tensors = {name: tensor.float() for name, tensor in module.named_parameters()}
    module.config._experts_implementation = "eager"
    output = torch.func.functional_call(module, tensors, (x.float(), ids, weights))
    module.config._experts_implementation = "moekit"
    return output


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v4", "nemotron_h"])
def test_experts_match_eager_and_replay_from_a_graph(family, caplog):
    module = experts(family)
    with caplog.at_level(logging.INFO, "moekit"):
        for tokens in (200, 1):
            held = inputs(module, tokens)
            assert relative_error(module(*held), exact(module, *held)) < 1e-2
    assert "backend: triton" in caplog.text
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(*held)
    for tensor, other in zip(held, inputs(module, 1), strict=True):
        tensor.copy_(other)
    graph.replay()
    assert relative_error(output, exact(module, *held)) < 1e-2


@pytest.mark.parametrize("case", ["block", "ue8m0", "fp4"])
def test_fp8_experts(case):
    format, settings = CASES[case]
    weights = random_weights(format=format, device="cuda")
    assert error(fp8_module(weights, **settings), weights) < 1e-2


@torch.no_grad()
def test_inductor_compiles_experts_whole_for_any_token_count():
    module = experts("qwen3_moe")
    module(*inputs(module, 5))
    traced = torch.compile(module, fullgraph=True, dynamic=True)
    traced(*inputs(module, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (5, 40):
            arguments = inputs(module, tokens)
            assert torch.equal(traced(*arguments), module(*arguments))
    torch.compiler.reset()
