"""Quantized weights and rows, and the functions that make them."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch

from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.formats.codec import SMALLEST_NORMAL, Codec, Parts
from moekit.formats.format import GROUP_SIZES, Format, as_format
from moekit.formats.fp8 import Fp8
from moekit.formats.int4 import Int4
from moekit.formats.int8 import Int8
from moekit.formats.microscaling import Mxfp4, Mxfp8
from moekit.formats.nvfp4 import Nvfp4
from moekit.formats.scales import unpack_ue8m0

_CODECS: dict[str, type[Codec]] = {
    "fp8": Fp8,
    "mxfp8": Mxfp8,
    "mxfp4": Mxfp4,
    "nvfp4": Nvfp4,
    "int8": Int8,
    "int4": Int4,
}


def codec_of(format: Format) -> Codec:
    return _CODECS[format._family](format)


def has_tensor_scale(format: Format) -> bool:
    """Whether one scale spans a whole matrix, so that it can be static."""
    return format.group == (None, None) or codec_of(format).has_global_scale


@dataclass(frozen=True, eq=False, init=False, repr=False)
class _Quantized:
    format: Format
    data: torch.Tensor
    scale: torch.Tensor
    _: KW_ONLY
    global_scale: torch.Tensor | None
    columns: int

    def _adopt(self, format: Format, parts: Parts, columns: int | None) -> Parts:
        if isinstance(parts.global_scale, float | int) and isinstance(parts.data, torch.Tensor):
            overall = parts.data.new_full((), parts.global_scale, dtype=torch.float32)
            parts = parts._replace(global_scale=overall)
        if columns is not None:
            require_integer("columns", columns, least=0)
        parts, columns = codec_of(format).adopt(parts, columns)
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "data", parts.data)
        object.__setattr__(self, "scale", parts.scale)
        object.__setattr__(self, "global_scale", parts.global_scale)
        object.__setattr__(self, "columns", columns)
        return parts

    @property
    def _parts(self) -> Parts:
        return Parts(self.data, self.scale, self.global_scale)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that the packed tensors stand for."""
        return torch.Size((*self.data.shape[:-1], self.columns))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts if part is not None)

    def dequantize(self) -> torch.Tensor:
        """The values, in fp32."""
        return codec_of(self.format).dequantize(self._parts, self.columns)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.format}, {list(self.shape)}, {self.device})"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedWeight(_Quantized):
    """`[experts, out, in]` weights, from packed tensors, which it borrows.

    Args:
        format: a `Format` or a preset's name. "int4" by name takes its group size from the
            shape of `scale`, and is asymmetric if `zero_point` is given.
        data: E4M3 or int8 values, or two 4-bit codes a byte, the even column in the low nibble.
        scale: `[experts, row groups, column groups]` multipliers.
        global_scale: NVFP4's `[experts]` multipliers. compressed-tensors stores their reciprocals.
        zero_point: INT4's uint8 zero points, one for each scale.
        columns: the `in` size, where it is odd and so the last byte is half used.
    """

    zero_point: torch.Tensor | None

    def __init__(
        self,
        format: Format | str,
        data: torch.Tensor,
        scale: torch.Tensor,
        *,
        global_scale: torch.Tensor | None = None,
        zero_point: torch.Tensor | None = None,
        columns: int | None = None,
    ) -> None:
        if format == "int4":
            format = Format(
                "int4", group=_int4_group(data, scale), zero_points=zero_point is not None
            )
        parts = Parts(data, scale, global_scale, zero_point)
        parts = self._adopt(as_format(format), parts, columns)
        object.__setattr__(self, "zero_point", parts.zero_point)

    @property
    def _parts(self) -> Parts:
        return Parts(self.data, self.scale, self.global_scale, self.zero_point)

    def to(self, device: torch.device | str) -> Self:
        """The same weights on `device`."""
        moved = {name: part.to(device) for name, part in present(self._parts).items()}
        return type(self)(self.format, **moved, columns=self.columns)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedRows(_Quantized):
    """`[tokens, hidden]` activations that carry their own format, whatever the weights' is.

    Args:
        format, data, global_scale, columns: as for `QuantizedWeight`, with no expert dimension.
        scale: `[tokens, groups]`, in any strides. UE8M0 bytes may come four to an int32.
        dtype: the dtype of the experts' output.
    """

    dtype: torch.dtype

    def __init__(
        self,
        format: Format | str,
        data: torch.Tensor,
        scale: torch.Tensor,
        *,
        dtype: torch.dtype,
        global_scale: torch.Tensor | None = None,
        columns: int | None = None,
    ) -> None:
        format = _row_format(format)
        if dtype not in FLOAT_DTYPES:
            raise MoEError(f"dtype is {dtype}; expected bfloat16, float16 or float32")
        require_instance("data", data, torch.Tensor)
        if data.dim() != 2:
            raise MoEError(f"data has shape {list(data.shape)}; expected [tokens, hidden]")
        if getattr(scale, "dtype", None) == torch.int32 and format.element == "e4m3":
            scale = unpack_ue8m0(scale, -(-data.shape[1] // (format.group[1] or data.shape[1])))
        self._adopt(format, Parts(data, scale, global_scale), columns)
        object.__setattr__(self, "dtype", dtype)


def present(parts: Parts) -> dict[str, torch.Tensor]:
    """The tensors that a format has, by name."""
    return {name: part for name, part in parts._asdict().items() if part is not None}


@torch.no_grad()
def quantize(weight: torch.Tensor, format: Format | str) -> QuantizedWeight:
    """Round `[experts, out, in]` or `[out, in]` weights to nearest, scaled by their maxima."""
    codec = codec_of(as_format(format))
    require_tensor("weight", weight, FLOAT_DTYPES)
    if weight.dim() not in (2, 3):
        raise MoEError(f"weight has shape {list(weight.shape)}; expected [experts, out, in]")

    def encode(matrix: torch.Tensor, name: str) -> Parts:
        if not matrix.is_meta and not matrix.isfinite().all():
            raise MoEError(f"{name} holds NaN or infinity; expected finite values")
        return codec.quantize(matrix, None)

    if weight.dim() == 2 or weight.is_meta or not len(weight):
        return weight_from_parts(codec.format, encode(weight, "weight"), weight.shape[-1])
    # An expert at a time, so that the fp32 temporaries stay small.
    stacked: dict[str, torch.Tensor] = {}
    for expert, matrix in enumerate(weight):
        for name, part in present(encode(matrix, f"weight of expert {expert}")).items():
            if name not in stacked:
                stacked[name] = part.new_empty(len(weight), *part.shape)
            stacked[name][expert] = part
    return weight_from_parts(codec.format, Parts(**stacked), weight.shape[-1])


@torch.no_grad()
def quantize_rows(
    x: torch.Tensor, format: Format | str, *, scale: torch.Tensor | float | None = None
) -> QuantizedRows:
    """Round `[tokens, hidden]` activations, with no host sync.

    `scale` makes "fp8-tensor"'s scale or "nvfp4"'s global scale static; otherwise it comes from
    the largest finite value. A row that is not finite stays so, and does not affect the others.
    """
    format = _row_format(format)
    require_tensor("x", x, FLOAT_DTYPES, ("tokens", "hidden"))
    if scale is not None:
        if not has_tensor_scale(format):
            raise MoEError(f"scale was given, but {format} has no static scale")
        scale = static_scale("scale", scale, x.device, sync=False)
    data, scales, overall, _ = codec_of(format).quantize(x, scale)
    return QuantizedRows(
        format, data, scales, dtype=x.dtype, global_scale=overall, columns=x.shape[1]
    )


def static_scale(
    name: str, scale: torch.Tensor | float, device: torch.device, *, sync: bool = True
) -> torch.Tensor:
    """One fp32 scalar: the largest, if each expert has its own, since experts share their rows.

    Without `sync`, a tensor's values are not checked.
    """
    if isinstance(scale, float | int):
        if not SMALLEST_NORMAL <= scale <= torch.finfo(torch.float32).max:
            raise MoEError(f"{name} is {scale:g}; expected a positive, finite scale")
        return torch.full((), scale, dtype=torch.float32, device=device)
    require_tensor(name, scale, FLOAT_DTYPES)
    scale = scale.detach().float().flatten()
    if not len(scale):
        raise MoEError(f"{name} is empty; expected a scale")
    if sync and not scale.is_meta:
        sound = scale.isfinite() & (scale >= SMALLEST_NORMAL)
        if not sound.all():
            index = int((~sound).nonzero()[0])
            owner = f" of expert {index}" if len(scale) > 1 else ""
            raise MoEError(f"{name}{owner} is {scale[index]:g}; expected a positive, finite scale")
    return (scale[0] if len(scale) == 1 else scale.max()).to(device)


def _row_format(format: Format | str) -> Format:
    format = as_format(format)
    in_groups = format.element in ("int4", "int8") and format.group[1] is not None
    if format.group[0] not in (None, 1) or in_groups or format.name == "mxfp4":
        raise MoEError(
            f"format {format} is for weights; rows take fp8-tensor, fp8-token, fp8-group128, "
            "fp8-group32, mxfp8, nvfp4 or int8-token"
        )
    return format


def _int4_group(data: object, scale: object) -> int | None:
    if isinstance(data, torch.Tensor) and isinstance(scale, torch.Tensor):
        if data.dim() == scale.dim() > 0:
            columns = data.shape[-1] * data.element_size() * 2
            fits = [size for size in GROUP_SIZES if -(-columns // size) == scale.shape[-1]]
            return max(fits, default=None)
    return None


def parts_of(quantized: QuantizedWeight | QuantizedRows) -> Parts:
    """Its packed tensors, as its codec takes them."""
    return quantized._parts


def weight_from_parts(format: Format, parts: Parts, columns: int) -> QuantizedWeight:
    return QuantizedWeight(format, **parts._asdict(), columns=columns)
