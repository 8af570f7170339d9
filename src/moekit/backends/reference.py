"""The specification of the experts: fp32, an expert at a time, on any device."""

import torch

from moekit.activation import activate
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.quantized_inputs import hidden_values, input_values
from moekit.formats.weights import Weight, as_float, select_experts
from moekit.inference import without_autocast
from moekit.routing import Routing, Scores, route


class ReferenceBackend(Backend):
    name = "reference"

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        return None

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        outputs = self._outputs(x, routing)
        if not self.description.weight_on_input:
            holes = self.description.local_ids(routing.ids) < 0
            outputs *= routing.weights.float().masked_fill(holes, 0)[..., None]
        return sum(outputs.unbind(1), torch.zeros_like(outputs[:, 0])).to(x.dtype)

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._outputs(x, routing).to(x.dtype)

    def route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        return self.run(x, route(scores))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        hidden, intermediate = self.description.hidden_size, self.description.intermediate_size
        return 4 * (8 * tokens * top_k * (hidden + intermediate) + 4 * hidden * intermediate)

    def _outputs(self, x: Rows, routing: Routing) -> torch.Tensor:
        layer = self.description
        ids = layer.local_ids(routing.ids)
        values = input_values(layer, x, ids).float()
        used = [expert for expert in ids.unique().tolist() if expert >= 0]

        hidden = values.new_zeros(*ids.shape, layer.intermediate_size)
        for expert in used:
            chosen = ids == expert
            rows = values[chosen.nonzero()[:, 0]]
            if layer.weight_on_input:
                rows = rows * routing.weights[chosen].float()[:, None]
            gate = None
            if layer.gate is not None:
                gate = self._linear(rows, layer.gate, layer.gate_bias, expert)
            up = self._linear(rows, layer.up, layer.up_bias, expert)
            if layer.options.batch_invariant:
                # A CPU's vector and scalar exponentials differ in the last bit.
                gate, up = None if gate is None else gate.double(), up.double()
            hidden[chosen] = activate(layer.activation, gate, up).float()
        hidden = hidden_values(layer, hidden.flatten(0, 1)).view(hidden.shape)

        outputs = values.new_zeros(*ids.shape, layer.hidden_size)
        for expert in used:
            chosen = ids == expert
            outputs[chosen] = self._linear(hidden[chosen], layer.down, layer.down_bias, expert)
        return outputs

    def _linear(
        self, rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, expert: int
    ) -> torch.Tensor:
        matrix = as_float(select_experts(weight, expert))
        with without_autocast(rows.device):
            if self.description.options.batch_invariant:
                # BLAS picks its order of summation from the number of rows and their alignment.
                products = torch.stack([matrix @ row.clone() for row in rows])
            else:
                products = rows @ matrix.T
        return products if bias is None else products + bias[expert].float()
