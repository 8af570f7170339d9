"""The CuTe DSL kernels for bf16 on Hopper: a sort, two grouped GEMMs and a sum in a fixed order."""

from typing import NamedTuple

import torch

from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.kernel import Kernel, PaddedRows
from moekit.backends.flashinfer.layout import Arrangement
from moekit.routing import Routing


class Tactic(NamedTuple):
    block_m: int
    up_block_n: int
    down_block_n: int
    swizzle: int = 1  # row tiles that the first GEMM runs on each pass over an expert's weights

    def nested(self) -> tuple[object, ...]:
        """As FlashInfer spells it."""
        up, down = (self.block_m, self.up_block_n), (self.block_m, self.down_block_n)
        return self.block_m, (up, self.swizzle), (down, (1, 1), False)


class CuteDslBf16(Kernel):
    name = "CuTe DSL bf16"
    architectures = (90,)
    functions = ("fused_moe.cute_dsl_fused_moe_bf16",)
    weights = rows = None
    arrangement = Arrangement(
        run=32, hidden_multiple=16, intermediate_multiple=32, output_multiple=16
    )

    def route_bytes(self) -> int:
        return 2 * (self.sizes.hidden + self.sizes.intermediate) + 64

    def variant(self, tokens: int, top_k: int) -> Tactic:
        """FlashInfer's own choice is 128x64 tiles for every batch, unless it has been tuned."""
        if tokens * top_k <= 48 * self.layer.global_experts:
            return Tactic(64, 128, 128)
        return Tactic(128, 256, 256, swizzle=8)

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        tokens, top_k = routing.ids.shape
        return library.function(self.functions[0])(
            x.data,
            routing.ids,
            routing.weights,
            self.tensors["gemm1_weight"],
            self.tensors["gemm2_weight"],
            num_experts=self.declared_experts(top_k),
            top_k=top_k,
            num_local_experts=self.layer.local_experts,
            use_fused_finalize=False,  # which would sum with bf16 atomics
            activation_type=self.activation_type(),
            tactic=self.variant(tokens, top_k).nested(),
        )
