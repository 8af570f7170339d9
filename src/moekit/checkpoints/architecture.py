"""The description of a model's MoE layers, which a family's row or transformers yields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from moekit.activation import Activation

USUAL_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
# transformers saves Kimi-K2.5's layers as "blocks".
LAYER_NAME = re.compile(
    r"(?:(?:model|language_model|backbone)\.)*(?:layers|(?<=language_model\.model\.)blocks)"
    r"\.(?P<layer>\d+)\.(?P<block>\w+)(?:\.|$)"
)


class Stacking(NamedTuple):
    """How one tensor holds all the experts. See `BlockLayout`."""

    transposed: bool | None
    interleaved: bool


class NameRules(Protocol):
    """Finds the experts' tensors of a family that has no row."""

    def locate(self, name: str) -> tuple[int, str] | None: ...

    def stacking(self, name: str) -> Stacking | None: ...


@dataclass(frozen=True, kw_only=True)
class BlockLayout:
    """What a family's MoE block holds and how. Of several names, the publisher's is first."""

    blocks: tuple[str, ...] = ("mlp",)
    beside: tuple[str, ...] = ()  # parts of the block that are stored directly under the layer
    router: tuple[str, ...] = ("gate",)  # none where the host keeps its router
    selection_bias: tuple[str, ...] = ()
    router_scales: tuple[str, str] | None = None  # of its normalized input, and of each expert
    fp32_router: bool = False
    biases: bool = False  # on the router and the routed experts
    gated: bool = True
    numbered: bool = False  # an expert's projections are published as w1, w3 and w2
    stacked_gate_up: tuple[str, ...] = ("experts.gate_up_proj",)
    stacked_apart: tuple[str, str] = ("experts.gate_proj", "experts.up_proj")
    stacked_down: tuple[str, ...] = ("experts.down_proj",)
    # Stacked weights are [experts, in, out]. None where transformers reads both orientations.
    transposed: bool | None = False
    interleaved: bool = False  # stacked gate and up alternate by row, not by half
    weight_on_input: bool = False
    shared: tuple[str, ...] = ()
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None
    latent_norm: str | None = None  # an RMSNorm of the experts' sum
    # How transformers calls the block: with the rows alone, with token ids, or for a pair.
    # None where it has no such module, so that only the experts can be replaced.
    call: Literal["rows", "token ids", "with weights", "with logits"] | None = "rows"

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.gated else ("up", "down")

    def names(self, module: str, projection: str) -> list[str]:
        """The names that one expert's projection may have."""
        tables = (NUMBERED_NAMES, USUAL_NAMES) if self.numbered else (USUAL_NAMES,)
        return [f"{module}.{table[projection]}" for table in tables]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One model's MoE layers."""

    family: str
    layout: BlockLayout
    num_layers: int
    moe_layers: tuple[int, ...]
    num_experts: int
    top_k: int
    activation: Activation
    hidden_size: int
    intermediate_size: int
    rule: dict[str, Any] = field(default_factory=dict)  # keywords of `Router`
    hash_layers: tuple[int, ...] = ()
    vocabulary: int = 0
    latent_size: int = 0
    shared_size: int = 0
    dense_biases: bool = False  # on the shared expert and the latent projections
    norm_epsilon: float | None = None  # of the block's own RMSNorm, if it has one
    # The layers whose routed or shared experts do not use `activation`.
    routed_activations: Mapping[int, Activation] = field(default_factory=dict)
    shared_activations: Mapping[int, Activation] = field(default_factory=dict)
    name_rules: NameRules | None = None

    @cached_property
    def moe_layer_set(self) -> frozenset[int]:
        """Every tensor's name is looked up, so a search of the tuple would be quadratic."""
        return frozenset(self.moe_layers)

    def shape(self, projection: str) -> tuple[int, int]:
        """`[out, in]` of one routed expert's matrix."""
        hidden, intermediate = self.latent_size or self.hidden_size, self.intermediate_size
        return (hidden, intermediate) if projection == "down" else (intermediate, hidden)

    def locate(self, name: str) -> tuple[int, str] | None:
        """For a name inside an MoE block: the layer's number, and the rest of the name."""
        if self.name_rules is not None:
            return self.name_rules.locate(name)
        match = LAYER_NAME.match(name)
        if not match or (index := int(match["layer"])) not in self.moe_layer_set:
            return None
        if match["block"] in self.layout.beside:
            return index, name[match.start("block") :]
        return (index, name[match.end() :]) if match["block"] in self.layout.blocks else None
