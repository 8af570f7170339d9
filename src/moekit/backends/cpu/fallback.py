"""Experts in PyTorch's operators. Routes are grouped by expert, so each matrix is read once."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from moekit.activation import activate
from moekit.backends.cpu import side_jobs
from moekit.backends.cpu.products import PIECE, Batch, TorchProjection
from moekit.backends.interface import Description, Rows
from moekit.backends.quantized_inputs import hidden_values, input_values
from moekit.formats.gate_up import join_gate_up, split_gate_up
from moekit.formats.tensors import has_tensor_scale
from moekit.inference import without_autocast
from moekit.routing import Routing

# Experts run in batches of about this many routes: enough to share the cost of the small
# operations at decode, and few enough that a prefill's activations stay in the cache.
BATCH_ROUTES = 128


class TorchExperts:
    def __init__(self, description: Description) -> None:
        self.description = description
        gate, up = description.gate, description.up
        joined, self._interleaved = join_gate_up(gate, up) or (None, False)
        inward = (gate, up) if joined is None else (joined,)
        self._inward = [TorchProjection(weight) for weight in inward if weight is not None]
        self._down = TorchProjection(description.down)

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        side_jobs.run_all()
        if x.shape[0] == 1 and isinstance(x, torch.Tensor):
            if (output := self._one_token(x, routing)) is not None:
                return output
        return self._sum(x, routing)

    def bytes_per_token(self, top_k: int) -> int:
        layer = self.description
        return 4 * ((4 * top_k + 6) * layer.hidden_size + 10 * top_k * layer.intermediate_size)

    def fixed_bytes(self) -> int:
        widest = max(self.description.hidden_size, self.description.intermediate_size)
        return 16 * max(PIECE, 128 * widest)

    def describe(self) -> str:
        return "PyTorch's operators"

    def _one_token(self, x: torch.Tensor, routing: Routing) -> torch.Tensor | None:
        """Decode without grouping and scattering, a tenth of its time, where neither is needed."""
        layer, [ids] = self.description, routing.ids.tolist()
        if layer.expert_map is not None or layer.named_input_format or layer.weight_on_input:
            return None
        batch = dict.fromkeys(ids, 1)
        if len(batch) < len(ids) or min(ids) < 0 or max(ids) >= layer.local_experts:
            return None
        with without_autocast(x.device):
            outputs = self._run_batch(batch, x.expand(len(ids), -1), None)
            return routing.weights.float().mm(outputs).to(x.dtype)

    def _sum(self, x: Rows, routing: Routing) -> torch.Tensor:
        total = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
        for slots, tokens, outputs in self._outputs(x, routing):
            if not self.description.weight_on_input:
                outputs *= routing.weights.take(slots).unsqueeze(1)
            total.index_add_(0, tokens, outputs)
        return total.to(x.dtype)

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        side_jobs.run_all()
        routes = torch.zeros(*routing.ids.shape, x.shape[1], dtype=x.dtype, device="cpu")
        for slots, _, outputs in self._outputs(x, routing):
            routes.flatten(0, 1).index_copy_(0, slots, outputs.to(x.dtype))
        return routes

    def _outputs(
        self, x: Rows, routing: Routing
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each batch of experts, its routes' flat indexes, tokens and fp32 outputs."""
        layer, ids = self.description, routing.ids
        if layer.expert_map is not None or layer.named_input_format is not None:
            ids = layer.local_ids(ids)
        values = input_values(layer, x, ids)
        for batch, indexes in self._batches(ids.flatten().tolist()):
            slots = torch.tensor(indexes, device="cpu")
            tokens = slots.floor_divide(ids.shape[1])
            rows = values.index_select(0, tokens)
            factor = routing.weights.take(slots).unsqueeze(1) if layer.weight_on_input else None
            with without_autocast(rows.device):
                outputs = self._run_batch(batch, rows, factor)
            yield slots, tokens, outputs

    def _batches(self, ids: list[int]) -> Iterator[tuple[Batch, list[int]]]:
        """In Python: at decode, the tensor operations of a sort cost ten times as much."""
        slots_of = defaultdict(list)
        for slot, expert in enumerate(ids):
            slots_of[expert].append(slot)
        experts, format = self.description.local_experts, self.description.named_input_format
        # A dynamic scale for the whole tensor has to see every route at once.
        divisible = format is None or not has_tensor_scale(format)
        batch: Batch = {}
        slots: list[int] = []
        for expert in sorted(slots_of):
            if 0 <= expert < experts:
                batch[expert] = len(slots_of[expert])
                slots += slots_of[expert]
            if divisible and len(slots) >= BATCH_ROUTES:
                yield batch, slots
                batch, slots = {}, []
        if batch:
            yield batch, slots

    def _run_batch(
        self, batch: Batch, rows: torch.Tensor, factor: torch.Tensor | None
    ) -> torch.Tensor:
        layer = self.description
        *gates, up = [project(batch, rows) for project in self._inward]
        gate = gates[0] if gates else None
        if gate is None and layer.gate is not None:
            gate, up = split_gate_up(up, interleaved=self._interleaved)
        for products, bias in ((gate, layer.gate_bias), (up, layer.up_bias)):
            if products is not None and factor is not None:
                products *= factor
            if products is not None and bias is not None:
                products += _per_route(bias, batch)
        hidden = hidden_values(layer, activate(layer.activation, gate, up))
        if layer.named_input_format is None and isinstance(layer.down, torch.Tensor):
            hidden = hidden.to(layer.down.dtype)
        outputs = self._down(batch, hidden)
        if layer.down_bias is not None:
            outputs += _per_route(layer.down_bias, batch)
        return outputs


def _per_route(bias: torch.Tensor, batch: Batch) -> torch.Tensor:
    return bias[[expert for expert, count in batch.items() for _ in range(count)]]
