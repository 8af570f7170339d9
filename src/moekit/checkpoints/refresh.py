"""Weight updates: from a checkpoint's names and layouts to a loaded layer's `state_dict()`."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.dialects.scheme import Dialect
from moekit.checkpoints.projections import find_projections
from moekit.checkpoints.routed import LoadPlan, build_experts
from moekit.checkpoints.stored import Modules
from moekit.checkpoints.surroundings import State, read_surroundings
from moekit.errors import MoEError, require_instance
from moekit.layer import MoE
from moekit.options import Options


@dataclass(frozen=True)
class Refresh:
    """It holds no tensor and no file, so a layer can be copied, pickled and freed."""

    architecture: Architecture
    dialect: Dialect | None
    index: int
    prefix: str
    plan: LoadPlan
    entries: frozenset[str]
    has_merged_adapter: bool = False

    @classmethod
    def of(
        cls,
        layer: MoE,
        architecture: Architecture,
        dialect: Dialect | None,
        index: int,
        prefix: str,
        plan: LoadPlan,
    ) -> Self:
        for name, format in plan.formats.items():
            # INT4 scales take the dtype of the weights that they are made from.
            if format is not None and format.name == "int4":
                plan = dataclasses.replace(
                    plan, dtype=getattr(layer.experts, f"{name}_scale").dtype
                )
        return cls(architecture, dialect, index, prefix, plan, frozenset(layer.state_dict()))

    @torch.no_grad()
    def __call__(self, tensors: State) -> State:
        if tensors.keys() <= self.entries:
            return tensors
        for name, tensor in tensors.items():
            require_instance("a tensor's name", name, str)
            require_instance(f"tensor {name}", tensor, torch.Tensor)
        if self.has_merged_adapter:
            raise MoEError(
                f"an adapter is merged into the weights of {self.prefix}*, and new ones would drop "
                "it; load the model without the adapter, and pass merged weights"
            )
        names = {name: self._inside(name) for name in tensors}
        # A patched model keeps its own shared expert, where gate and up may be one tensor.
        entries = {name: self._shared_entry(inside) for name, inside in names.items()}
        kept = {entry: tensors[name] for name, entry in entries.items() if entry in self.entries}
        others = (pair for pair in names.items() if entries[pair[0]] not in self.entries)
        block = Modules(tensors, others, self.prefix)
        architecture, layout = self.architecture, self.architecture.layout
        # In fp32, since the layer may have been cast since it was loaded.
        state = kept | read_surroundings(
            block, architecture, self.dialect, self.index, torch.float32, required=()
        )
        routed = ("experts.", *layout.stacked_apart, *layout.stacked_gate_up, *layout.stacked_down)
        if any(name.startswith(routed) for name in block.stored):
            state |= self._experts(block)
        block.require_all_used()
        return state

    def _inside(self, name: str) -> str:
        place = self.architecture.locate(name)
        if place is not None and place[0] != self.index:
            raise MoEError(f"tensor {name} is layer {place[0]}'s; expected those of {self.prefix}*")
        return name if place is None else place[1]

    def _shared_entry(self, inside: str) -> str | None:
        module, _, rest = inside.partition(".")
        is_fused = module in self.architecture.layout.shared and rest == "gate_up_proj.weight"
        return f"shared.{rest}" if is_fused else None

    def _experts(self, block: Modules) -> State:
        """All of them or none, so that a lost tensor cannot leave one expert stale."""
        projections = find_projections(block, self.architecture, self.dialect)
        down = projections["down"]
        plan = self.plan
        # A trainer's plain weights bring no calibration, so the static scales stay.
        if down.modules[0][1] is None:
            plan = dataclasses.replace(plan, static=False)
        if not any(plan.formats.values()):
            header = down.headers[0]
            dtype = header.dtype if isinstance(header, torch.Tensor) else torch.float32
            plan = dataclasses.replace(plan, dtype=dtype)
        # Only the tensors are wanted of these experts, so their options need not hold.
        plan = dataclasses.replace(plan, options=Options())
        experts = build_experts(
            projections, self.architecture, plan, down.matrix(0).device, borrow=True
        )
        return experts.state_dict(prefix="experts.")
