"""Experts on the CPU: routes are grouped by expert, so each matrix is read once."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import functional

from moekit.activation import activate
from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.rounding import hidden_values, input_values
from moekit.formats.tensors import QuantizedWeight, codec_of, has_tensor_scale
from moekit.formats.weights import ROWS, Weight
from moekit.inference import without_autocast
from moekit.routing import Routing

# Weights are widened to fp32 about this many at a time, which stays in the processor's cache.
PIECE = 1 << 19
# Experts run in batches of about this many routes: enough to share the cost of the small
# operations at decode, and few enough that a prefill's activations stay in the cache.
BATCH_ROUTES = 128
# Up to this many rows, reading 16-bit weights once for each row beats widening them.
FEW_ROWS = 2

# Some experts, each with its number of routes.
Batch = dict[int, int]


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

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self._joined = _join(description.gate, description.up)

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
        return 4 * ((4 * top_k + 6) * layer.hidden_size + 10 * top_k * layer.intermediate_size)

    def _chunk(self, top_k: int) -> int:
        return tokens_per_chunk(self._bytes_per_token(top_k))

    def _sum(self, x: Rows, routing: Routing) -> torch.Tensor:
        total = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
        for slots, outputs in self._outputs(x, routing):
            if not self.description.weight_on_input:
                outputs *= routing.weights.take(slots).unsqueeze(1)
            total.index_add_(0, slots // routing.ids.shape[1], outputs)
        return total.to(x.dtype)

    def _scatter(self, x: Rows, routing: Routing) -> torch.Tensor:
        routes = torch.zeros(*routing.ids.shape, x.shape[1], dtype=x.dtype, device="cpu")
        for slots, outputs in self._outputs(x, routing):
            routes.flatten(0, 1).index_copy_(0, slots, outputs.to(x.dtype))
        return routes

    def _outputs(self, x: Rows, routing: Routing) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each batch of experts, its routes' flat indexes and their fp32 outputs."""
        layer = self.description
        ids = layer.local_ids(routing.ids)
        values = input_values(layer, x, ids)
        sorted_ids, order = ids.flatten().sort(stable=True)
        start, *counts = (sorted_ids + 1).bincount().tolist()  # holes come first
        for batch in self._batches(counts):
            stop = start + sum(batch.values())
            slots = order[start:stop]
            rows = values.index_select(0, slots // ids.shape[1])
            factor = routing.weights.take(slots).unsqueeze(1) if layer.weight_on_input else None
            with without_autocast(rows.device):
                outputs = self._run_batch(batch, rows, sorted_ids[start:stop], factor)
            yield slots, outputs
            start = stop

    def _batches(self, counts: list[int]) -> Iterator[Batch]:
        format = self.description.named_input_format
        # A dynamic scale for the whole tensor has to see every route at once.
        divisible = format is None or not has_tensor_scale(format)
        batch: Batch = {}
        routes = 0
        for expert, count in enumerate(counts):
            if count:
                batch[expert] = count
                routes += count
            if divisible and routes >= BATCH_ROUTES:
                yield batch
                batch, routes = {}, 0
        if batch:
            yield batch

    def _run_batch(
        self, batch: Batch, rows: torch.Tensor, ids: torch.Tensor, factor: torch.Tensor | None
    ) -> torch.Tensor:
        layer = self.description
        if self._joined is None:
            gate = None if layer.gate is None else _project(batch, rows, layer.gate)
            up = _project(batch, rows, layer.up)
        else:
            weight, interleaved = self._joined
            both = _project(batch, rows, weight)
            gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
        for products, bias in ((gate, layer.gate_bias), (up, layer.up_bias)):
            if products is not None and factor is not None:
                products *= factor
            if products is not None and bias is not None:
                products += bias[ids]
        hidden = hidden_values(layer, activate(layer.activation, gate, up))
        if layer.named_input_format is None and isinstance(layer.down, torch.Tensor):
            hidden = hidden.to(layer.down.dtype)
        outputs = _project(batch, hidden, layer.down)
        return outputs if layer.down_bias is None else outputs.add_(layer.down_bias[ids])


def _join(gate: Weight | None, up: Weight) -> tuple[torch.Tensor, bool] | None:
    """The tensor that both are views of, if they are its halves or (True) its alternate rows."""
    if not isinstance(gate, torch.Tensor) or not isinstance(up, torch.Tensor):
        return None
    if gate.untyped_storage() is not up.untyped_storage() or gate.stride() != up.stride():
        return None
    experts, rows, columns = gate.shape
    shape, offset = (experts, 2 * rows, columns), up.storage_offset() - gate.storage_offset()
    if offset == rows * gate.stride(1):
        return gate.as_strided(shape, gate.stride()), False
    if 2 * offset == gate.stride(1):
        return gate.as_strided(shape, (gate.stride(0), offset, gate.stride(2))), True
    return None


def _project(batch: Batch, rows: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Each expert's rows times its matrix, in fp32."""
    groups = rows.split_with_sizes(list(batch.values()))
    products = [_multiply(*pair, weight) for pair in zip(groups, batch, strict=True)]
    return _concatenate(products, 0).float()


def _multiply(rows: torch.Tensor, expert: int, weight: Weight) -> torch.Tensor:
    if isinstance(weight, torch.Tensor) and weight.dtype == rows.dtype:
        if multiplies_natively(rows.dtype) or (rows.shape[0] <= FEW_ROWS and weight.stride(2) == 1):
            return functional.linear(rows, weight[expert])
    rows = rows.float()
    return _concatenate([functional.linear(rows, piece) for piece in _pieces(weight, expert)], 1)


def _pieces(weight: Weight, expert: int) -> Iterator[torch.Tensor]:
    """One expert's matrix in fp32, a few whole scale blocks of rows at a time."""
    _, height, width = weight.shape
    step = max(1, PIECE // width // 128) * 128
    if not isinstance(weight, QuantizedWeight):
        yield from (piece.float() for piece in weight[expert].split(step))
        return
    codec, parts = codec_of(weight.format), weight._parts.select(expert)
    for start in range(0, height, step):
        yield codec.dequantize(codec.shard(parts, ROWS, start, min(start + step, height)), width)


def _concatenate(tensors: list[torch.Tensor], dimension: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)
