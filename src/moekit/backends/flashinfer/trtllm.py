"""TRT-LLM's fused kernels for Blackwell, in the forms that take routes instead of logits."""

from typing import Any, ClassVar

import torch

from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.kernel import MOST_TOKENS, Kernel, PaddedRows
from moekit.backends.flashinfer.layout import Arrangement
from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.routing import Routing


class _TrtLlm(Kernel):
    architectures = (100, 103)

    def _call(self, x: PaddedRows, routing: Routing, **arguments: Any) -> torch.Tensor:
        enums, top_k = library.module("tllm_enums"), routing.ids.shape[1]
        output = x.data.new_empty(len(x.data), self.sizes.output, dtype=torch.bfloat16)
        library.function(self.functions[0])(
            topk_ids=(routing.ids, routing.weights),
            hidden_states=x.data,
            gemm1_weights=self.tensors["gemm1_weight"],
            gemm2_weights=self.tensors["gemm2_weight"],
            activation_type=self.activation_type(),
            intermediate_size=self.sizes.intermediate,
            num_experts=self.declared_experts(top_k),
            local_expert_offset=0,
            local_num_experts=self.layer.local_experts,
            top_k=top_k,
            # With routes given, the method is not applied. This one has the fewest limits.
            routing_method_type=int(enums.RoutingMethodType.Renormalize),
            **dict.fromkeys(("routing_bias", "n_group", "topk_group", "routed_scaling_factor")),
            tune_max_num_tokens=MOST_TOKENS,
            output=output,
            **arguments,
        )
        return output

    def _block_scales(self) -> dict[str, torch.Tensor]:
        return {f"gemm{gemm}_weights_scale": self.tensors[f"gemm{gemm}_scale"] for gemm in (1, 2)}


class TrtLlmFp8Tensor(_TrtLlm):
    name = "TRT-LLM FP8 per tensor"
    functions = ("fused_moe.trtllm_fp8_per_tensor_scale_routed_moe",)
    weights = rows = Format("fp8-tensor")
    arrangement = Arrangement(shuffled=True)

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        before, after, down = _epilogue_scales(self.layer, x)
        return self._call(
            x,
            routing,
            output1_scales_gate_scalar=before,
            output1_scales_scalar=after,
            output2_scales_scalar=down,
            use_routing_scales_on_input=False,
        )


class TrtLlmFp8Block(_TrtLlm):
    name = "TRT-LLM FP8 block"
    functions = ("fused_moe.trtllm_fp8_block_scale_routed_moe",)
    weights, rows = Format("fp8-block"), Format("fp8-group128")
    takes_relu2 = False
    arrangement = Arrangement(run=None)

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        assert x.block_scale is not None
        scale = x.block_scale.T.contiguous()
        return self._call(x, routing, hidden_states_scale=scale, **self._block_scales())


class TrtLlmNvfp4(_TrtLlm):
    name = "TRT-LLM NVFP4"
    functions: ClassVar[tuple[str, ...]] = ("fused_moe.trtllm_fp4_block_scale_routed_moe",)
    weights = rows = Format("nvfp4")
    # With a hidden size that is only a multiple of 128, the kernel's results are wrong.
    arrangement = Arrangement(shuffled=True, hidden_multiple=256)

    def run(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        before, after, down = _epilogue_scales(self.layer, x)
        unused = ("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias")
        hidden, output = self.sizes.hidden, self.sizes.output
        return self._call(
            x,
            routing,
            hidden_states_scale=x.block_scale,
            hidden_states_scale_layout=library.module("tllm_enums").SfLayout.layout_linear,
            output1_scale_gate_scalar=before,
            output1_scale_scalar=after,
            output2_scale_scalar=down,
            valid_hidden_size=None if output == hidden else output,
            nvfp4_4over6=None,  # or environment variables would change the quantization
            **self._block_scales(),
            **dict.fromkeys(unused),
        )


def expert_scales(weight: Weight | None) -> torch.Tensor:
    """`[experts]`: the multiplier that spans each matrix."""
    assert isinstance(weight, QuantizedWeight)
    return weight.scale.flatten() if weight.global_scale is None else weight.global_scale


def _epilogue_scales(layer: Description, x: PaddedRows) -> tuple[torch.Tensor, ...]:
    """Each expert's multipliers: before the activation, after it, and after down.

    The second also quantizes down's input. All are computed at each call, since the weights'
    scales can be rewritten and arriving rows bring their own.
    """
    assert x.tensor_scale is not None and layer.down_input_scale is not None
    up = expert_scales(layer.up) * x.tensor_scale
    if layer.gate is None:
        before, after = up, torch.ones_like(up)
    else:
        before, after = expert_scales(layer.gate) * x.tensor_scale, up
    down = expert_scales(layer.down) * layer.down_input_scale
    return before, after / layer.down_input_scale, down
