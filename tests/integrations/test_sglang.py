"""The plug-in in SGLang's real runner, on the CPU. It runs where SGLang is installed."""

import importlib.util
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moekit import Activation, MoEError, Routing
from moekit.integrations.sglang import register
from tests.integrations.installed import write_moekit_metadata
from tests.support import build, random_routing, random_rows, random_weights, relative_error

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """SGLang's classes, once it has found the plug-in through its entry point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEKIT_SGLANG", "1")
        patch.syspath_prepend(write_moekit_metadata(tmp_path_factory.mktemp("site")))
        from sglang.srt.plugins import load_plugins

        load_plugins()
        from sglang.srt.layers.moe import MoeRunner, MoeRunnerBackend, MoeRunnerConfig
        from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        def runner(**settings):
            made = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(**settings))
            made.fused_func = mock.Mock(name="SGLang's kernels, which need a GPU")
            return made

        def dispatched(x, routing):
            chosen = StandardTopKOutput(routing.weights, routing.ids, None)
            return StandardDispatchOutput(x, None, chosen)

        yield SimpleNamespace(runner=runner, dispatched=dispatched, Weights=TritonMoeQuantInfo)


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


@pytest.fixture
def routing():
    return random_routing(9, 4, 2, holes=0.2)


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
        ({}, {"use_int8_w8a8": True}, "it sets use_int8_w8a8"),
        ({}, {"use_fp8_w8a8": True}, "its FP8 scales are not in blocks"),
        ({}, {"a2_scale": torch.ones(4)}, "it sets a2_scale"),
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
    with caplog.at_level(logging.INFO, "moekit"):
        for _ in range(2):
            found = runner.run(sglang.dispatched(random_rows(9), routing), quant_info)
            assert found is runner.fused_func.return_value
    assert sum(f"to SGLang: {reason}" in message for message in caplog.messages) == 1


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
