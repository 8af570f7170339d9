"""A checkpoint's tensors, grouped by the module that they belong to."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from moekit.checkpoints.source import Checkpoint
from moekit.errors import FLOAT_DTYPES, MoEError, require_tensor

Tensors = Mapping[str, torch.Tensor]

# Stacked experts are bare parameters, so their scales and biases follow an underscore.
_STACKED = re.compile(r"((?:.*\.)?experts\.(?:gate_up|gate|up|down)_proj)(?:[._](\w+))?")
_PACKED_PARTS = ("weight_packed", "qweight", "blocks")
DATA_PARTS = ("weight", *_PACKED_PARTS)
INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale", "input_scale_2")
# Calibration of activations in ways that moekit never quantizes them.
_NEVER_READ = ("input_zero_point", "output_scale", "output_zero_point")


@dataclass
class Stored:
    """One module's tensors, by their part: "weight", "weight_scale" and so on.

    It notes which parts were asked for, so that none is dropped without a word.
    """

    name: str
    tensors: Tensors
    names: dict[str, str]  # each part's key in `tensors`
    views: tuple[Callable[[str, torch.Tensor], torch.Tensor], ...] = ()
    headers_only: bool = False
    used: set[str] = field(default_factory=set)

    def viewed(self, view: Callable[[str, torch.Tensor], torch.Tensor]) -> Self:
        """The same module, with `view(part, tensor)` applied to whatever is read."""
        return replace(self, views=(*self.views, view))

    def headers(self) -> Self:
        """The same module, with every tensor on the meta device."""
        return replace(self, headers_only=True)

    def __getitem__(self, part: str) -> torch.Tensor:
        if part not in self.names:
            raise MoEError(f"tensor {join_name(self.name, part)} is missing")
        name = self.names[part]
        if not self.headers_only:
            tensor = self.tensors[name]
        elif isinstance(self.tensors, Checkpoint):
            tensor = self.tensors.header(name)
        else:
            tensor = self.tensors[name].detach().to("meta")
        for view in self.views:
            tensor = view(part, tensor)
        return tensor

    def values(self, part: str) -> torch.Tensor:
        """Even after `headers`. It is on the meta device only if its file is not at hand."""
        if part in self.names and isinstance(self.tensors, Checkpoint):
            return self.tensors.read(self.names[part])
        return replace(self, headers_only=False)[part]

    def outline(self) -> tuple[object, ...]:
        """Equal for modules whose tensors have the same parts, dtypes and shapes."""
        headers = self.headers()
        tensors = ((part, headers[part]) for part in sorted(self.names))
        return tuple((part, tensor.dtype, tensor.shape) for part, tensor in tensors)

    def drop_calibration(self) -> None:
        """Forget the activations' scales that nothing could use, whatever they hold."""
        if self.names.keys() & DATA_PARTS:
            is_plain = self.names.keys() <= {"weight", "bias", *INPUT_SCALES, *_NEVER_READ}
            for part in _NEVER_READ + INPUT_SCALES * is_plain:
                self.names.pop(part, None)

    def spelling(self, *parts: str) -> str:
        """The one of `parts` that is present, or else the first."""
        return next((part for part in parts if part in self.names), parts[0])

    def take(
        self,
        part: str,
        dtypes: Collection[torch.dtype] | None = None,
        shape: tuple[int | str, ...] | None = None,
    ) -> torch.Tensor:
        tensor = self[part]
        require_tensor(self.label(part), tensor, dtypes or (tensor.dtype,), shape)
        self.used.add(part)
        return tensor

    def label(self, part: str) -> str:
        return f"tensor {self.names[part]}"

    @property
    def is_packed(self) -> bool:
        if any(part in self.names for part in _PACKED_PARTS):
            return True
        if "weight" not in self.names:
            return False
        return self["weight"].dtype not in (*FLOAT_DTYPES, torch.float64)

    @property
    def has_empty_bias(self) -> bool:
        """AutoGPTQ writes a bias of zeros for every module that has none."""
        if "qweight" not in self.names or "bias" not in self.names:
            return False
        return self["bias"].is_meta or not self["bias"].any()


class Modules:
    """The modules under one prefix, by the rest of their name."""

    def __init__(self, tensors: Tensors, names: Iterable[tuple[str, str]], prefix: str) -> None:
        """`names` pairs each key of `tensors` with its name under `prefix`."""
        self.tensors, self.prefix = tensors, prefix
        self.stored: dict[str, Stored] = {}
        for key, name in names:
            module, part = split_name(name)
            stored = self.stored.setdefault(module, Stored(prefix + module, tensors, {}))
            if stored.names.setdefault(part, key) != key:
                raise MoEError(f"tensor {key} repeats {stored.names[part]}; expected one of them")
        for stored in self.stored.values():
            stored.drop_calibration()

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def get(self, *names: str) -> Stored:
        """The first of `names` that is present, or else an empty module with the first name."""
        found = (self.stored[name] for name in names if name in self.stored)
        return next(found, None) or Stored(self.prefix + names[0], self.tensors, {})

    def require_all_used(self) -> None:
        for stored in self.stored.values():
            unused = sorted(stored.names.keys() - stored.used)
            if unused and not (unused == ["bias"] and stored.has_empty_bias):
                raise MoEError(
                    f"{stored.label(unused[0])} is unexpected: "
                    "the model's config describes nothing that would use it"
                )


def split_name(name: str) -> tuple[str, str]:
    """A tensor's module and part."""
    if match := _STACKED.fullmatch(name):
        return match[1], match[2] or "weight"
    module, _, part = name.rpartition(".")
    return module, part


def join_name(module: str, part: str) -> str:
    if _STACKED.fullmatch(module):
        return module if part == "weight" else f"{module}_{part}"
    return f"{module}.{part}"
