"""Colonels: Hopper kernels that fuse both GEMMs, of which each tactic compiles from one file.

They add to the output with bf16 atomics, once for each route and tile of the intermediate size.
"""

from typing import Any, ClassVar

import torch

from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.kernel import MOST_TOKENS, Kernel, PaddedRows, bucket
from moekit.backends.flashinfer.layout import Arrangement
from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.routing import Routing


class _Colonels(Kernel):
    architectures = (90,)
    # FlashInfer's names.
    variant: ClassVar[str]
    quant_format: ClassVar[str]
    view: ClassVar[str]

    def __init__(self, layer: Description) -> None:
        super().__init__(layer)
        self._api = library.module("fused_moe")
        activation = self._api.ReLU2() if layer.gate is None else self._api.SwiGLU()
        names = {"gemm1_weight": "w1", "gemm2_weight": "w2"}
        names |= {"gemm1_scale": "w1_scale", "gemm2_scale": "w2_scale"}
        view = {names[name]: tensor for name, tensor in self.tensors.items()}
        self._weights = self._api.MoEWeightPack(
            native_views={self.view: {**view, "activation": activation}}
        )
        self._activation = activation
        self._runners: dict[tuple[int, int], Any] = {}

    def describe(self) -> list[str]:
        return [*super().describe(), "sums: bf16 atomics, so the last bits vary between calls"]

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        tokens, top_k = routing.ids.shape
        block_m = 16 if bucket(tokens) * top_k <= 16 * self.layer.local_experts else 64
        if (top_k, block_m) not in self._runners:
            self._runners[top_k, block_m] = self._runner(top_k, block_m)
        rows = self._api.MoEActivationPack(
            hidden_states_q=x.data,
            # The kernel wants them row-major, and transposes them back.
            hidden_states_scale=None if x.block_scale is None else x.block_scale.T,
            topk_ids=routing.ids,
            topk_weights=routing.weights,
        )
        return self._runners[top_k, block_m](rows, self._weights)

    def _runner(self, top_k: int, block_m: int) -> Any:
        """With one tactic: FlashInfer would otherwise compile hundreds when it tunes."""
        api, layer = self._api, self.layer
        # As many stages as fit in shared memory. Without a gate, each is twice as large.
        stages = 2 if layer.gate is None else 4
        tactic = api.ColonelsTactic(
            variant=self.variant, block_m=block_m, block_n=32, warp_n=8, stages=stages
        )
        format = api.QuantFormat[self.quant_format]
        backend = library.function(self.functions[0])(tactics=(tactic,))
        config = api.MoEConfig(
            routing=api.RoutingConfig(num_experts=self.declared_experts(top_k), top_k=top_k),
            quant=api.QuantConfig(weight=format, activation=format),
            experts=api.ExpertConfig(
                intermediate_size=self.sizes.intermediate, local_num_experts=layer.local_experts
            ),
            activation=self._activation,
            backend=api.BackendOptions(candidates=(backend,)),
            execution=api.ExecutionConfig(tune_max_num_tokens=MOST_TOKENS),
        )
        return api.MoELayer(config, layer.device)


class ColonelsBf16(_Colonels):
    name = "Colonels bf16"
    functions = ("fused_moe.ColonelsBf16Config",)
    weights = rows = None
    variant, quant_format, view = "bf16", "BF16", "colonels_bf16"
    arrangement = Arrangement(order=("gate", "up"), run=8, fused_rows_multiple=256)


class ColonelsFp8Block(_Colonels):
    name = "Colonels FP8 block"
    functions = ("fused_moe.ColonelsFp8BlockConfig",)
    weights, rows = Format("fp8-block"), Format("fp8-group128")
    takes_relu2 = False
    variant, quant_format, view = "w8a8", "DeepSeekFp8", "colonels_fp8_block"
    arrangement = Arrangement(order=("gate", "up"), run=8, hidden_multiple=256, output_multiple=256)
