"""moekit as the experts of vLLM's modular kernel, on the CPU. It runs where vLLM is installed."""

from unittest import mock

import pytest
import torch

from tests.integrations.launches import kernels_asked_for
from tests.support import random_routing, relative_error

each_format = pytest.mark.parametrize("format", ["standard", "batched"])


def summed(layers, x, routing):
    outputs = [
        one.experts.forward_modular(x.clone(), routing.weights, routing.ids) for one in layers
    ]
    return sum(output.float() for output in outputs)


@each_format
@pytest.mark.parametrize("dialect", ["bf16", "fp8", "awq"])
def test_the_ranks_sum_to_the_layer_whatever_padding_rows_hold(vllm, dialect, format):
    weights, x = vllm.make_weights(dialect), vllm.inputs(12)[0]
    routing = random_routing(12, vllm.EXPERTS, vllm.TOP_K)
    routing.ids[9:], x[9:] = -1, torch.nan
    found = summed(vllm.behind_a_transport(dialect, weights, format), x, routing)
    assert not found[9:].any()
    assert relative_error(found, vllm.reference(dialect, weights)(x, routing)) < 1e-2


def test_the_unused_rows_of_a_slab_may_hold_anything(vllm):
    weights, x = vllm.make_weights("bf16"), vllm.inputs(9)[0]
    routing = random_routing(9, vllm.EXPERTS, vllm.TOP_K)
    layers = vllm.behind_a_transport("bf16", weights, "batched")
    prepare = vllm.BatchedPrepareAndFinalize.prepare

    def with_garbage(*arguments, **keywords):
        slabs, scales, meta, *rest = prepare(*arguments, **keywords)
        slabs[torch.arange(slabs.shape[1]) >= meta.expert_num_tokens[: len(slabs), None]] = (
            torch.nan
        )
        return slabs, scales, meta, *rest

    with mock.patch.object(vllm.BatchedPrepareAndFinalize, "prepare", with_garbage):
        found = summed(layers, x, routing)
    assert relative_error(found, vllm.reference("bf16", weights)(x, routing)) < 1e-2


@each_format
def test_a_weight_on_the_input_counts_once(vllm, format):
    weights, x = vllm.make_weights("bf16"), vllm.inputs(9)[0]
    routing = random_routing(9, vllm.EXPERTS, 1)
    layers = vllm.behind_a_transport("bf16", weights, format, apply_router_weight_on_input=True)
    expected = vllm.reference("bf16", weights, weight_on_input=True)(x, routing)
    assert relative_error(summed(layers, x, routing), expected) < 1e-2


@each_format
def test_the_runner_routes_and_adds_the_shared_expert_on_each_rank(vllm, format):
    weights, (x, logits) = vllm.make_weights("bf16"), vllm.inputs(9)
    shared = torch.nn.Linear(vllm.HIDDEN, vllm.HIDDEN, dtype=torch.bfloat16)
    layers = vllm.behind_a_transport("bf16", weights, format, shared_experts=shared)
    found = sum(layer(x, logits).float() for layer in layers)
    expected = vllm.exact("bf16", weights, x, logits) + 2 * shared(x).detach()
    assert relative_error(found, expected) < 1e-2


@each_format
def test_an_idle_rank(vllm, format):
    layers = vllm.behind_a_transport("bf16", vllm.make_weights("bf16"), format)
    routing = random_routing(0, vllm.EXPERTS, vllm.TOP_K)
    assert summed(layers, vllm.inputs(0)[0], routing).shape == (0, vllm.HIDDEN)


@each_format
def test_no_batch_needs_a_kernel_that_the_first_call_missed(vllm, format):
    weights, prepare = vllm.make_weights("bf16"), vllm.BatchedPrepareAndFinalize.prepare

    def at_full_capacity(*arguments, **keywords):
        """As DeepEP's slabs always are."""
        slabs, *rest = prepare(*arguments, **keywords)
        return torch.nn.functional.pad(slabs, (0, 0, 0, 200 - slabs.shape[1])), *rest

    def call(tokens):
        summed([layer], vllm.inputs(tokens)[0], random_routing(tokens, vllm.EXPERTS, vllm.TOP_K))

    whole_slabs = mock.patch.object(vllm.BatchedPrepareAndFinalize, "prepare", at_full_capacity)
    with whole_slabs, kernels_asked_for("vllm.method") as asked:
        layer, _ = vllm.behind_a_transport("bf16", weights, format, capacity=200, max_tokens=200)
        call(5)
        warm = set(asked)
        for tokens in (*range(1, 200, 7), 200):
            call(tokens)
    assert warm and asked == warm
