"""The plug-in in SGLang's real runner, on the CPU. It runs where SGLang is installed."""

import logging

import pytest
import torch

from moekit import Activation, MoEError, Routing
from moekit.integrations.sglang import register
from tests.integrations.dialects import FORMATS
from tests.integrations.launches import kernels_asked_for
from tests.support import build, random_routing, random_rows, random_weights, relative_error

DIALECTS = [
    *("bf16", "fp8", "fp8-tensor", "modelopt-fp8", "compressed-fp8", "compressed-fp8-tensor"),
    *("compressed-fp8-channel", "compressed-int8", "compressed-int4", "gptq"),
]


def fused(sglang, weights, *, interleaved=False, **fields):
    def joined(gate, up):
        return up if gate is None else torch.stack([gate, up], 1 + interleaved).flatten(1, 2)

    gate, up, down = weights.get("gate"), weights["up"], weights["down"]
    if "up_bias" in weights:
        fields |= {"b13": joined(weights["gate_bias"], weights["up_bias"])}
        fields |= {"b2": weights["down_bias"]}
    if isinstance(up, torch.Tensor):
        return sglang.Weights(joined(gate, up), down, **fields)
    fields |= {"w13_scale": joined(gate.scale, up.scale), "w2_scale": down.scale}
    fields |= {"use_fp8_w8a8": True, "block_shape": [128, 128]}
    return sglang.Weights(joined(gate.data, up.data), down.data, **fields)


def run(sglang, runner, quant_info, x, routing):
    output = runner.run(sglang.dispatched(x, routing), quant_info).hidden_states
    runner.fused_func.assert_not_called()
    return output


def assert_left(sglang, runner, quant_info, routing, reason, caplog):
    with caplog.at_level(logging.INFO, "moekit"):
        for _ in range(2):
            found = runner.run(sglang.dispatched(random_rows(9), routing), quant_info)
            assert found is runner.fused_func.return_value
    assert sum(f"to SGLang: {reason}" in message for message in caplog.messages) == 1


@pytest.fixture(autouse=True)
def _nothing_logged_yet(sglang):
    from moekit.integrations.sglang.runner import _log_once

    _log_once.cache_clear()


@pytest.fixture
def routing():
    return random_routing(9, 4, 2, holes=0.2)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_loader_fills_weights_that_moekit_runs_without_a_copy(sglang, routing, dialect):
    weights, x = random_weights(hidden=256, format=FORMATS[dialect]), random_rows(9, 256)
    if FORMATS[dialect] == "fp8-tensor":  # SGLang would requantize one of the two
        weights["up"].scale.copy_(weights["gate"].scale)
    layer = sglang.loaded_layer(dialect, weights)
    found = layer.run_moe_core(sglang.dispatched(x.clone(), routing)).hidden_states
    assert relative_error(found, build("reference", weights)(x, routing)) < 1e-2
    held = {one.untyped_storage().data_ptr() for one in layer.parameters()}
    for name, tensor in (layer.scheme or layer.quant_method).runner.moekit._kept[1].named_buffers():
        assert tensor.untyped_storage().data_ptr() in held, name


def test_gpt_oss_runs_on_the_weights_that_sglang_dequantizes(sglang, routing, caplog):
    weights, x = random_weights(hidden=256, format="mxfp4", bias=True), 5 * random_rows(9, 256)
    layer = sglang.loaded_layer("gpt-oss", weights)
    with caplog.at_level(logging.INFO, "moekit"):
        found = layer.run_moe_core(sglang.dispatched(x.clone(), routing)).hidden_states
    assert "moekit runs the bfloat16 experts" in caplog.messages
    expected = build("reference", weights, activation="swiglu-oai")(x, routing)
    assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize("format", [None, "fp8-block"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("scale", [None, 2.5])
def test_the_routed_scale_counts_once_and_x_changes_only_if_asked(
    sglang, routing, format, inplace, scale
):
    weights, x = random_weights(intermediate=256, format=format), random_rows(9)
    given, runner = x.clone(), sglang.runner(inplace=inplace, routed_scaling_factor=scale)
    found = run(sglang, runner, fused(sglang, weights), given, routing)
    assert relative_error(found, (scale or 1) * build("reference", weights)(x, routing)) < 1e-2
    assert found is given if inplace else torch.equal(given, x)


@pytest.mark.parametrize("weighted", [False, True])
def test_no_combine_gives_each_route_without_the_routed_scale(sglang, routing, weighted):
    weights, x = random_weights(), random_rows(9)
    settings = {"no_combine_keep_router_weight": weighted, "routed_scaling_factor": 2.5}
    runner = sglang.runner(inplace=False, no_combine=True, **settings)
    expected = build("reference", weights).routes(x, routing)
    expected = expected * routing.weights.nan_to_num()[..., None] if weighted else expected
    assert relative_error(run(sglang, runner, fused(sglang, weights), x, routing), expected) < 1e-2


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"swiglu_limit": 10}, {"activation": Activation("silu", limit=10)}),
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "relu2", "is_gated": False}, {"activation": "relu2"}),
        (
            {"activation": "situ", "gemm1_alpha": 3.0, "gemm1_clamp_limit": 9.0},
            {"activation": Activation("situ", beta=3, limit=9)},
        ),
        ({"apply_router_weight_on_input": True}, {"weight_on_input": True}),
    ],
    ids=["clamp", "gelu", "no-gate", "situ", "weight-on-input"],
)
def test_no_setting_is_dropped(sglang, routing, settings, arguments):
    weights, x = random_weights(gated=settings.get("is_gated", True)), 10 * random_rows(9)
    expected = build("reference", weights, **arguments)(x, routing)
    found = run(sglang, sglang.runner(**settings), fused(sglang, weights), x, routing)
    assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        ("swiglu_gpt_oss_sigmoid_alpha", {"gemm1_alpha": 0.5}),
        (
            "swiglu_no_interleaved_with_alpha_and_limit",
            {"gemm1_alpha": 0.5, "gate_up_interleaved": False},
        ),
        ("_swiglu_silu_clamp_mul", {}),
    ],
    ids=["interleaved", "halves", "step"],
)
def test_clamped_gates_match_sglangs_own_functions(sglang, function, settings):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    weights, x = (
        fused(sglang, random_weights(1, bias=True, dtype=torch.float32)),
        torch.randn(9, 128),
    )
    alpha = [settings["gemm1_alpha"]] if settings else []
    with torch.compiler.set_stance("force_eager"):
        hidden = getattr(fused_moe, function)(
            x @ weights.w13_weight[0].T + weights.b13, *alpha, 1.0
        )
    routing = Routing(torch.zeros(9, 1, dtype=torch.int32), torch.ones(9, 1))
    found = run(sglang, sglang.runner(gemm1_clamp_limit=1.0, **settings), weights, x, routing)
    assert relative_error(found, hidden @ weights.w2_weight[0].T + weights.b2) < 1e-5


def test_weights_that_sglang_interleaves_in_place_are_read_so(sglang, routing):
    weights, x, runner = random_weights(), random_rows(9), sglang.runner(inplace=False)
    quant_info = fused(sglang, weights)
    before = run(sglang, runner, quant_info, x, routing)
    quant_info.w13_weight.copy_(fused(sglang, weights, interleaved=True).w13_weight)
    quant_info.fuse_swiglu_interleaved = True
    assert relative_error(run(sglang, runner, quant_info, x, routing), before) < 1e-2


def test_new_weights_are_followed(sglang, routing):
    x, runner = random_rows(9), sglang.runner(inplace=False)
    for weights in (random_weights(), random_weights()):
        found = run(sglang, runner, fused(sglang, weights), x, routing)
        assert relative_error(found, build("reference", weights)(x, routing)) < 1e-2


@pytest.mark.parametrize(
    "flags",
    [
        {"chunked_prefill_size": 300},
        {"chunked_prefill_size": -1, "max_prefill_tokens": 300},
        {"chunked_prefill_size": 150, "tp_size": 2, "attn_dp_size": 2},
    ],
    ids=["chunked", "unchunked", "data-parallel"],
)
@pytest.mark.parametrize("no_combine", [False, True])
def test_no_batch_needs_a_kernel_that_the_first_call_missed(sglang, flags, no_combine):
    runner, quant_info = sglang.runner(no_combine=no_combine), fused(sglang, random_weights())
    with sglang.launched(**flags), kernels_asked_for("sglang.runner") as asked:
        run(sglang, runner, quant_info, random_rows(5), random_routing(5, 4, 2))
        warm = set(asked)
        for tokens in (*range(1, 300, 7), 300):
            run(sglang, runner, quant_info, random_rows(tokens), random_routing(tokens, 4, 2))
    assert warm and asked == warm


def test_no_tokens(sglang):
    arguments = fused(sglang, random_weights()), random_rows(0), random_routing(0, 4, 2)
    assert run(sglang, sglang.runner(), *arguments).shape == (0, 128)


def test_a_dead_scale_is_refused(sglang, routing):
    weights = random_weights(format="fp8-block")
    weights["down"].scale[3] = 0
    with pytest.raises(MoEError, match="down of expert 3"):
        run(sglang, sglang.runner(), fused(sglang, weights), random_rows(9), routing)


@pytest.mark.parametrize(
    ("settings", "fields", "reason"),
    [
        ({}, {"use_mxfp8": True}, "it sets use_mxfp8"),
        ({}, {"use_int8_w8a8": True, "block_shape": [128, 128]}, "its INT8 scales are not per"),
        ({}, {"use_int8_w8a16": True}, "its zero points or unsigned INT8 codes"),
        ({}, {"use_int4_w4a16": True, "w13_zp": torch.ones(4)}, "its zero points or unsigned"),
        ({}, {"use_int4_w4a16": True, "block_shape": [0, 256]}, "its weights are symmetric INT4"),
        ({"no_combine_rows": True}, {}, "it sets no_combine_rows"),
        ({"activation": "silu_rounded"}, {}, "activation is 'silu-rounded'"),
        (
            {"activation": "relu2", "gemm1_clamp_limit": 3.0},
            {},
            "activation 'relu2' takes no limit",
        ),
    ],
)
def test_anything_else_is_left_to_sglang_with_one_line(
    sglang, routing, settings, fields, reason, caplog
):
    runner, quant_info = sglang.runner(**settings), fused(sglang, random_weights(), **fields)
    assert_left(sglang, runner, quant_info, routing, reason, caplog)


def test_scales_that_moekit_would_copy_are_left_to_sglang(sglang, routing, caplog):
    quant_info = fused(sglang, random_weights(format="fp8-block"))
    quant_info.w2_scale = quant_info.w2_scale.bfloat16()
    assert_left(sglang, sglang.runner(), quant_info, routing, "its bfloat16 scales", caplog)


def test_one_line_says_that_moekit_ran(sglang, routing, caplog):
    weights, runner = fused(sglang, random_weights(dtype=torch.float16)), sglang.runner()
    with caplog.at_level(logging.INFO, "moekit"):
        for _ in range(2):
            run(sglang, runner, weights, random_rows(9, dtype=torch.float16), routing)
    assert caplog.messages == ["moekit runs the float16 experts"]


def test_registering_twice_adds_one_hook(sglang):
    from sglang.srt.plugins.hook_registry import HookRegistry

    register()
    assert sum(map(len, HookRegistry._hooks.values())) == 1
