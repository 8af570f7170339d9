"""The shared expert that loaders build, and the mark of a host's that computes the same."""

from typing import Any, NamedTuple

import torch

from moekit.activation import Activation
from moekit.attachments import is_plain
from moekit.backends.elementwise import activate_on_device
from moekit.experts import Experts
from moekit.formats.weights import select_experts
from moekit.options import Options
from moekit.quantized_linear import QuantizedLinear
from moekit.routing import Routing


class SharedExpert(torch.nn.Module):
    def __init__(
        self,
        gate: torch.nn.Module | None,
        up: torch.nn.Module,
        down: torch.nn.Module,
        rule: Activation,
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.activation = gate, up, down, rule

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and (expert := self._as_one_expert(x)) is not None:
            ids = x.new_zeros(len(x), 1, dtype=torch.int32)
            return expert(x, Routing(ids, torch.ones_like(ids, dtype=torch.float32)))
        gate = None if self.gate_proj is None else self.gate_proj(x)
        return self.down_proj(activate_on_device(self.activation, gate, self.up_proj(x)))

    def _as_one_expert(self, x: torch.Tensor) -> Experts | None:
        """On a CPU, dequantizing a whole weight takes far longer than the experts' kernels do."""
        if torch.compiler.is_compiling():
            return None
        modules = {"gate": self.gate_proj, "up": self.up_proj, "down": self.down_proj}
        linears: dict[str, Any] = {name: one for name, one in modules.items() if one is not None}
        if not all(is_plain(one, QuantizedLinear) and one.format for one in linears.values()):
            return None
        up = linears["up"]
        if linears.get("gate", up).format != up.format:
            return None

        def build() -> Experts:
            tensors: dict[str, Any] = {}
            for name, one in linears.items():
                tensors[name] = select_experts(one.matrix(), None)
                tensors[f"{name}_bias"] = None if one.bias is None else one.bias[None]
            options = Options(input_format="none")
            return Experts(**tensors, activation=self.activation, options=options)

        return up.keep((self.activation, *(one.matrix() for one in linears.values())), build)


class _Declaration(NamedTuple):
    activation: Activation
    kind: type[torch.nn.Module]
    settings: dict[str, object]
    others: dict[str, torch.nn.Module | None]  # its children besides the projections


_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def declare_shared_expert(module: torch.nn.Module, activation: Activation) -> None:
    """Let a host's module be fused while unchanged, if it computes what `SharedExpert` does."""
    if not _computes_the_same(module, activation):
        return
    others = {name: one for name, one in module._modules.items() if name not in _PROJECTIONS}
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training"
    }
    vars(module)["_moekit"] = _Declaration(activation, type(module), settings, others)


@torch.no_grad()
def _computes_the_same(module: torch.nn.Module, activation: Activation) -> bool:
    gate, up, down = map(module._modules.get, _PROJECTIONS)
    if (
        type(up) is not torch.nn.Linear
        or down is None
        or not up.weight.numel()
        or up.weight.is_meta
    ):
        return False
    # The second row drives the activation far past any clamp.
    x = torch.randn(2, up.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
    sizes = up.weight.new_tensor([[1], [16]]) / up.weight.float().norm(dim=1).mean()
    x = (x.to(sizes.device) * sizes).to(up.weight.dtype)
    ours, theirs = SharedExpert(gate, up, down, activation)(x).float(), module(x).float()
    return bool(((ours - theirs).norm(dim=1) <= 2e-2 * theirs.norm(dim=1)).all())


def activation_of(module: object) -> Activation | None:
    """None unless calling `module` does just what `SharedExpert` does with its projections."""
    if is_plain(module, SharedExpert):
        return vars(module)["activation"]
    declared: _Declaration | None = getattr(module, "__dict__", {}).get("_moekit")
    if declared is None or not is_plain(module, declared.kind):
        return None
    state = vars(module)
    for name, child in declared.others.items():
        if state["_modules"].get(name) is not child or not is_plain(child, type(child)):
            return None
    same = all(
        state.get(name) is value or state.get(name) == value
        for name, value in declared.settings.items()
    )
    return declared.activation if same else None
