"""Colonels: a Hopper kernel that fuses both FP8 GEMMs, of which each tactic compiles from one file.

It adds to a row of its output with bf16 atomics, once for each route and tile of channels. Two
such additions give the same bits in either order, but three do not. So each expert is cut into
slices of one or two tiles, which the kernel takes for experts, and each route gets a row for each
slice. Those rows are then summed in fp32.
"""

from typing import Any, NamedTuple

import torch

from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.kernel import Kernel, PaddedRows, bucket
from moekit.backends.flashinfer.layout import Arrangement
from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.routing import Routing

# The most rows of a call. The workspace ceiling keeps a chunk under this.
_MOST_ROWS = 1 << 21
# The first GEMM accumulates in bf16, so its error grows with the hidden size. At 7168 it exceeds
# the bound for a named `input_format`, and is still well within that for "auto".
_WIDEST_NAMED = 4096


class _Tactic(NamedTuple):
    """With 8 warps, a tile has `4 * block_n` channels."""

    block_m: int
    block_n: int
    stages: int


class ColonelsFp8Block(Kernel):
    name = "Colonels FP8 block"
    architectures = (90,)
    functions = ("fused_moe.ColonelsFp8BlockConfig",)
    weights, rows = Format("fp8-block"), Format("fp8-group128")
    takes_relu2 = False
    most_experts = 2048
    arrangement = Arrangement(
        order=("gate", "up"), run=8, hidden_multiple=256, output_multiple=256, widest_slice=512
    )

    def __init__(self, layer: Description) -> None:
        super().__init__(layer)
        self._api = library.module("fused_moe")
        self._experts = layer.local_experts * self.sizes.slices
        self._width = self.sizes.intermediate // self.sizes.slices
        names = {"gemm1_weight": "w1", "gemm2_weight": "w2"}
        names |= {"gemm1_scale": "w1_scale", "gemm2_scale": "w2_scale"}
        view = {
            names[name]: tensor.view(self._experts, -1, tensor.shape[-1])
            for name, tensor in self.tensors.items()
        }
        self._weights = self._api.MoEWeightPack(
            native_views={"colonels_fp8_block": {**view, "activation": self._api.SwiGLU()}}
        )
        self._slice_ids = torch.arange(self.sizes.slices, dtype=torch.int32, device=layer.device)
        self._runners: dict[_Tactic, Any] = {}

    @classmethod
    def declines(cls, layer: Description) -> str | None:
        if layer.named_input_format is None or layer.hidden_size <= _WIDEST_NAMED:
            return None
        return (
            f"its {cls.name} kernel accumulates in bf16, so past a hidden size of {_WIDEST_NAMED} "
            "it needs an input_format of auto"
        )

    def describe(self) -> list[str]:
        return [*super().describe(), f"sums: in fp32, over slices of {self._width} channels"]

    def route_bytes(self) -> int:
        # For each slice: the codes, their scales, the output and the routing.
        return self.sizes.slices * (3 * self.sizes.hidden + self.sizes.hidden // 16 + 256)

    def variant(self, tokens: int, top_k: int) -> int:
        return bucket(tokens * top_k * self.sizes.slices)

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        (tokens, top_k), slices = routing.ids.shape, self.sizes.slices
        x, ids, weights = x.repeated(top_k * slices), routing.ids, routing.weights
        if slices > 1:
            ids = torch.add(self._slice_ids, ids[..., None], alpha=slices).clamp_(min=-1)
            weights = weights.repeat_interleave(slices, 1)
        assert x.block_scale is not None
        rows = self._api.MoEActivationPack(
            hidden_states_q=x.data,
            # The kernel wants them row-major, and transposes them back.
            hidden_states_scale=x.block_scale.T,
            topk_ids=ids.view(-1, 1),
            topk_weights=weights.view(-1, 1),
        )
        tactic = self._tactic(self.variant(tokens, top_k))
        if tactic not in self._runners:
            self._runners[tactic] = self._runner(tactic)
        outputs = self._runners[tactic](rows, self._weights)
        return outputs if len(outputs) == tokens else outputs.unflatten(0, (tokens, -1)).sum(1)

    def _tactic(self, rows: int) -> _Tactic:
        """By an expert's rows, from timings of the standard cells on an H200."""
        load = rows / (self.layer.global_experts * self.sizes.slices)
        if load <= 2:
            return _Tactic(16, 64, 3) if self._width == 512 else _Tactic(8, 32, 5)
        if self._width == 128:
            return _Tactic(32, 32, 4) if load <= 16 else _Tactic(64, 32, 4)
        return _Tactic(32, 64, 3) if load <= 16 else _Tactic(64, 64, 2)

    def _runner(self, tactic: _Tactic) -> Any:
        """FlashInfer runs the first tactic that fits in shared memory, and compiles no other."""
        api, format = self._api, self._api.QuantFormat["DeepSeekFp8"]
        tactics = tuple(
            api.ColonelsTactic(variant="w8a8", warp_n=8, **choice._asdict())
            for choice in dict.fromkeys((tactic, self._tactic(1)))
        )
        backend = library.function(self.functions[0])(tactics=tactics)
        config = api.MoEConfig(
            routing=api.RoutingConfig(num_experts=self._experts, top_k=1),
            quant=api.QuantConfig(weight=format, activation=format),
            experts=api.ExpertConfig(intermediate_size=self._width),
            activation=api.SwiGLU(),
            backend=api.BackendOptions(candidates=(backend,)),
            execution=api.ExecutionConfig(tune_max_num_tokens=_MOST_ROWS),
        )
        return api.MoELayer(config, self.layer.device)
