"""Experts on the CPU: routes are grouped by expert, so each matrix is read once."""

import functools

import torch

from moekit.activation import activate
from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.rounding import hidden_values, input_values
from moekit.formats.tensors import QuantizedWeight, codec_of
from moekit.formats.weights import ROWS, Weight, select_experts
from moekit.routing import Routing

# Weights are widened to fp32 about this many at a time, which stays in the processor's cache.
PIECE = 1 << 19
# Up to this many rows, reading 16-bit weights once for each row beats widening them.
FEW_ROWS = 2


@functools.cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether matmul in `dtype` has its own instructions. Emulated, it is far behind fp32."""
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return dtype == torch.float32
    # oneDNN also says yes on plain AVX-512, where it emulates.
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class CpuBackend(Backend):
    name = "cpu"

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"the weights are on {device}"
        if description.options.batch_invariant:
            return "BLAS orders its sums by the number of rows, so it is not batch invariant"
        return None

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._sum, x, routing, self._chunk(routing.ids.shape[1]))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._scatter, x, routing, self._chunk(routing.ids.shape[1]))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        widest = max(self.description.hidden_size, self.description.intermediate_size)
        piece = 16 * max(PIECE, 128 * widest)
        return min(tokens, self._chunk(top_k)) * self._bytes_per_token(top_k) + piece

    def _bytes_per_token(self, top_k: int) -> int:
        layer = self.description
        return 4 * ((2 * top_k + 6) * layer.hidden_size + 6 * top_k * layer.intermediate_size)

    def _chunk(self, top_k: int) -> int:
        return tokens_per_chunk(self._bytes_per_token(top_k))

    def _sum(self, x: Rows, routing: Routing) -> torch.Tensor:
        total = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
        pairs, outputs = self._outputs(x, routing)
        if not self.description.weight_on_input:
            outputs *= routing.weights.flatten()[pairs, None]
        return total.index_add_(0, pairs // routing.ids.shape[1], outputs).to(x.dtype)

    def _scatter(self, x: Rows, routing: Routing) -> torch.Tensor:
        routes = torch.zeros(routing.ids.numel(), x.shape[1], dtype=x.dtype, device="cpu")
        pairs, outputs = self._outputs(x, routing)
        routes[pairs] = outputs.to(x.dtype)
        return routes.unflatten(0, routing.ids.shape)

    def _outputs(self, x: Rows, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        """The flat indexes of the live routes, sorted by expert, and their fp32 outputs."""
        layer = self.description
        ids = layer.local_ids(routing.ids)
        sorted_ids, pairs = ids.flatten().sort(stable=True)
        experts, sizes = (
            part.tolist() for part in sorted_ids.unique_consecutive(return_counts=True)
        )
        if experts[0] < 0:
            experts, pairs, sizes = experts[1:], pairs[sizes[0] :], sizes[1:]
        if not experts:
            return pairs, torch.zeros(0, layer.hidden_size, dtype=torch.float32, device="cpu")
        rows = input_values(layer, x, ids).index_select(0, pairs // ids.shape[1])
        weights = routing.weights.flatten()[pairs, None] if layer.weight_on_input else None

        def project(
            rows: torch.Tensor,
            weight: Weight,
            bias: torch.Tensor | None,
            factor: torch.Tensor | None,
        ) -> torch.Tensor:
            out = rows.new_empty(len(rows), weight.shape[1], dtype=torch.float32)
            for expert, group, target in zip(
                experts, rows.split(sizes), out.split(sizes), strict=True
            ):
                _multiply(group, select_experts(weight, expert), target)
            if factor is not None:
                out *= factor
            return out if bias is None else out.add_(bias[sorted_ids[-len(pairs) :]])

        gate = None if layer.gate is None else project(rows, layer.gate, layer.gate_bias, weights)
        hidden = activate(layer.activation, gate, project(rows, layer.up, layer.up_bias, weights))
        hidden = hidden_values(layer, hidden)
        if layer.named_input_format is None and isinstance(layer.down, torch.Tensor):
            hidden = hidden.to(layer.down.dtype)
        return pairs, project(hidden, layer.down, layer.down_bias, None)


def _multiply(rows: torch.Tensor, matrix: Weight, out: torch.Tensor) -> None:
    """out = rows @ matrix.T, for one expert."""
    if isinstance(matrix, torch.Tensor) and matrix.dtype == rows.dtype:
        if matrix.dtype == torch.float32:
            torch.mm(rows, matrix.T, out=out)
            return
        if len(rows) <= FEW_ROWS and matrix.stride(1) == 1:
            for index in range(len(rows)):
                out[index] = torch.mv(matrix, rows[index])
            return
        if multiplies_natively(matrix.dtype):
            out.copy_(rows @ matrix.T)
            return
    rows, height = rows.float(), matrix.shape[0]
    step = max(1, PIECE // matrix.shape[1] // 128) * 128  # whole scale blocks
    for start in range(0, height, step):
        stop = min(start + step, height)
        if isinstance(matrix, QuantizedWeight):
            codec = codec_of(matrix.format)
            piece = codec.dequantize(codec.shard(matrix._parts, ROWS, start, stop), matrix.columns)
        else:
            piece = matrix[start:stop].float()
        torch.mm(rows, piece.T, out=out[:, start:stop])
