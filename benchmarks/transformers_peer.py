"""transformers' experts behind a plain top-k, for machines without vLLM. Weights stay in bf16."""

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moekit.measuring.workloads import Shape


def backends(shape: Shape, format: str) -> list[str]:
    """Not batched_mm, which copies an expert for every route."""
    return ["grouped_mm", "eager"] if shape.activation == "silu" and not shape.bias else []


class Layer:
    """Called with hidden states and router logits, it gives the output."""

    capturable = False

    def __init__(self, shape: Shape, format: str, backend: str, device: torch.device) -> None:
        config = Qwen3MoeConfig(
            num_experts=shape.experts,
            hidden_size=shape.hidden,
            moe_intermediate_size=shape.intermediate,
            experts_implementation=backend,
        )
        with device:
            self.experts = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
        for weight in self.experts.parameters():
            weight.normal_(std=0.02)
        self.top_k = shape.top_k

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        chosen, ids = logits.topk(self.top_k)
        return self.experts(x, ids, chosen.softmax(-1).to(x.dtype))
