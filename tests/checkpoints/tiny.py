"""Tiny random transformers models of every family, and ways to rewrite their checkpoints."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import moekit

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 96

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
_DEEPSEEK = {
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
_LATENT_ATTENTION = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_NEMOTRON = {
    "layers_block_type": ["attention", "moe"],
    "head_dim": 32,
    "n_routed_experts": 8,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}

# Sizes are chosen so that a shape cannot tell a transposed weight from one that is not.
FAMILIES = {
    "mixtral": ("mixtral", {"intermediate_size": 32, "num_local_experts": 4}),
    "olmoe": ("olmoe", {"intermediate_size": 32, "num_experts": 8}),
    "granite": ("granitemoe", {"intermediate_size": 32, "num_local_experts": 8}),
    "qwen3": (
        "qwen3_moe",
        {
            "intermediate_size": 96,
            "moe_intermediate_size": 32,
            "num_experts": 8,
            "norm_topk_prob": True,
            "mlp_only_layers": [0],
        },
    ),
    "qwen3-next": ("qwen3_next", _LINEAR_ATTENTION),
    "qwen3.5": ("qwen3_5_moe_text", _LINEAR_ATTENTION),
    "deepseek-v2": (
        "deepseek_v2",
        {**_DEEPSEEK, **_LATENT_ATTENTION, "topk_method": "group_limited_greedy", "mlp_bias": True},
    ),
    "deepseek-v3": ("deepseek_v3", {**_DEEPSEEK, **_LATENT_ATTENTION}),
    "deepseek-v4": (
        "deepseek_v4",
        {
            "moe_intermediate_size": 32,
            "n_routed_experts": 8,
            "mlp_layer_types": ["hash_moe", "moe"],
            "num_key_value_heads": 1,
            "head_dim": 32,
            "q_lora_rank": 32,
            "o_lora_rank": 32,
            "o_groups": 2,
            "swiglu_limit": 6.0,
        },
    ),
    "glm-4.5": ("glm4_moe", {**_DEEPSEEK, "n_group": 1, "topk_group": 1, "head_dim": 32}),
    "gpt-oss": ("gpt_oss", {"intermediate_size": 64, "num_local_experts": 8, "head_dim": 32}),
    "llama-4": (
        "llama4_text",
        {
            "intermediate_size": 32,
            "intermediate_size_mlp": 96,
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 2,
            "head_dim": 32,
        },
    ),
    "nemotron-3": ("nemotron_h", _NEMOTRON),
    "nemotron-3-latent": ("nemotron_h", {**_NEMOTRON, "moe_latent_size": 32, "mlp_bias": True}),
}


def tiny_config(family, **changes):
    model_type, settings = FAMILIES[family]
    return transformers.AutoConfig.for_model(model_type, **{**_COMMON, **settings, **changes})


def tiny_model(family, *, seed=0, **changes):
    torch.manual_seed(seed)
    return randomized(transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


@torch.no_grad()
def randomized(model):
    """Biases and hash tables start at zero, and default weights are too small to matter."""
    for block in blocks(model).values():
        # Gemma-4's block is its whole decoder layer.
        parts = ("router", "experts") if hasattr(block, "self_attn") else ""
        for name, tensor in block.state_dict().items():
            if not name.startswith(parts):
                continue
            if name.endswith("tid2eid"):
                experts = len(block.gate.weight)
                tensor.copy_(torch.rand(len(tensor), experts).argsort(1)[:, : tensor.shape[1]])
            else:
                tensor.normal_(std=0.3 if "bias" in name else 0.1)
    return model.eval()


def blocks(model):
    """transformers' own MoE blocks, by layer."""
    return {
        int(re.findall(r"\d+", path)[-1]): module
        for path, module in model.named_modules()
        if hasattr(module, "experts")
    }


def moekit_layers(model):
    return [module for module in model.modules() if isinstance(module, moekit.MoE)]


def block_inputs(hidden=64):
    """Rows of growing size, the last ones far past every clamp, and their token ids."""
    x = torch.randn(2, 12, hidden) * torch.logspace(-0.5, 1, 12)[:, None]
    return x, torch.randint(VOCABULARY, (2, 12))


@torch.no_grad()
def run_block(block, x, token_ids):
    output = block(x, token_ids) if hasattr(block, "is_hash") else block(x)
    return (output[0] if isinstance(output, tuple) else output).view(x.shape)


@torch.no_grad()
def logits(model):
    ids = torch.randint(3, VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(1))
    return model(ids.to(model.device), use_cache=False).logits


def read_checkpoint(folder):
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    copies = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def saved(model, folder, **keywords):
    model.save_pretrained(folder, **keywords)
    return folder
