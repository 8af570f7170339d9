"""All of an MoE block but its routed experts: router, shared expert and latent projections."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from moekit.checkpoints.architecture import USUAL_NAMES, Architecture
from moekit.checkpoints.dialects.scheme import Dialect
from moekit.checkpoints.matrices import read_packed, read_unpacked
from moekit.checkpoints.stored import Modules, Stored, split_name
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError
from moekit.formats.codec import Parts
from moekit.formats.tensors import QuantizedWeight, parts_of, weight_from_parts
from moekit.formats.weights import Weight
from moekit.linear import Fp32Logits, Linear
from moekit.quantized_linear import QuantizedLinear
from moekit.router import Router
from moekit.routing import Routing
from moekit.shared import SharedExpert

State = dict[str, Any]  # tensors, but for a quantized shared expert's weights


class NormedLinear(Linear):
    """A projection of rows that an RMSNorm with weight `scale` and a `factor` have scaled."""

    def __init__(self, name: str, state: State, epsilon: float, factor: float = 1.0) -> None:
        super().__init__(name, state[f"{name}.weight"])
        self.scale = torch.nn.Parameter(state[f"{name}.scale"], requires_grad=False)
        self.epsilon, self.factor = epsilon, factor

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(rows.float(), self.scale.shape, eps=self.epsilon)
        return super().forward(normed * self.scale * self.factor)


class ScaledRouter(Router):
    """Gemma-4's: each route's weight is multiplied by a factor of its expert's."""

    expert_scale: torch.Tensor

    def __init__(self, *sizes: int, expert_scale: torch.Tensor, **rule: Any) -> None:
        super().__init__(*sizes, **rule)
        self.register_buffer("expert_scale", expert_scale)

    def forward(self, logits: torch.Tensor, token_ids: torch.Tensor | None = None) -> Routing:
        return self._scaled(super().forward(logits, token_ids))

    def _reweigh(self, logits: torch.Tensor, ids: torch.Tensor) -> Routing:
        return self._scaled(super()._reweigh(logits, ids))

    def _scaled(self, routing: Routing) -> Routing:
        return Routing(routing.ids, routing.weights * self.expert_scale[routing.ids])


def read_surroundings(
    block: Modules,
    architecture: Architecture,
    dialect: Dialect | None,
    index: int,
    dtype: torch.dtype,
    *,
    required: tuple[str, ...] = ("",),
) -> State:
    """Entries of the layer's `state_dict()`, as views where nothing had to change.

    An entry that starts with none of `required` is left out if its tensor is absent.
    """
    layout, experts = architecture.layout, architecture.num_experts
    state: State = {}
    if not layout.router:
        return state

    def wanted(entry: str, stored: Stored, part: str) -> bool:
        return entry.startswith(required) or part in stored.names

    for name, stored, shape, has_bias in _linear_maps(block, architecture):
        precision = torch.float32 if name == "to_logits" and layout.fp32_router else dtype
        if stored.is_packed or wanted(f"{name}.weight", stored, "weight"):
            is_kept = name.removeprefix("shared.") in USUAL_NAMES.values()
            read = read_packed if is_kept else read_unpacked
            state[f"{name}.weight"] = read(stored, dialect, precision, shape)
        if has_bias and wanted(f"{name}.bias", stored, "bias"):
            state[f"{name}.bias"] = stored.take("bias", FLOAT_DTYPES, shape[:1]).to(precision)
    if (fused := state.pop("shared.gate_up_proj.weight", None)) is not None:
        state["shared.gate_proj.weight"], state["shared.up_proj.weight"] = fused.chunk(2)
    for entry, names, size, precision in _vectors(architecture, index, dtype):
        places = [(block.get(module), part) for module, part in map(split_name, names)]
        if found := next((place for place in places if place[1] in place[0].names), None):
            state[entry] = found[0].take(found[1], FLOAT_DTYPES, (size,)).to(precision)
        elif entry.startswith(required):
            raise MoEError(f"tensor {block.prefix}{names[0]} is missing")
    router = block.get(*layout.router)
    if index in architecture.hash_layers and wanted("router.table", router, "tid2eid"):
        table = router.take("tid2eid", ID_DTYPES, (architecture.vocabulary, architecture.top_k))
        if not table.is_meta and ((table < 0) | (table >= experts)).any():
            raise MoEError(f"{router.label('tid2eid')} has ids outside 0 to {experts - 1}")
        state["router.table"] = table
    return state


def _vectors(
    architecture: Architecture, index: int, dtype: torch.dtype
) -> Iterator[tuple[str, tuple[str, ...], int, torch.dtype]]:
    """Each one's name in the layer, its stored names, its size and its dtype."""
    layout, experts = architecture.layout, architecture.num_experts
    if layout.selection_bias and index not in architecture.hash_layers:
        yield "router.selection_bias", layout.selection_bias, experts, torch.float32
    if layout.router_scales:
        yield "to_logits.scale", layout.router_scales[:1], architecture.hidden_size, dtype
        yield "router.expert_scale", layout.router_scales[1:], experts, torch.float32
    if layout.latent_norm and architecture.latent_size and architecture.norm_epsilon is not None:
        yield (
            "from_latent.scale",
            (f"{layout.latent_norm}.weight",),
            architecture.latent_size,
            dtype,
        )


def _linear_maps(
    block: Modules, architecture: Architecture
) -> Iterator[tuple[str, Stored, tuple[int, int], bool]]:
    """Each one's name in the layer, its stored module, its shape and whether it has a bias."""
    layout, hidden = architecture.layout, architecture.hidden_size
    width, latent = architecture.shared_size, architecture.latent_size
    biases = architecture.dense_biases
    yield "to_logits", block.get(*layout.router), (architecture.num_experts, hidden), layout.biases
    projections = layout.projections if layout.shared else ()
    if fused := [name for one in layout.shared if (name := f"{one}.gate_up_proj") in block]:
        yield "shared.gate_up_proj", block.get(*fused), (2 * width, hidden), False
        projections = ("down",)
    for name in projections:
        stored = block.get(*(one for shared in layout.shared for one in layout.names(shared, name)))
        shape = (hidden, width) if name == "down" else (width, hidden)
        if width or stored.names:  # transformers saves empty tensors for a shared size of 0
            yield f"shared.{USUAL_NAMES[name]}", stored, shape, biases
    if layout.shared_gate:
        yield "shared_gate", block.get(layout.shared_gate), (1, hidden), False
    if layout.latent and latent:
        yield "to_latent", block.get(layout.latent[0]), (latent, hidden), biases
        yield "from_latent", block.get(layout.latent[1]), (hidden, latent), biases


def move_state(state: State, device: torch.device, *, copy: bool) -> State:
    def move(weight: Weight) -> Weight:
        if isinstance(weight, torch.Tensor):
            return weight.to(device, copy=copy)
        parts = (part if part is None else part.to(device, copy=copy) for part in parts_of(weight))
        return weight_from_parts(weight.format, Parts._make(parts), weight.columns)

    return {name: move(weight) for name, weight in state.items()}


def build_surroundings(
    state: State, architecture: Architecture, index: int, device: torch.device
) -> dict[str, Any]:
    """The arguments of `MoE` that hold `state`."""
    sizes, epsilon = (architecture.num_experts, architecture.top_k), architecture.norm_epsilon or 0
    if not architecture.layout.router:
        unused = Router(*sizes)  # the host passes its own routing
        # With `gpu_experts`, the layer finds its GPU by the tensors beside the experts.
        unused.register_buffer("_device", torch.empty(0, device=device), persistent=False)
        return {"router": unused}

    def linear(name: str) -> torch.nn.Module | None:
        weight, bias = state.get(f"{name}.weight"), state.get(f"{name}.bias")
        if isinstance(weight, QuantizedWeight):
            return QuantizedLinear(name, weight, bias)
        return None if weight is None else Linear(name, weight, bias)

    arguments: dict[str, Any] = {
        name: linear(name) for name in ("to_logits", "shared_gate", "to_latent", "from_latent")
    }
    if "from_latent.scale" in state:
        arguments["from_latent"] = NormedLinear("from_latent", state, epsilon)
    gate, up, down = (linear(f"shared.{name}") for name in USUAL_NAMES.values())
    if up is not None and down is not None:
        activation = architecture.shared_activations.get(index, architecture.activation)
        arguments["shared"] = SharedExpert(gate, up, down, activation)
    tensors = {name: state.get(f"router.{name}") for name in ("selection_bias", "table")}
    rule: dict[str, Any] = architecture.rule | tensors
    if architecture.layout.router_scales:
        factor = architecture.hidden_size**-0.5
        arguments["to_logits"] = NormedLinear("to_logits", state, epsilon, factor)
        router = ScaledRouter(*sizes, expert_scale=state["router.expert_scale"], **rule)
        return arguments | {"router": router}
    if architecture.layout.fp32_router:
        arguments["to_logits"] = Fp32Logits(state["to_logits.weight"])
    return arguments | {"router": Router(*sizes, **rule)}
