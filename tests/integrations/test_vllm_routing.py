"""Routing fused in vLLM's real runner, on the CPU. It runs where vLLM is installed."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moekit import Routing
from moekit.backends.interface import Backend
from tests.integrations.launches import kernels_asked_for
from tests.support import relative_error

RULES = {
    "softmax": {},
    "sigmoid": {"scoring_func": "sigmoid", "renormalize": False},
    "bias": {"scoring_func": "sigmoid", "bias": True, "routed_scaling_factor": 2.5},
    "sqrtsoftplus": {"scoring_func": "sqrtsoftplus", "bias": True, "routed_scaling_factor": 1.5},
    "groups-max": {"groups": True, "renormalize": False, "routed_scaling_factor": 4.0},
    "groups-top2": {"groups": True, "scoring_func": "sigmoid", "bias": True},
}


def settings_of(vllm, *, bias=False, groups=False, **settings):
    if bias:
        settings["e_score_correction_bias"] = torch.randn(vllm.EXPERTS, device=vllm.DEVICE) / 4
    if groups:
        settings |= {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    return settings


def with_a_gpus_router(vllm, weights, **settings):
    """Those routers' kernels need a GPU, so an unfused call of the layer raises."""
    from vllm.model_executor.layers.fused_moe.router import router_factory

    with mock.patch.object(router_factory, "current_platform") as platform:
        platform.is_cpu.return_value = False
        return vllm.Layer("bf16", **settings).load(weights)


@contextlib.contextmanager
def stock_routing(layer, x):
    """Stands in for the kernel of vLLM's router, with a routing of holes."""
    ids = torch.full((len(x), layer.runner.router.top_k), -1, dtype=torch.int32)
    kind = type(layer.runner.router)
    with mock.patch.object(kind, "_compute_routing", return_value=(ids.float(), ids)) as kernel:
        yield kernel


# vLLM has only compiled kernels for sqrtsoftplus, which the test on a GPU compares.
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "sqrtsoftplus"])
def test_a_fused_rule_matches_vllms_cpu_router(vllm, rule):
    weights, (x, logits) = vllm.make_weights("bf16"), vllm.inputs(33)
    settings = settings_of(vllm, **RULES[rule])
    layer = with_a_gpus_router(vllm, weights, **settings)
    with stock_routing(layer, x) as kernel:
        found = layer(x, logits)
    kernel.assert_not_called()
    with torch.compiler.set_stance("force_eager"):
        chosen, ids = vllm.Layer("bf16", **settings).runner.router.select_experts(x, logits)
    assert relative_error(found, vllm.reference("bf16", weights)(x, Routing(ids, chosen))) < 1e-2


def test_the_shared_expert_counts_once(vllm):
    weights, (x, logits) = vllm.make_weights("bf16"), vllm.inputs(2)
    shared = torch.nn.Linear(vllm.HIDDEN, vllm.HIDDEN, dtype=torch.bfloat16)
    layer = with_a_gpus_router(vllm, weights, shared_experts=shared)
    expected = vllm.exact("bf16", weights, x, logits) + shared(x).detach()
    assert relative_error(layer(x, logits), expected) < 1e-2


def test_a_reloaded_selection_bias_is_followed(vllm):
    weights, (x, logits) = vllm.make_weights("bf16"), vllm.inputs(2)
    bias = torch.zeros(vllm.EXPERTS)
    layer = with_a_gpus_router(vllm, weights, e_score_correction_bias=bias)
    layer(x, logits)
    bias[-2:] = 10
    expected = vllm.exact("bf16", weights, x, logits.masked_fill(bias == 0, -torch.inf))
    assert relative_error(layer(x, logits), expected) < 1e-2


@pytest.mark.parametrize(("tokens", "is_fused"), [(1, True), (2, True), (4, False)])
def test_a_batch_that_may_be_padded_keeps_vllms_router(vllm, tokens, is_fused):
    layer, (x, logits) = with_a_gpus_router(vllm, vllm.make_weights("bf16")), vllm.inputs(tokens)
    with stock_routing(layer, x):
        found = layer(x, logits, is_padding=torch.zeros(tokens, dtype=torch.bool))
    assert bool(found.any()) == is_fused


@pytest.mark.parametrize("how", ["capture", "replay", "wrapper"])
def test_whatever_watches_the_router_sees_every_call(vllm, how):
    layer, (x, logits) = with_a_gpus_router(vllm, vllm.make_weights("bf16")), vllm.inputs(1)
    layer(x, logits)
    router, watcher = layer.runner.router, mock.MagicMock()
    if how == "capture":
        router.set_capture_fn(watcher)
    elif how == "replay":
        router._routing_replay_out = watcher
    else:
        router.select_experts = watcher = mock.Mock(wraps=router.select_experts)
    with stock_routing(layer, x):
        assert not layer(x, logits).any()
    assert watcher.mock_calls


@pytest.mark.parametrize(
    "settings",
    [
        {"custom_routing_function": print},
        {"hash_indices_table": torch.zeros(4, 2, dtype=torch.int32)},
        {"e_score_correction_bias": torch.zeros(8, dtype=torch.bfloat16)},
        {"e_score_correction_bias": torch.zeros(8), "bias_vl": torch.zeros(8)},
        {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2},
        {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 2},
    ],
    ids=["custom", "hash", "16-bit-bias", "image-bias", "uneven-groups", "groups-of-one"],
)
def test_any_other_rule_keeps_vllms_router(vllm, settings):
    layer = with_a_gpus_router(vllm, vllm.make_weights("bf16"), **settings)
    x, logits = vllm.inputs(1)
    with stock_routing(layer, x):
        assert not layer(x, logits).any()


def test_batch_invariance_keeps_one_router_for_all_sizes(vllm, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, (x, logits) = with_a_gpus_router(vllm, vllm.make_weights("bf16")), vllm.inputs(1)
    with stock_routing(layer, x):
        assert not layer(x, logits).any()


def test_neither_router_needs_a_kernel_that_the_first_call_missed(vllm):
    with kernels_asked_for("vllm.method") as asked:
        layer = with_a_gpus_router(vllm, vllm.make_weights("bf16"), max_tokens=200)
        layer(*vllm.inputs(5))
        warm = set(asked)
        for tokens in (2, *range(1, 200, 7), 200):
            x, logits = vllm.inputs(tokens)
            layer(x, logits)
            with stock_routing(layer, x):
                layer(x, logits, is_padding=torch.zeros(tokens, dtype=torch.bool))
    assert warm and asked == warm


@pytest.fixture
def gemv():
    """In place of the GPU's kernel. It gives the token counts that it was called with."""
    counts = []

    def fuse_dense(backend, router, shared, dtype):
        return SimpleNamespace(
            before=lambda x: (counts.append(len(x)) or x @ router.weight.T, None)
        )

    with mock.patch.multiple(Backend, fuses_dense=8, fuse_dense=fuse_dense):
        yield counts


def with_a_gate(vllm, weights):
    layer = with_a_gpus_router(vllm, weights, gate=True)
    layer.runner.gate.cpu_linear = torch.nn.functional.linear
    return layer


def test_only_a_few_tokens_take_moekits_projection_and_hooks_see_them_all(vllm, gemv):
    weights, seen = vllm.make_weights("bf16"), []
    layer = with_a_gate(vllm, weights)
    layer(*vllm.inputs(33))
    gemv.clear()
    layer.runner.gate.register_forward_hook(lambda gate, x, logits: seen.append(logits[0]))
    for tokens in (1, 8, 9):
        x, unused = vllm.inputs(tokens)
        found, logits = layer(x, unused), x @ layer.runner.gate.weight.data.T
        assert relative_error(seen.pop(), logits) < 1e-2
        assert relative_error(found, vllm.exact("bf16", weights, x, logits)) < 1e-2
    assert gemv == [1, 8]


def test_a_replaced_gate_weight_is_followed(vllm, gemv):
    layer, (x, unused) = with_a_gate(vllm, vllm.make_weights("bf16")), vllm.inputs(1)
    layer(x, unused)
    gate = layer.runner.gate
    before = gate(x)[0]
    gate.weight.data = -gate.weight.data
    assert before.any() and torch.equal(gate(x)[0], -before)
