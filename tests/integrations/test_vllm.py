"""The plug-in in vLLM's real layer and loader, on the CPU. It runs where vLLM is installed."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moekit import Activation, MoEError, Routing
from tests.integrations.dialects import FORMATS
from tests.support import build, random_routing, relative_error


def error(vllm, layer, weights, *, size=1, **arguments):
    """Of the routed experts, with some ids of -1 as vLLM's padding has."""
    x, routing = size * vllm.inputs(9)[0], random_routing(9, vllm.EXPERTS, vllm.TOP_K)
    routing.ids[0], routing.ids[1, 0] = -1, -1
    found = layer.experts.forward_modular(x, routing.weights, routing.ids)
    assert not found[0].any()
    return relative_error(found, vllm.reference(layer.dialect, weights, **arguments)(x, routing))


@pytest.mark.parametrize("dialect", FORMATS)
def test_the_loader_fills_weights_that_moekit_runs_without_a_copy(vllm, dialect):
    weights = vllm.make_weights(dialect)
    layer = vllm.Layer(dialect).load(weights)
    assert error(vllm, layer, weights) < 1e-2
    borrowed = layer.experts.quant_method._borrow(layer.experts)
    held = {one.untyped_storage().data_ptr() for one in layer.experts.parameters()}
    for name, tensor in borrowed.named_buffers():
        assert tensor.untyped_storage().data_ptr() in held, name


@pytest.mark.parametrize("dialect", ["gptq", "gptq-int8", "awq", "compressed-w8a16"])
def test_converted_weights_stay_in_the_memory_that_the_loader_filled(vllm, dialect):
    layer = vllm.Layer(dialect)
    weights = [one for one in layer.experts.parameters() if one.nbytes > 2**18]
    before = [(one.data_ptr(), one.nbytes) for one in weights]
    layer.load(vllm.make_weights(dialect))
    after = [(one.data_ptr(), one.nbytes) for one in layer.experts.parameters()]
    assert len(before) == 2
    assert [one for one in after if one[1] > 2**18] == before


@pytest.mark.parametrize("dialect", FORMATS)
def test_two_tensor_parallel_ranks_sum_to_the_layer(vllm, dialect):
    # gpt-oss's loader gives the ranks five groups and four.
    size = 288 if dialect == "gpt-oss" else vllm.INTERMEDIATE
    weights, (x, logits) = vllm.make_weights(dialect, size), vllm.inputs(9)
    ranks = [
        vllm.Layer(dialect, intermediate=size, parallel={"tp_size": 2, "tp_rank": rank})
        for rank in range(2)
    ]
    found = sum(layer.load(weights)(x, logits).float() for layer in ranks)
    assert relative_error(found, vllm.exact(dialect, weights, x, logits)) < 1e-2


@pytest.mark.parametrize(
    ("dialect", "part"),
    [
        ("modelopt-nvfp4", "global_scale"),
        ("compressed-nvfp4", "global_scale"),
        ("fp8-tensor", "scale"),
    ],
)
def test_gate_and_up_keep_their_own_scales(vllm, dialect, part):
    weights = vllm.make_weights(dialect)
    getattr(weights["up"], part).copy_(4 * getattr(weights["gate"], part))
    assert error(vllm, vllm.Layer(dialect).load(weights), weights) < 1e-2


def test_a_bias_that_gptq_loads_is_kept(vllm):
    weights = vllm.make_weights("gptq", bias=True)
    assert error(vllm, vllm.Layer("gptq", has_bias=True).load(weights), weights) < 1e-2


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize(
    "dialect",
    [
        *("bf16", "fp8", "fp8-tensor", "modelopt-nvfp4", "compressed-nvfp4", "compressed-w8a16"),
        *("compressed-int4-asymmetric", "gptq", "awq", "gpt-oss"),
    ],
)
def test_a_reload_reaches_the_tensors_that_a_graph_would_have_captured(vllm, dialect, mode):
    from vllm.model_executor.model_loader.reload import direct, layerwise

    first, second = vllm.make_weights(dialect), vllm.make_weights(dialect)
    layer = vllm.Layer(dialect)
    model, method = torch.nn.ModuleList([layer.experts]), layer.experts.quant_method
    if mode == "layerwise":
        layerwise.record_metadata_for_reloading(model)
    else:
        direct.record_checkpoint_layout(model)
    error(vllm, layer.load(first), first)
    with layer.context():
        if mode == "layerwise":
            layerwise.initialize_layerwise_reload(model)
            layer.fill(second)
            layerwise.finalize_layerwise_processing(model, None)
        else:
            direct.begin_direct_reload(model)
            layer.load(second)
    with mock.patch.object(method, "_borrow", side_effect=AssertionError):
        assert error(vllm, layer, second) < 1e-2


@pytest.mark.parametrize("dialect", FORMATS)
def test_the_load_balancer_moves_all_of_an_expert(vllm, dialect):
    weights = vllm.make_weights(dialect)
    layer = vllm.Layer(dialect, enable_eplb=True, parallel={"enable_eplb": True}).load(weights)
    error(vllm, layer, weights)
    for rows in layer.experts.get_expert_weights():
        rows.data.view(torch.uint8).copy_(rows.data.view(torch.uint8).roll(-1, 0))
    moved = torch.arange(vllm.EXPERTS).roll(-1)
    assert error(vllm, layer, weights, expert_map=moved) < 1e-2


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


def test_swigluoai_rows_are_interleaved_and_biased(vllm):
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


def lines_of(caplog, call):
    from vllm.logger import _print_info_once

    _print_info_once.cache_clear()
    logger = logging.getLogger("vllm.moekit")
    with mock.patch.multiple(logger, handlers=[caplog.handler], propagate=False):
        with caplog.at_level(logging.INFO, "vllm.moekit"):
            result = call()
    return [one.message for one in caplog.records if one.name == logger.name], result


def lines_for_two_layers(vllm, caplog, dialect, **settings):
    """And whether the second layer's method is vLLM's own."""
    lines, layers = lines_of(caplog, lambda: [vllm.Layer(dialect, **settings) for _ in range(2)])
    return lines, type(layers[1].experts.quant_method).__module__.startswith("vllm.")


@pytest.mark.parametrize(
    ("dialect", "what"),
    [("fp8", "Fp8MoEMethod (fp8-block)"), ("gpt-oss", "GptOssMxfp4MoEMethod (mxfp4)")],
)
def test_one_line_says_that_moekit_runs_the_experts(vllm, caplog, dialect, what):
    lines, is_stock = lines_for_two_layers(vllm, caplog, dialect)
    assert lines == [f"moekit runs the experts of {what}"]
    assert not is_stock


def setting(section, **values):
    return {"configure": lambda config: vars(getattr(config, section)).update(values)}


_SPREAD = {"use_ep": True, "dp_size": 2, "ep_size": 2}
_LEFT = [
    ("moe-wna16", {}, "moekit does not read the weights of this method"),
    ("compressed-int4-256", {}, "symmetric INT4 with a group size of 256"),
    ("mxfp4", {"intermediate": 288, "parallel": {"tp_size": 2}}, "144 cuts a scale group"),
    ("bf16", {"activation": "gelu", "swiglu_limit": 3.0}, "activation 'gelu' takes no"),
    ("fp8", {"activation": "swigluoai"}, "its quantized gate and up are interleaved"),
    ("bf16", {"backend": "triton"}, "--moe-backend is triton"),
    ("bf16", setting("load_config", load_format="ipc_cache"), "--load-format ipc_cache"),
    ("bf16", setting("kernel_config", monokernel=True), "the model's decode kernels"),
    ("bf16", setting("parallel_config", enable_elastic_ep=True), "elastic expert parallelism"),
    ("bf16", {"parallel": _SPREAD | {"all2all_backend": "moonep"}}, "backend is moonep"),
]


@pytest.mark.parametrize(("dialect", "settings", "reason"), _LEFT, ids=[one[2] for one in _LEFT])
def test_one_line_says_why_vllm_runs_the_experts(vllm, caplog, dialect, settings, reason):
    (line,), is_stock = lines_for_two_layers(vllm, caplog, dialect, **settings)
    assert line.startswith("moekit leaves the experts of ") and reason in line
    assert is_stock


def test_a_models_own_class_of_experts_is_left_with_one_line(vllm, caplog):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    own = type("OwnExperts", (RoutedExperts,), {})
    (line,), is_stock = lines_for_two_layers(vllm, caplog, "bf16", routed_experts_cls=own)
    assert line.startswith("moekit leaves the experts of OwnExperts to vLLM")
    assert is_stock


@pytest.mark.parametrize(
    ("is_moe", "has_layer", "beginnings"),
    [
        (True, True, ["moekit runs the experts"]),
        (True, False, ["moekit leaves the experts of ModuleList"]),
        (False, False, []),
    ],
    ids=["vllms-layer", "own-kernels", "dense"],
)
def test_an_moe_model_has_its_line_whatever_it_is_built_of(
    vllm, caplog, is_moe, has_layer, beginnings
):
    from vllm.model_executor.model_loader import base_loader, get_model_loader

    def initialize(**_):
        return torch.nn.ModuleList([vllm.Layer("bf16").runner] if has_layer else [])

    config = vllm.VllmConfig()
    create = get_model_loader(config.load_config).create_model
    with mock.patch.multiple(
        base_loader, initialize_model=initialize, log_online_quantization=mock.Mock()
    ):
        lines, model = lines_of(
            caplog, lambda: create(vllm_config=config, model_config=SimpleNamespace(is_moe=is_moe))
        )
    assert len(model) == has_layer
    assert len(lines) == len(beginnings) and all(map(str.startswith, lines, beginnings))


def test_gpt_oss_in_a_format_that_its_loader_finds_by_the_methods_name_is_left(vllm, caplog):
    config = vllm.quantization("compressed-int4")
    (line,), is_stock = lines_for_two_layers(vllm, caplog, "gpt-oss", quant_config=config)
    assert "gpt-oss's loader" in line and is_stock


def test_a_strict_activation_scheme_is_obeyed(vllm, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    (line,), is_stock = lines_for_two_layers(vllm, caplog, "fp8")
    assert "VLLM_STRICT_QUANT_SCHEME" in line and is_stock


@pytest.mark.parametrize("is_blackwell", [False, True])
def test_a_model_with_its_own_decode_kernels_is_left_where_it_uses_them(vllm, is_blackwell):
    from moekit.integrations.vllm import limits

    config = SimpleNamespace(
        model_config=SimpleNamespace(architecture="FlintForCausalLM"),
        kernel_config=SimpleNamespace(monokernel=False),
    )
    with mock.patch.object(limits, "current_platform") as platform:
        platform.is_device_capability_family.return_value = is_blackwell
        assert limits._decodes_on_its_own(config) == is_blackwell


def test_models_compiled_with_and_without_the_plugin_are_cached_apart(vllm):
    from vllm import envs

    assert "MOEKIT_VLLM" in envs.compile_factors()


def test_registering_twice_is_harmless(vllm):
    from moekit.integrations.vllm import register

    register()
    assert type(vllm.Layer("bf16").experts).__name__ == "MoekitRoutedExperts"
