"""NVFP4 slabs on the CuTe DSL masked GEMM, which reads the weights in TRT-LLM's layout.

To a plain GEMM, that layout only permutes the output's columns, and its swizzled scales are the
same. So the products are put back in order, and one copy of the weights serves both kernels.
"""

import torch

from moekit.backends.elementwise import activate_on_device, quantize_on_device
from moekit.backends.flashinfer import library
from moekit.backends.flashinfer.kernel import PaddedRows
from moekit.backends.flashinfer.layout import deinterleave, pad, unshuffle
from moekit.backends.flashinfer.trtllm import TrtLlmNvfp4, expert_scales
from moekit.formats.scales import swizzle
from moekit.routing import Routing

_GEMM = "gemm.grouped_gemm_nt_masked"


class Nvfp4WithSlabs(TrtLlmNvfp4):
    functions = (*TrtLlmNvfp4.functions, _GEMM)

    def describe(self) -> list[str]:
        return [*super().describe(), "slabs: CuTe DSL masked NVFP4"]

    def takes_slabs(self, routing: Routing) -> bool:
        """Slabs follow the ids, so they are in the weights' order only without an expert map."""
        return (
            routing.capacity is not None
            and routing.counts is not None
            and len(routing.counts) == self.layer.local_experts
            and self.layer.expert_map is None
        )

    def run_slabs(self, x: PaddedRows, routing: Routing) -> torch.Tensor:
        """Like `run`, for any number of rows."""
        layer = self.layer
        assert x.block_scale is not None and x.tensor_scale is not None and self.rows is not None
        assert routing.capacity is not None and layer.down_input_scale is not None

        def scaled(products: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            products.unflatten(0, (len(scales), -1)).mul_(scales[:, None, None])
            return products

        first = self._multiply("gemm1", x.data, x.block_scale, routing)
        up, *gates = deinterleave(first, 1 if layer.gate is None else 2, 1)
        up = scaled(up, expert_scales(layer.up) * x.tensor_scale)
        gate = scaled(gates[0], expert_scales(layer.gate) * x.tensor_scale) if gates else None
        hidden = quantize_on_device(
            activate_on_device(layer.activation, gate, up), self.rows, layer.down_input_scale
        )
        outputs = self._multiply("gemm2", hidden.data, hidden.scale, routing)
        outputs = scaled(outputs, expert_scales(layer.down) * layer.down_input_scale)
        # Slabs of experts that this rank does not hold may follow, and are all holes.
        outputs = pad(outputs, (len(x.data), self.sizes.output))
        return outputs.mul_(routing.weights).masked_fill_(layer.local_ids(routing.ids) < 0, 0)

    def _multiply(
        self, gemm: str, data: torch.Tensor, scale: torch.Tensor, routing: Routing
    ) -> torch.Tensor:
        """Each slab times its expert's matrix, in bf16. Rows past a count hold anything."""
        assert routing.counts is not None and routing.capacity is not None
        weight, slabs = self.tensors[f"{gemm}_weight"], (len(routing.counts), routing.capacity)
        data, scale = (part[: slabs[0] * slabs[1]].unflatten(0, slabs) for part in (data, scale))
        products = data.new_empty(*slabs, weight.shape[1], dtype=torch.bfloat16)
        library.function(_GEMM)(
            _operand(data, swizzle(scale)),
            _operand(weight, self.tensors[f"{gemm}_scale"]),
            products.permute(1, 2, 0),
            routing.counts.int().contiguous(),
            ab_dtype="float4_e2m1fn",
            sf_dtype="float8_e4m3fn",
            c_dtype="bfloat16",
            sf_vec_size=16,
        )
        return unshuffle(products.flatten(0, 1))


def _operand(data: torch.Tensor, swizzled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views with the experts last: `[m, k/2, experts]` and `[32, 4, m/128, 4, k/64, experts]`."""
    experts, rows, groups = swizzled.shape
    tiles = swizzled.view(experts, rows // 128, groups // 4, 32, 4, 4)
    return data.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)
