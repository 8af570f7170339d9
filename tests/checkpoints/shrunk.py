"""Every MoE model of the installed transformers, shrunk from its default config."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.checkpoints import tiny

_HAS_EXPERTS = re.compile(r"^class \w*(Experts|Mo[Ee])\(nn\.Module", re.MULTILINE)
LAYERS = 2
# The first pattern that matches a key gives its value.
_SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": tiny.VOCABULARY,
    r"pad_token_id": 0,
    r"(bos|eos)_token_id": 2,
    r"hidden_size|d_model": 64,
    r"num_hidden_layers|n_layers": LAYERS,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk|moe_top_k": 2,
    r"(num|num_local|n_routed|moe_num)_experts|zero_expert_num": 4,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*(intermediate_size\w*|ffn_hidden_size|expert_dim|latent_size)": 32,
    r".*(_heads|heads_per_\w+)|o_groups": 2,
    r"qk_(no|ro)pe_head_dim": 16,
    r".*(head_dim|lora_rank)|kv_channels|rotary_dim": 32,
    r"index_topk": 64,
    r"max_position_embeddings": 256,
}
# What the patterns cannot know.
_ROPE = {"head_dim": 16}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_CHANGES = {
    "axk1": _ROPE,
    "beam": _SPARSE,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8, "kv_n_heads": 2},
        "ffn_config": {"ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v3": _ROPE,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "flint": {"mlp_only_layers": []},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {**_ROPE, "num_layers": 1},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemotron_h": {"n_groups": 1},
    "qwen4_exp_text": {
        "full_attention_interval": 2,
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 16, "indexer_compress_ratio": 2},
    },
    "qwen4_moe_text": {"indexer_kv_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_moe_types():
    models = Path(transformers.__file__).parent / "models"
    # A multimodal type stands for the same language model as its text type.
    return [
        model_type
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if f"{model_type}_text" not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        for path in (models / model_type_to_module_name(model_type)).glob("modeling_*.py")
        if _HAS_EXPERTS.search(path.read_text(encoding="utf-8"))
    ]


def small_sizes(values):
    """New values for the sizes among `values`."""
    return {
        key: next(size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
        for key, value in values.items()
        if isinstance(value, int) and any(re.fullmatch(pattern, key) for pattern in _SIZES)
    }


def shrunk_config(model_type, **changes):
    """Of the language model alone. Lists of layers' kinds are left for it to derive again."""
    default = transformers.AutoConfig.for_model(model_type).get_text_config()
    changes = _CHANGES.get(default.model_type, {}) | changes
    return type(default)(**small_sizes(default.to_dict()) | changes)


@torch.no_grad()
def shrunk_model(model_type, *, seed=0, **changes):
    torch.manual_seed(seed)
    config = shrunk_config(model_type, **changes)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(one.numel() for one in outline.parameters()) < 2e7, "a size was not shrunk"
    return tiny.randomized(transformers.AutoModelForCausalLM.from_config(config))


def any_model(name, *, seed=0):
    """By one of `tiny`'s families, or by a model type."""
    return (tiny.tiny_model if name in tiny.FAMILIES else shrunk_model)(name, seed=seed)


@torch.no_grad()
def multimodal_model(model_type, text, vision, **outer):
    """With a small tower. `text` and `vision` are the settings that their sizes do not cover."""
    default = transformers.AutoConfig.for_model(model_type)
    parts = {
        name: small_sizes(getattr(default, name).to_dict()) | changes
        for name, changes in (("text_config", text), ("vision_config", vision))
    }
    config = transformers.AutoConfig.for_model(model_type, **parts, **outer)
    return tiny.randomized(transformers.AutoModelForImageTextToText.from_config(config))
