"""All of an MoE block but its routed experts: router, shared expert and latent projections."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from moekit.activation import Activation, activate
from moekit.checkpoints.dialects.scheme import Dialect
from moekit.checkpoints.families import USUAL_NAMES, Architecture
from moekit.checkpoints.matrices import read_unpacked
from moekit.checkpoints.stored import Modules, Stored
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_tensor
from moekit.inference import InferenceModule, without_autocast
from moekit.linear import Linear
from moekit.router import Router

State = dict[str, torch.Tensor]


class Fp32Logits(InferenceModule):
    """A router projection that stays in fp32, through dtype casts and autocast."""

    weight: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        require_tensor("x", x, FLOAT_DTYPES, ("tokens", self.weight.shape[1]), self.weight.device)
        with without_autocast(x.device):
            return functional.linear(x.float(), self.weight.float())


class SharedExpert(torch.nn.Module):
    def __init__(self, gate: Linear | None, up: Linear, down: Linear, rule: Activation) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.activation = gate, up, down, rule

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate = None if self.gate_proj is None else self.gate_proj(x).float()
        return self.down_proj(activate(self.activation, gate, self.up_proj(x).float()))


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
    layout, state = architecture.layout, {}

    def wanted(entry: str, stored: Stored, part: str) -> bool:
        return entry.startswith(required) or part in stored.names

    for name, stored, shape, has_bias in _linear_maps(block, architecture):
        precision = torch.float32 if name == "to_logits" and layout.fp32_router else dtype
        if stored.is_packed or wanted(f"{name}.weight", stored, "weight"):
            state[f"{name}.weight"] = read_unpacked(stored, dialect, precision, shape)
        if has_bias and wanted(f"{name}.bias", stored, "bias"):
            state[f"{name}.bias"] = stored.take("bias", FLOAT_DTYPES, shape[:1]).to(precision)
    router, experts = block.get(*layout.router), architecture.num_experts
    if index in architecture.hash_layers:
        if wanted("router.table", router, "tid2eid"):
            table = router.take("tid2eid", ID_DTYPES, (architecture.vocabulary, architecture.top_k))
            if not table.is_meta and ((table < 0) | (table >= experts)).any():
                raise MoEError(f"{router.label('tid2eid')} has ids outside 0 to {experts - 1}")
            state["router.table"] = table
    elif layout.selection_bias:
        if wanted("router.selection_bias", router, part := router.spelling(*layout.selection_bias)):
            state["router.selection_bias"] = router.take(part, FLOAT_DTYPES, (experts,)).float()
    return state


def _linear_maps(
    block: Modules, architecture: Architecture
) -> Iterator[tuple[str, Stored, tuple[int, int], bool]]:
    """Each one's name in the layer, its stored module, its shape and whether it has a bias."""
    layout, hidden, biases = (
        architecture.layout,
        architecture.hidden_size,
        architecture.dense_biases,
    )
    yield "to_logits", block.get(*layout.router), (architecture.num_experts, hidden), layout.biases
    width, latent = architecture.shared_size, architecture.latent_size
    for name in layout.projections if layout.shared else ():
        stored = block.get(*layout.names(str(layout.shared), name))
        shape = (hidden, width) if name == "down" else (width, hidden)
        if width or stored.names:  # transformers saves empty tensors for a shared size of 0
            yield f"shared.{USUAL_NAMES[name]}", stored, shape, biases
    if layout.shared_gate:
        yield "shared_gate", block.get(layout.shared_gate), (1, hidden), False
    if layout.latent and latent:
        yield "to_latent", block.get(layout.latent[0]), (latent, hidden), biases
        yield "from_latent", block.get(layout.latent[1]), (hidden, latent), biases


def build_surroundings(state: State, architecture: Architecture) -> dict[str, Any]:
    """The arguments of `MoE` that hold `state`."""

    def linear(name: str) -> Linear | None:
        weight = state.get(f"{name}.weight")
        return None if weight is None else Linear(name, weight, state.get(f"{name}.bias"))

    arguments: dict[str, Any] = {
        name: linear(name) for name in ("to_logits", "shared_gate", "to_latent", "from_latent")
    }
    if architecture.layout.fp32_router:
        arguments["to_logits"] = Fp32Logits(state["to_logits.weight"])
    gate, up, down = (linear(f"shared.{name}") for name in USUAL_NAMES.values())
    if up is not None and down is not None:
        arguments["shared"] = SharedExpert(gate, up, down, architecture.activation)
    arguments["router"] = Router(
        architecture.num_experts,
        architecture.top_k,
        **architecture.rule,
        selection_bias=state.get("router.selection_bias"),
        table=state.get("router.table"),
    )
    return arguments
