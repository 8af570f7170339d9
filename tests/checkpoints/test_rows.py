"""`load_layer` for the rows that the other tests' families do not stand for, and routing keys."""

import pytest
import torch
from torch.nn import functional

import moekit
from moekit import MoEError
from tests.checkpoints import shrunk, tiny
from tests.checkpoints.test_families import assert_layers_match
from tests.checkpoints.test_refusals import change_config
from tests.support import relative_error

VISION = {"depth": 1, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v32", {"n_group": 2, "n_routed_experts": 8}),
        ("glm_moe_dsa", {}),
        ("glm4_moe_lite", {}),
        ("minimax_m2", {}),
        ("minimax_m3_vl_text", {}),
        ("mimo_v2_flash", {"routed_scaling_factor": 2.0}),
        ("laguna", {"moe_routed_scaling_factor": 2.5}),
    ],
)
def test_a_layer_matches_the_host_s_block(model_type, changes, tmp_path):
    model = shrunk.shrunk_model(model_type, **changes)
    assert_layers_match(model, tiny.saved(model, tmp_path))


@torch.no_grad()
def test_gemma_scales_its_router_s_input_and_each_expert(tmp_path, device):
    model = shrunk.shrunk_model("gemma4_text")
    layer, block = moekit.load_layer(tiny.saved(model, tmp_path), 1), tiny.blocks(model)[1]
    x = tiny.block_inputs()[0][0]
    _, weights, ids = block.router(x)
    assert (
        relative_error(layer.to(device)(x.to(device)).cpu(), block.experts(x, ids, weights)) < 1e-4
    )


def test_step_has_limits_for_each_layer_and_stacks_gate_and_up_apart(tmp_path):
    text = {
        **{
            "mlp_layer_types": ["sparse"] * 2,
            "sliding_window": 64,
            "moe_router_scaling_factor": 3.0,
        },
        **{"swiglu_limits": [0.0, 2.0], "swiglu_limits_shared": [3.0, 0.0]},
    }
    model = shrunk.multimodal_model("step3p7", text, {})
    _, tensors = tiny.read_checkpoint(tiny.saved(model, tmp_path))
    assert tensors["model.layers.1.moe.up_proj.weight"].dim() == 3
    assert_layers_match(model, tmp_path)


@pytest.mark.parametrize("transposed", [False, True], ids=["as saved", "as published"])
def test_qwen_vl_is_read_in_both_orientations_though_gate_and_up_are_square(transposed, tmp_path):
    rope = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    }
    model = shrunk.multimodal_model("qwen3_vl_moe", rope, VISION)
    config, tensors = model.config.to_dict(), model.state_dict()
    if transposed:
        tensors |= {name: one.mT for name, one in tensors.items() if ".experts." in name}
    assert_layers_match(model, tiny.write_checkpoint(tmp_path, config, tensors))
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), tiny.logits(model)) < 1e-4


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_kimi_is_deepseek_under_another_name(model_type, tmp_path):
    model = tiny.tiny_model("deepseek-v3")
    config, tensors = tiny.read_checkpoint(tiny.saved(model, tmp_path))
    config["model_type"] = "kimi_k2"
    if model_type == "kimi_k25":
        config = {"model_type": model_type, "text_config": config}
        tensors = {f"language_model.{name}": one for name, one in tensors.items()}
        tensors["mm_projector.proj.0.weight"] = torch.ones(2, 2)
    assert_layers_match(model, tiny.write_checkpoint(tmp_path, config, tensors))
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), tiny.logits(model)) < 1e-4


def test_minimax_m3_loads_whole_under_its_publisher_s_model_type(tmp_path):
    model = shrunk.shrunk_model("minimax_m3_vl_text")
    change_config(tiny.saved(model, tmp_path), model_type="minimax_m3")
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), tiny.logits(model)) < 1e-4


def test_a_limit_beyond_fp32_s_range_is_no_limit(tmp_path):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 8}
    model = tiny.tiny_model("nemotron-3", layers_block_type=["mamba", "moe"], **mamba)
    change_config(tiny.saved(model, tmp_path), time_step_limit=[0.0, 1e308])
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), tiny.logits(model)) < 1e-4


def test_kimi_k3_matches_a_loop(tmp_path):
    """transformers lacks it. Its experts work in a latent space, and their sum is normalized."""
    config = {
        **{"num_hidden_layers": 2, "hidden_size": 64, "routed_expert_hidden_size": 48},
        **{"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 2},
        **{"moe_intermediate_size": 16, "latent_moe_use_norm": True, "rms_norm_eps": 1e-5},
        **{"hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25},
        **{"moe_router_activation_func": "sigmoid", "moe_renormalize": True},
    }
    shapes = {
        **{"gate": (4, 64), "routed_expert_norm": (48,)},
        **{"routed_expert_down_proj": (48, 64), "routed_expert_up_proj": (64, 48)},
        **{f"shared_experts.{name}_proj": (32, 64) for name in ("gate", "up")},
        "shared_experts.down_proj": (64, 32),
        **{
            f"experts.{e}.w{n}": (48, 16) if n == 2 else (16, 48)
            for e in range(4)
            for n in (1, 2, 3)
        },
    }
    w, bias = {name: torch.randn(shape) / 4 for name, shape in shapes.items()}, torch.randn(4) / 4
    block = "language_model.model.layers.1.block_sparse_moe"
    tensors = {f"{block}.{name}.weight": one for name, one in w.items()}
    tensors[f"{block}.gate.e_score_correction_bias"] = bias
    tiny.write_checkpoint(tmp_path, {"model_type": "kimi_k3", "text_config": config}, tensors)

    def expert(row, *names):
        gate, up, down = (w[name].double() for name in names)
        g, u = gate @ row, up @ row
        return down @ (4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh())

    x, expected = torch.randn(8, 64), []
    for row in x.double():
        scores = (w["gate"].double() @ row).sigmoid()
        ids, latent = (scores + bias).topk(2).indices, w["routed_expert_down_proj"].double() @ row
        routes = (
            scores[e] * expert(latent, *(f"experts.{e}.w{n}" for n in (1, 3, 2))) for e in ids
        )
        total = sum(routes) / scores[ids].sum()
        total = functional.rms_norm(total, (48,), w["routed_expert_norm"].double(), 1e-5)
        shared = expert(row, *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")))
        expected.append(w["routed_expert_up_proj"].double() @ total + shared)
    assert relative_error(moekit.load_layer(tmp_path, 1)(x), torch.stack(expected)) < 1e-4


def test_deepseek_v4_routes_on_fp32_logits(tmp_path):
    model = tiny.tiny_model("deepseek-v4").bfloat16()
    layer, x = moekit.load_layer(tiny.saved(model, tmp_path), 1), torch.randn(512, 64).bfloat16()
    _, _, expected = tiny.blocks(model)[1].gate.float()(x.float())
    assert torch.equal(layer(x, return_routing=True)[1].ids.sort().values, expected.sort().values)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's config and tensors."""
    families = ("deepseek-v2", "deepseek-v3", "deepseek-v4", "mixtral")
    folders = {
        name: tiny.saved(tiny.tiny_model(name), tmp_path_factory.mktemp(name)) for name in families
    }
    return {name: tiny.read_checkpoint(folder) for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("family", "keys", "attribute", "value"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring", "softmax"),
        ("deepseek-v3", {"score_func": "sqrtsoftplus"}, "scoring", "sqrt-softplus"),
        ("deepseek-v2", {"scoring_func": "sigmoid"}, "scoring", "sigmoid"),
        (
            "deepseek-v2",
            {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
            "renormalize",
            True,
        ),
    ],
)
def test_a_routing_key_is_obeyed(family, keys, attribute, value, saved, tmp_path):
    change_config(tiny.write_checkpoint(tmp_path, *saved[family]), **keys)
    assert getattr(moekit.load_layer(tmp_path, 1).router, attribute) == value


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "scoring_func", "sigmoid"),
        ("mixtral", "norm_topk_prob", False),
        ("mixtral", "routed_scaling_factor", 2.5),
        ("mixtral", "topk_method", "noaux_tc"),
        ("mixtral", "moe_router_logit_softcapping", 30.0),
        ("deepseek-v2", "norm_topk_prob", True),
        ("deepseek-v3", "scoring_func", "tanh"),
        ("deepseek-v3", "topk_method", "greedy"),
        ("deepseek-v3", "use_routing_bias", False),
        ("deepseek-v3", "routed_scaling_factor", None),
        ("deepseek-v3", "norm_topk_prob", None),
        ("deepseek-v3", "n_group", None),
        ("deepseek-v4", "norm_topk_prob", False),
        ("deepseek-v4", "n_group", 4),
    ],
)
def test_a_routing_key_that_is_not_obeyed_is_refused(family, key, value, saved, tmp_path):
    config, tensors = saved[family]
    tiny.write_checkpoint(tmp_path, {"topk_group": 2, **config, key: value}, tensors)
    with pytest.raises(MoEError, match=key):
        moekit.load_layer(tmp_path, 1)


def test_patch_keeps_the_host_s_routing_and_names_the_key_that_it_ignores():
    model = tiny.tiny_model("deepseek-v3", scoring_func="softmax")
    expected = tiny.logits(model)
    with pytest.warns(UserWarning, match="scoring='sigmoid', whatever the config says"):
        moekit.patch(model)
    assert relative_error(tiny.logits(model), expected) < 1e-4


def test_a_setting_that_only_the_host_s_router_has_leaves_it_in_place(tmp_path):
    model = shrunk.shrunk_model("laguna", moe_router_logit_softcapping=0.5)
    loaded = moekit.load_model(tiny.saved(model, tmp_path))
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < 1e-4
