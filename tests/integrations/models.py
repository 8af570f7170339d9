"""Tiny random models of the families that have transformers' experts interface."""

import torch
import transformers

from tests.checkpoints import tiny

_SMALL = {"intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 32}
_LOCAL = {"intermediate_size": 32, "num_local_experts": 4, "head_dim": 32}
_GROUPED = {**_SMALL, "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}

FAMILIES = {
    **{kind: settings for kind, settings in tiny.FAMILIES.values() if kind != "llama4_text"},
    "qwen2_moe": {**_SMALL, "num_experts": 4, "shared_expert_intermediate_size": 32},
    "phimoe": _LOCAL,
    "minimax_m2": _LOCAL,
    "granitemoeshared": {**_LOCAL, "shared_intermediate_size": 32},
    "flex_olmo": {"intermediate_size": 32, "num_experts": 4},
    "dots1": _GROUPED,
    "solar_open": _GROUPED,
    "ernie4_5_moe": {**_SMALL, "moe_num_experts": 4, "moe_k": 2},
    "hunyuan_v1_moe": {"intermediate_size": 32, "head_dim": 32, "num_experts": 4, "moe_topk": 2},
    "exaone_moe": {**_SMALL, "num_experts": 4, "layer_types": ["full_attention"] * 2},
}


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def tiny_model(family, *, implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(
        family, **{**tiny._COMMON, **FAMILIES[family], **changes}
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    tiny.randomized(model)
    with torch.no_grad():
        for experts in experts_of(model):
            # Large enough to reach every clamp.
            (experts.gate_up_proj if experts.has_gate else experts.up_proj).mul_(5)
    return model
