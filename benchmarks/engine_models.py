"""The configs and random weights of `engine.py`'s models."""

from typing import Any

import torch

VOCABULARY = 4096  # of the checked models, and of every prompt
_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_SHARED = {
    "architectures": ["ExaoneMoeForCausalLM"],
    "model_type": "exaone_moe",
    "num_experts": 32,
    "first_k_dense_replace": 0,
    "num_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
QUANTIZATION = {
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *(f"model.layers.{n}.mlp.gate" for n in range(48))],
    },
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    },
}
# The standard deviations of the codes that `randomize` draws.
_FP8_CODES, _INT4_CODES = 64, 4.3


def config_of(model: str, *, small: bool, quantized: bool = True) -> dict[str, Any]:
    config = _QWEN | (_SHARED if model == "shared" else {})
    if small:
        config |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY}
    if quantized and model in QUANTIZATION:
        config["quantization_config"] = QUANTIZATION[model]
    return config


def randomize(model: torch.nn.Module) -> None:
    """Tokens stay distinct through the layers, so that the routing is spread out."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        weight = parameter.data
        deviation = 1 if "embed" in name else 0.002 if "o_proj" in name else 0.02
        if weight.dtype == torch.float8_e4m3fn:
            weight.copy_(torch.randn_like(weight, dtype=torch.bfloat16).clamp_(-7, 7) * _FP8_CODES)
        elif name.endswith("weight_packed"):
            codes = weight.view(torch.uint8).random_(1, 16)
            codes |= torch.randint_like(codes, 1, 16) << 4
        elif "weight_scale" in name:
            weight.fill_(deviation / (_FP8_CODES if name.endswith("_inv") else _INT4_CODES))
        elif "scale" in name or "norm" in name:
            weight.fill_(1)
        else:
            weight.normal_(0, deviation)
