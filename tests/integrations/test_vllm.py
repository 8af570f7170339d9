"""The plug-in in vLLM's real layer and loader, on the CPU. It runs where vLLM is installed."""

import importlib
import importlib.util
import logging
from unittest import mock

import pytest
import torch

from moekit import Activation, MoEError, Routing
from tests.integrations.installed import write_moekit_metadata
from tests.support import build, random_routing, relative_error

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm") or torch.cuda.is_available(),
    reason="needs vLLM on its CPU platform",
)
DIALECTS = ["bf16", "fp8", "compressed-fp8", "modelopt-nvfp4", "compressed-nvfp4"]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """The helpers, once vLLM has found the plug-in through its entry point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("MOEKIT_VLLM", "1")
        patch.syspath_prepend(write_moekit_metadata(tmp_path_factory.mktemp("site")))
        helpers = importlib.import_module("tests.integrations.vllm_layers")
        # It prepares a whole engine for the CPU build, which this need not be.
        patch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", mock.Mock())
        helpers.load_general_plugins()
        yield helpers
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        destroy_model_parallel()
        destroy_distributed_environment()


def error(vllm, layer, weights, *, size=1, **arguments):
    """Of the routed experts, with some ids of -1 as vLLM's padding has."""
    x, routing = size * vllm.inputs(9)[0], random_routing(9, vllm.EXPERTS, vllm.TOP_K)
    routing.ids[0], routing.ids[1, 0] = -1, -1
    found = layer.experts.forward_modular(x, routing.weights, routing.ids)
    assert not found[0].any()
    return relative_error(found, build("reference", weights, **arguments)(x, routing))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_loader_fills_weights_that_moekit_runs_without_a_copy(vllm, dialect):
    weights = vllm.make_weights(dialect)
    layer = vllm.Layer(dialect).load(weights)
    assert error(vllm, layer, weights) < 1e-2
    borrowed = layer.experts.quant_method._borrow(layer.experts)
    held = {one.untyped_storage().data_ptr() for one in layer.experts.parameters()}
    for name, tensor in borrowed.named_buffers():
        assert tensor.untyped_storage().data_ptr() in held or name.endswith("global_scale")


@pytest.mark.parametrize("dialect", ["modelopt-nvfp4", "compressed-nvfp4"])
def test_gate_and_up_keep_their_own_global_scales(vllm, dialect):
    weights = vllm.make_weights(dialect)
    weights["up"].global_scale.copy_(4 * weights["gate"].global_scale)
    assert error(vllm, vllm.Layer(dialect).load(weights), weights) < 1e-2


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_second_load_reaches_the_tensors_that_a_graph_would_have_captured(vllm, dialect):
    first, second = vllm.make_weights(dialect), vllm.make_weights(dialect)
    layer = vllm.Layer(dialect).load(first)
    error(vllm, layer, first)
    layer.load(second).load(second)
    with mock.patch.object(layer.experts.quant_method, "_borrow", side_effect=AssertionError):
        assert error(vllm, layer, second) < 1e-2


def test_a_parameter_that_vllm_replaces_is_followed(vllm):
    weights = vllm.make_weights("bf16")
    layer = vllm.Layer("bf16").load(weights)
    error(vllm, layer, weights)
    layer.experts.w2_weight.data = weights["down"] = -weights["down"]
    assert error(vllm, layer, weights) < 1e-2


def test_a_dead_scale_is_refused_by_layer_and_expert(vllm):
    weights = vllm.make_weights("modelopt-nvfp4")
    weights["down"].global_scale[3] = 0
    layer = vllm.Layer("modelopt-nvfp4").load(weights)
    with pytest.raises(MoEError, match=r"layers\.0\.mlp\.experts: down of expert 3"):
        error(vllm, layer, weights)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"swiglu_limit": 10.0}, Activation("silu", limit=10)),
        ({"activation": "gelu_tanh"}, Activation("gelu-tanh")),
        ({"activation": "swiglustep"}, Activation("swiglu-step", limit=7)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 5.0},
            Activation("swiglu-oai", limit=5, alpha=1, beta=0),
        ),
        (
            {"activation": "situ", "activation_situ_beta": 3.0, "activation_situ_linear_beta": 9.0},
            Activation("situ", beta=3, limit=9),
        ),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_an_activations_parameters_are_not_dropped(vllm, settings, activation):
    weights = vllm.make_weights("bf16")
    layer = vllm.Layer("bf16", **settings).load(weights)
    assert error(vllm, layer, weights, size=10, activation=activation) < 1e-2


def test_gpt_oss_rows_are_interleaved_and_biased(vllm):
    stored = vllm.make_weights("bf16", bias=True)
    layer = vllm.Layer("bf16", activation="swigluoai", has_bias=True).load(stored)
    weights = dict(stored)
    for suffix in ("", "_bias"):
        both = torch.cat([stored[f"gate{suffix}"], stored[f"up{suffix}"]], 1)
        weights[f"gate{suffix}"], weights[f"up{suffix}"] = both[:, ::2], both[:, 1::2]
    assert error(vllm, layer, weights, activation="swiglu-oai") < 1e-2


def test_weights_on_the_input(vllm):
    weights = vllm.make_weights("bf16")
    layer = vllm.Layer("bf16", apply_router_weight_on_input=True).load(weights)
    assert error(vllm, layer, weights, weight_on_input=True) < 1e-2


def test_global_ids_go_through_the_expert_map(vllm):
    weights = vllm.make_weights("bf16")
    layer = vllm.Layer("bf16").load(weights)
    # Its last entry is live, so an id of -1 that wrapped would show.
    layer.experts._expert_map = placement = torch.tensor([-1, -1, -1, -1, 0, 1, 2, 3]).int()
    assert error(vllm, layer, weights, expert_map=placement) < 1e-2


@pytest.mark.parametrize("mode", ["ROUTER", "OUTPUT"])
def test_the_routed_scale_and_the_shared_expert_each_count_once(vllm, mode):
    from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

    weights, (x, logits) = vllm.make_weights("bf16"), vllm.inputs(9)
    shared = torch.nn.Linear(vllm.HIDDEN, vllm.HIDDEN, dtype=torch.bfloat16)
    layer = vllm.Layer(
        "bf16",
        use_grouped_topk=True,
        num_expert_group=2,
        topk_group=2,
        routed_scaling_factor=2.5,
        routed_scale_mode=RoutedScaleMode[mode],
        shared_experts=shared,
    ).load(weights)
    top, ids = logits.topk(vllm.TOP_K)
    expected = 2.5 * build("reference", weights)(x, Routing(ids, top.softmax(1))) + shared(x)
    with torch.compiler.set_stance("force_eager"):
        assert relative_error(layer(x, logits), expected.detach()) < 1e-2


def test_no_tokens(vllm):
    layer = vllm.Layer("bf16").load(vllm.make_weights("bf16"))
    routing = random_routing(0, vllm.EXPERTS, vllm.TOP_K)
    found = layer.experts.forward_modular(vllm.inputs(0)[0], routing.weights, routing.ids)
    assert found.shape == (0, vllm.HIDDEN)


@pytest.mark.parametrize(
    ("dialect", "settings", "line"),
    [
        ("fp8", {}, "moekit runs the experts of Fp8MoEMethod (fp8-block)"),
        ("fp8-tensor", {}, "of Fp8MoEMethod to vLLM: its format is not"),
        (
            "bf16",
            {"activation": "gelu", "swiglu_limit": 3.0},
            "to vLLM: activation 'gelu' takes no",
        ),
        ("fp8", {"activation": "swigluoai"}, "to vLLM: its quantized gate and up are interleaved"),
    ],
)
def test_one_line_says_who_runs_the_experts(vllm, dialect, settings, line, caplog):
    from vllm.logger import _print_info_once

    _print_info_once.cache_clear()
    logger = logging.getLogger("vllm.moekit")
    with mock.patch.multiple(logger, handlers=[caplog.handler], propagate=False):
        with caplog.at_level(logging.INFO, "vllm.moekit"):
            layers = [vllm.Layer(dialect, **settings) for _ in range(2)]
    assert sum(line in message for message in caplog.messages) == 1
    method = type(layers[0].experts.quant_method)
    assert method.__module__.startswith("vllm.") == ("to vLLM" in line)


def test_registering_twice_is_harmless(vllm):
    from moekit.integrations.vllm import register

    register()
    assert type(vllm.Layer("bf16").experts).__name__ == "MoekitRoutedExperts"
