"""Every family against transformers' own blocks."""

import pytest
import torch
import transformers

import moekit
from tests.checkpoints import tiny
from tests.support import relative_error

TOLERANCE = 1e-4
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def assert_layers_match(model, folder):
    x, token_ids = tiny.block_inputs()
    for index, block in tiny.blocks(model).items():
        found = moekit.load_layer(folder, index)(x, token_ids=token_ids)
        assert relative_error(found, tiny.run_block(block, x, token_ids)) < TOLERANCE


@every_family
@pytest.mark.parametrize(
    "keywords",
    [{}, {"max_shard_size": "40KB"}, {"save_original_format": False}],
    ids=["published", "sharded", "in-memory names"],
)
def test_a_saved_model_loads_to_the_same_outputs(family, keywords, tmp_path):
    model = tiny.tiny_model(family)
    tiny.saved(model, tmp_path, **keywords)
    assert_layers_match(model, tmp_path)
    loaded = moekit.load_model(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < TOLERANCE


@every_family
def test_a_patched_model_gives_the_same_outputs(family):
    model = tiny.tiny_model(family)
    x, token_ids = tiny.block_inputs()
    expected = [tiny.run_block(block, x, token_ids) for block in tiny.blocks(model).values()]
    logits = tiny.logits(model)
    assert moekit.patch(model) is model
    layers = [module for module in model.modules() if isinstance(module, moekit.MoE)]
    for layer, output in zip(layers, expected, strict=True):
        assert relative_error(layer(x, token_ids=token_ids).detach(), output) < TOLERANCE
    assert relative_error(tiny.logits(model), logits) < TOLERANCE


@every_family
def test_a_loaded_model_generates_what_transformers_does(family, tmp_path):
    model = tiny.tiny_model(family)
    loaded = moekit.load_model(tiny.saved(model, tmp_path))
    prompt = torch.randint(3, tiny.VOCABULARY, (2, 5))
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(loaded.generate(prompt, **settings), model.generate(prompt, **settings))


@every_family
def test_bfloat16_layers_stay_close(family, tmp_path):
    model = tiny.tiny_model(family).bfloat16()
    index, block = list(tiny.blocks(model).items())[-1]
    layer = moekit.load_layer(tiny.saved(model, tmp_path), index)
    x, token_ids = tiny.block_inputs()
    x = x.bfloat16()
    found = layer(x, token_ids=token_ids)
    expected = tiny.run_block(block.float(), x.float(), token_ids)
    assert found.dtype == torch.bfloat16
    # The median, since a near tie in 16-bit logits may send a token to another expert.
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 1e-2


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmoe", {"norm_topk_prob": True, "hidden_act": "gelu"}),
        ("qwen3", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("deepseek-v2", {"topk_method": "greedy"}),
        ("deepseek-v3", {"norm_topk_prob": False, "n_shared_experts": 0}),
        ("llama-4", {"num_experts_per_tok": 2}),
        ("nemotron-3", {"n_group": 2, "topk_group": 1}),
    ],
)
def test_each_setting_of_a_config_is_honoured(family, changes, tmp_path):
    model = tiny.tiny_model(family, **changes)
    assert_layers_match(model, tiny.saved(model, tmp_path))


@pytest.mark.parametrize("family", ["deepseek-v4", "gpt-oss"])
def test_the_inputs_reach_the_clamps(family):
    block = tiny.blocks(tiny.tiny_model(family))[1]
    x, token_ids = tiny.block_inputs()
    clamped = tiny.run_block(block, x, token_ids)
    block.experts.limit = 1e9
    assert relative_error(tiny.run_block(block, x, token_ids), clamped) > 0.1


@pytest.mark.parametrize(
    ("family", "model_type", "vision"),
    [
        ("qwen3.5", "qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("llama-4", "llama4", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}),
    ],
)
def test_a_multimodal_checkpoint_gives_its_language_model(family, model_type, vision, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    if family == "llama-4":
        sizes |= dict.fromkeys(
            ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16
        )
    config = transformers.AutoConfig.for_model(
        model_type, text_config=tiny.tiny_config(family).to_dict(), vision_config=sizes | vision
    )
    model = tiny.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    assert_layers_match(model, tiny.saved(model, tmp_path))
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), expected) < TOLERANCE
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < TOLERANCE


def test_nemotron_loads_from_its_published_pattern_and_prefix(tmp_path):
    model = tiny.tiny_model("nemotron-3")
    config, tensors = tiny.read_checkpoint(tiny.saved(model, tmp_path))
    assert "backbone.layers.1.mixer.experts.7.up_proj.weight" in tensors
    config = {
        key: one for key, one in config.items() if key not in ("layers_block_type", "layer_types")
    }
    tiny.write_checkpoint(tmp_path, config | {"hybrid_override_pattern": "*E"}, tensors)
    assert_layers_match(model, tmp_path)
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), tiny.logits(model)) < TOLERANCE


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_multi_token_prediction_layer_is_left_out(tmp_path):
    model = tiny.tiny_model("deepseek-v3")
    config, tensors = tiny.read_checkpoint(tiny.saved(model, tmp_path))
    tensors |= {name.replace("layers.1.", "layers.2."): one for name, one in tensors.items()}
    config |= {key: 1 for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in config}
    loaded = moekit.load_model(tiny.write_checkpoint(tmp_path, config, tensors))
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < TOLERANCE


@pytest.mark.parametrize("family", ["olmoe", "granite", "gpt-oss"])
def test_gate_and_up_are_not_swapped_however_they_are_stored(family, tmp_path):
    """Literals, since a reference could share the swap: the gate is 1 and up is 2."""
    config = tiny.tiny_config(
        family, hidden_size=2, intermediate_size=2, num_attention_heads=1, num_key_value_heads=1
    ).to_dict()
    config = {key: one for key, one in config.items() if "experts" not in key}
    config |= {"num_experts": 1, "num_experts_per_tok": 1}
    gate, up, eye = torch.eye(2), 2 * torch.eye(2), torch.eye(2)
    if family == "olmoe":
        block, expected = "mlp", 1.4621
        weights = {"gate": gate, "up": up, "down": eye}
        tensors = {f"experts.0.{name}_proj.weight": one for name, one in weights.items()}
        tensors["gate.weight"] = eye[:1]
    elif family == "granite":
        block, expected = "block_sparse_moe", 1.4621
        tensors = {
            "input_linear.weight": torch.cat([gate, up])[None],
            "output_linear.weight": eye[None],
            "router.layer.weight": eye[:1],
        }
    else:
        block, expected = "mlp", 2.5374  # sigmoid(1.702) * (2 + 1)
        tensors = {
            "experts.gate_up_proj": torch.tensor([[[1.0, 2, 0, 0], [0, 0, 1, 2]]]),
            "experts.gate_up_proj_bias": torch.zeros(1, 4),
            "experts.down_proj": eye[None],
            "experts.down_proj_bias": torch.zeros(1, 2),
            "router.weight": eye[:1],
            "router.bias": torch.zeros(1),
        }
    tensors = {f"model.layers.0.{block}.{name}": one for name, one in tensors.items()}
    layer = moekit.load_layer(tiny.write_checkpoint(tmp_path, config, tensors), 0)
    assert layer(torch.ones(1, 2))[0].tolist() == pytest.approx([expected] * 2, abs=1e-4)
