"""An expert's activation function, as data, with its plain PyTorch specification."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch.nn import functional

from moekit.errors import MoEError, require_choice, require_number

# The parameters that each kind takes, with their defaults.
_PARAMETERS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None},
    "gelu": {},
    "gelu-tanh": {},
    "relu2": {},
    "swiglu-oai": {"limit": 7.0, "alpha": 1.702, "beta": 1.0},
    "swiglu-step": {"limit": 7.0},
    "situ": {"limit": None, "beta": 4.0},
}
_GATED_ONLY = ("swiglu-oai", "swiglu-step", "situ")
_SPELLINGS = {
    "swish": "silu",
    "swiglu": "silu",
    "gelu-pytorch-tanh": "gelu-tanh",
    "gelu-new": "gelu-tanh",
    "swigluoai": "swiglu-oai",
    "swigluoai-uninterleave": "swiglu-oai",
    "swiglustep": "swiglu-step",
}


@dataclass(frozen=True)
class Activation:
    """What an expert applies to its gate `g` and up `u` projections.

    | kind        | gated                                                          |
    |-------------|----------------------------------------------------------------|
    | silu        | silu(min(g, limit)) * clip(u, limit)                           |
    | gelu        | gelu(g) * u; gelu-tanh and relu2 likewise                      |
    | swiglu-oai  | h * sigmoid(alpha * h) * (clip(u, limit) + beta), h = min(g, limit) |
    | swiglu-step | min(silu(g), limit) * clip(u, limit)                           |
    | situ        | beta * tanh(g / beta) * sigmoid(g) * limit * tanh(u / limit)   |

    Without a gate, silu, gelu, gelu-tanh and relu2 apply to `u` alone.
    """

    kind: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        kind = self.kind
        if isinstance(kind, str):
            kind = kind.lower().replace("_", "-").removesuffix("-no-mul")
            kind = _SPELLINGS.get(kind, kind)
        require_choice("activation", kind, _PARAMETERS)
        object.__setattr__(self, "kind", kind)
        for name in ("limit", "alpha", "beta"):
            value = getattr(self, name)
            if value is None:
                value = _PARAMETERS[kind].get(name)
            elif name not in _PARAMETERS[kind]:
                raise MoEError(f"activation {kind!r} takes no {name}, but {name}={value} was given")
            else:
                is_offset = (kind, name) == ("swiglu-oai", "beta")
                require_number(f"activation {name}", value, positive=not is_offset)
            object.__setattr__(self, name, None if value is None else float(value))


def resolve_activation(activation: "str | Activation", *, gated: bool) -> Activation:
    """The rule that `activation` names, once it is known to suit the experts."""
    if not isinstance(activation, Activation):
        spelling, activation = activation, Activation(activation)
        if gated and spelling.lower().replace("_", "-").endswith("-no-mul"):
            raise MoEError(f"activation {spelling!r} is for non-gated experts, but gate was given")
    if not gated and (activation.kind in _GATED_ONLY or activation.limit is not None):
        raise MoEError(f"{activation} needs a gate projection, but gate is None")
    return activation


def activate(rule: Activation, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    """The specification that every kernel's activation follows."""
    if gate is None:
        return _curve(rule.kind, up)
    limit, alpha, beta = rule.limit, rule.alpha or 0.0, rule.beta or 0.0
    if rule.kind == "situ":
        up = up if limit is None else limit * torch.tanh(up / limit)
        return beta * torch.tanh(gate / beta) * gate.sigmoid() * up
    if limit is not None:
        up = up.clamp(-limit, limit)
        if rule.kind == "swiglu-step":
            return functional.silu(gate).clamp(max=limit) * up
        gate = gate.clamp(max=limit)
    if rule.kind == "swiglu-oai":
        return gate * (alpha * gate).sigmoid() * (up + beta)
    return _curve(rule.kind, gate) * up


def _curve(kind: str, values: torch.Tensor) -> torch.Tensor:
    if kind == "silu":
        return functional.silu(values)
    if kind == "relu2":
        return values.relu().square()
    return functional.gelu(values, approximate="tanh" if kind == "gelu-tanh" else "none")
