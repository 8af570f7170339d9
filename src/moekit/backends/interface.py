"""What a backend is given and what it provides. Provisional: it may change between releases."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch

from moekit.activation import Activation
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows
from moekit.formats.weights import Weight
from moekit.options import Options
from moekit.routing import Routing, Scores, route

Rows = torch.Tensor | QuantizedRows

# A batch whose temporaries would pass this runs in chunks.
WORKSPACE_CEILING = 2 << 30


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """One layer's experts, already validated. See `Experts` for the fields.

    The tensors are the layer's own and can be rewritten in place between calls, so a backend
    reads them where they lie and keeps nothing derived from their values.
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
        """The rounding that the caller asked for by name."""
        name = self.options.input_format
        return None if name in ("auto", "none") else Format(name)

    def local_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """int64 indexes into the weights, and -1 for every hole."""
        live = (ids >= 0) & (ids < self.global_experts)
        local = ids.long() * live
        if self.expert_map is not None:
            local = self.expert_map[local].long()
        return local.masked_fill(~live, -1)


class Backend(abc.ABC):
    """One way to run one layer's experts. Its arguments arrive checked, and never empty."""

    name: ClassVar[str]

    def __init__(self, description: Description) -> None:
        self.description = description

    @classmethod
    @abc.abstractmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        """Why this backend cannot honour all of `description` on `device`, or None if it can.

        The tensors may be on the meta device.
        """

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
        return self.run(x, route(scores))

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        """Token counts that between them reach every kernel used up to `max_tokens`."""
        return [1]

    def describe(self, top_k: int) -> list[str]:
        """Lines for `explain`: the kernels used, and how activations are rounded."""
        return [f"activations: {self.description.named_input_format or 'not rounded'}"]
