"""What a backend is given and what it provides. Provisional: it may change between releases."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from moekit.activation import Activation
from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.repacking import Repacked, WeightLayout, repack
from moekit.backends.routing import route_on_device
from moekit.formats.codec import Parts
from moekit.formats.format import Format, as_format
from moekit.formats.tensors import QuantizedRows, QuantizedWeight, parts_of, weight_from_parts
from moekit.formats.weights import Weight
from moekit.options import Options
from moekit.routing import Routing, Scores

Rows = torch.Tensor | QuantizedRows

PROJECTIONS = ("gate", "up", "down")
# A projection's tensors are named "<projection>_<part>", in the order of `Parts`.
PARTS = ("weight", "scale", "global_scale", "zero_point")

# A batch whose temporaries would pass this runs in chunks.
WORKSPACE_CEILING = 2 << 30


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """One layer's experts, already validated. See `Experts` for the fields.

    The tensors are the layer's own and can be rewritten in place between calls, so a backend
    reads them where they lie and keeps nothing derived from their values.

    Attributes:
        owns_weights: nobody else reads the weights, so the backend may repack them.
        repacked: what the backend's `weight_layout` made. The tensors that these replace are then
            placeholders, with a shape, a dtype and a device but no values.
        tuned_experts: where the weights are a cache's slots, the experts that routes are spread
            over. It only steers tile sizes.
    """

    up: Weight
    down: Weight
    gate: Weight | None
    activation: Activation
    gate_bias: torch.Tensor | None
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    input_scale: torch.Tensor | None  # an fp32 scalar
    down_input_scale: torch.Tensor | None
    expert_map: torch.Tensor | None
    weight_on_input: bool
    options: Options
    owns_weights: bool = False
    repacked: dict[str, torch.Tensor] | None = None
    tuned_experts: int | None = None

    @property
    def local_experts(self) -> int:
        return self.up.shape[0]

    @property
    def global_experts(self) -> int:
        return self.local_experts if self.expert_map is None else len(self.expert_map)

    @property
    def hidden_size(self) -> int:
        return self.up.shape[2]

    @property
    def intermediate_size(self) -> int:
        return self.up.shape[1]

    @property
    def device(self) -> torch.device:
        return self.up.device

    @property
    def named_input_format(self) -> Format | None:
        """The activation quantization that the caller asked for by name."""
        name = self.options.input_format
        return None if name in ("auto", "none") else as_format(name)

    def per_expert_tensors(self) -> dict[str, torch.Tensor | None]:
        """Weights, scales, zero points and biases, by their names in a state dict."""
        tensors: dict[str, torch.Tensor | None] = {}
        for name in PROJECTIONS:
            weight = getattr(self, name)
            parts = parts_of(weight) if isinstance(weight, QuantizedWeight) else (weight,)
            tensors |= {f"{name}_{part}": one for part, one in zip(PARTS, parts, strict=False)}
            tensors[f"{name}_bias"] = getattr(self, f"{name}_bias")
        return tensors

    def held_tensors(self) -> dict[str, torch.Tensor]:
        """Those of `per_expert_tensors` that this layer has."""
        return {name: one for name, one in self.per_expert_tensors().items() if one is not None}

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        """This layer, with some of its `per_expert_tensors` replaced."""
        held, changes = self.per_expert_tensors() | dict(tensors), dict[str, Any]()
        for name in PROJECTIONS:
            changes[name], changes[f"{name}_bias"] = held[f"{name}_weight"], held[f"{name}_bias"]
            if isinstance(weight := getattr(self, name), QuantizedWeight):
                changes[name] = weight_named(name, held, weight.format, weight.columns)
        return replace(self, **changes)

    def local_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 indexes into the weights, and -1 for every hole."""
        live = (ids >= 0) & (ids < self.global_experts)
        local = ids.long() * live
        if self.expert_map is not None:
            local = self.expert_map[local].long()
        return local.masked_fill(~live, -1)


def weight_named(
    projection: str, tensors: Mapping[str, Any], format: Format, columns: int
) -> QuantizedWeight:
    """A projection's weight, from tensors that have their names in a state dict."""
    parts = Parts(*(tensors[f"{projection}_{part}"] for part in PARTS))
    return weight_from_parts(format, parts, columns)


class Backend(abc.ABC):
    """One way to run one layer's experts. Its arguments arrive checked, and never empty."""

    name: ClassVar[str]
    fuses_dense = 0  # `fuse_dense` is asked for calls of up to this many tokens

    def __init__(self, description: Description) -> None:
        self.description = description

    @classmethod
    @abc.abstractmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        """Why this backend cannot honour all of `description` on `device`, or None if it can.

        The tensors may be on the meta device.
        """

    @classmethod
    def weight_layout(cls, description: Description) -> WeightLayout | None:
        """The layout that it wants in place of the standard one. Asked only if `owns_weights`."""
        return None

    @abc.abstractmethod
    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        """`[tokens, top_k, hidden]` outputs in `x.dtype`, not weighted; holes are zero."""

    @abc.abstractmethod
    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        """`[tokens, hidden]` in `x.dtype`: the weighted sum of each token's routes."""

    @abc.abstractmethod
    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """An upper bound on a call's temporaries, up to `tokens` and whatever the routing."""

    def route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        """`run` from logits. A backend overrides this to fuse the routing into its kernels."""
        return self.run(x, route_on_device(scores))

    def fuse_dense(
        self, router: DenseProjection | None, shared: SharedWeights | None, dtype: torch.dtype
    ) -> FusedDense | None:
        """Its own way to run these around `run`, or None to leave them to PyTorch."""
        return None

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        """Token counts that between them reach every kernel used up to `max_tokens`."""
        return [1]

    def compile_ahead(  # noqa: B027 (it is optional)
        self, calls: Iterable[tuple[torch.Tensor, Routing | Scores]], *, summed: bool
    ) -> None:
        """A warm-up is about to make such calls. Their tensors hold no values, and none may run."""

    def describe(self, top_k: int) -> list[str]:
        """Lines for `explain`: the kernels used, and how activations are quantized."""
        return [f"activations: {self.description.named_input_format or 'not quantized'}"]


def in_own_layout(
    backend: type[Backend], layer: Description
) -> tuple[Description, Repacked | None]:
    """`layer` as `backend` would be given it, with a repacked copy if it asks for one."""
    if not layer.owns_weights or (layout := backend.weight_layout(layer)) is None:
        return layer, None
    repacked = repack(backend.name, layout, layer.held_tensors())
    return replace(layer.with_tensors(repacked.placeholders), repacked=repacked.tensors), repacked
