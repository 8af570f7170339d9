"""A dense projection whose weight stays quantized, as a shared expert's does."""

from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import torch
from torch.nn import functional

from moekit.backends.elementwise import dequantizer
from moekit.errors import FLOAT_DTYPES, MoEError, require_tensor
from moekit.formats.codec import Parts
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight, codec_of, parts_of, quantize, weight_from_parts
from moekit.formats.weights import Weight, as_float
from moekit.inference import InferenceModule

# The buffers, in the order of `Parts`.
_PARTS = ("weight", "scale", "global_scale", "zero_point")
_Made = TypeVar("_Made")


class QuantizedLinear(InferenceModule):
    """`[out, in]` weights in a format's standard layout, applied in the input's dtype.

    Attributes:
        format: None once it is unpacked.
    """

    bias: torch.Tensor | None

    def __init__(self, name: str, weight: QuantizedWeight, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.name, self._shape = name, tuple(weight.shape)
        self.format: Format | None = weight.format
        for part, tensor in zip((*_PARTS, "bias"), (*parts_of(weight), bias), strict=True):
            self.register_buffer(part, tensor)

    def matrix(self) -> Weight:
        """A view of the buffers."""
        buffers: dict[str, Any] = self._buffers
        if (format := self.format) is None:
            return buffers["weight"]
        parts = Parts(*(buffers[part] for part in _PARTS))
        return self.keep("matrix", lambda: weight_from_parts(format, parts, self._shape[1]))

    def keep(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """`make()`, once for as long as the buffers stay where they are."""
        if torch.compiler.is_compiling():
            return make()
        addresses = [held.data_ptr() for held in self._buffers.values() if held is not None]
        if self.__dict__.get("_kept", (None,))[0] != addresses:
            self.__dict__["_kept"] = addresses, {}
        made = self.__dict__["_kept"][1]
        if key not in made:
            made[key] = make()
        return made[key]

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        matrix, dtype = self.matrix(), rows.dtype
        label, shape = f"{self.name}'s input", ("tokens", self._shape[1])
        require_tensor(label, rows, FLOAT_DTYPES, shape, matrix.device)
        if isinstance(matrix, torch.Tensor):
            weight = matrix.to(dtype)
        else:
            weight = self.keep(dtype, lambda: dequantizer(matrix, dtype))()
        return functional.linear(rows, weight, None if self.bias is None else self.bias.to(dtype))

    def unpack(self, dtype: torch.dtype) -> None:
        """Hold plain weights from now on, for values that the format cannot hold."""
        weight = as_float(self.matrix()).to(dtype)
        self.format = None
        self._buffers.update(dict.fromkeys(_PARTS), weight=weight)
        self.__dict__.pop("_kept", None)

    def as_entries(self, given: Weight, prefix: str) -> dict[str, torch.Tensor]:
        """New weights as entries of the state dict. Those of another format are quantized."""
        if tuple(given.shape) != self._shape:
            raise MoEError(
                f"{prefix}weight has shape {list(given.shape)}; expected {list(self._shape)}"
            )
        if self.format is None:
            return {f"{prefix}weight": as_float(given)}
        if not isinstance(given, QuantizedWeight) or given.format != self.format:
            # INT4 scales take the dtype of the weights that they are made from.
            dtype = self.get_buffer("scale").dtype if self.format.name == "int4" else torch.float32
            given = quantize(as_float(given).to(dtype), self.format)
        parts = zip(_PARTS, parts_of(given), strict=True)
        return {prefix + part: tensor for part, tensor in parts if tensor is not None}

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        """Refuse codes and scales that the loader would refuse."""
        held: dict[str, Any] = self._buffers
        given = {part: state[prefix + part] for part in _PARTS if prefix + part in state}
        given = {part: tensor for part, tensor in given.items() if held[part] is not None}
        if self.format is None or not given:
            return
        for part, tensor in given.items():
            dtypes = FLOAT_DTYPES if held[part].dtype in FLOAT_DTYPES else (held[part].dtype,)
            require_tensor(prefix + part, tensor, dtypes, held[part].shape)
        device = next(iter(given.values())).device
        merged = (given.get(part, held[part]) for part in _PARTS)
        parts = Parts._make(one if one is None else one.to(device) for one in merged)
        if device.type != "meta" and (
            fault := codec_of(self.format).find_fault(parts, self._shape[1])
        ):
            raise MoEError(f"{prefix}weight: {fault}")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        given = state_dict.get(prefix + "weight")
        if (
            self.format is not None
            and isinstance(given, torch.Tensor)
            and given.dtype in FLOAT_DTYPES
        ):
            # The first release stored it unpacked. Quantizing that again could change its values.
            require_tensor(prefix + "weight", given, FLOAT_DTYPES, self._shape)
            self.unpack(given.dtype)
        self._check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _keeps_dtype(self, buffer: str) -> bool:
        return buffer != "bias" and self.format is not None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.__dict__.pop("_kept", None)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_kept", None)
        return state

    def extra_repr(self) -> str:
        return f"{self._shape[0]} x {self._shape[1]}, {self.format or 'unpacked'}"
