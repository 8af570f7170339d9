"""What a number format provides, and the parts that follow from its description alone."""

import abc
from typing import NamedTuple

import torch

from moekit.errors import FLOAT_DTYPES, MoEError, require_tensor
from moekit.formats.format import Format
from moekit.formats.groups import count_groups, group_max, multiply_in_place

# An all-zero group still needs a scale to divide by.
SMALLEST_MAXIMUM = 1e-10
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


class Parts(NamedTuple):
    """The tensors of `[..., rows, columns]` quantized matrices."""

    data: torch.Tensor  # [..., rows, columns / codes a byte]
    scale: torch.Tensor  # [..., row groups, column groups]
    global_scale: torch.Tensor | None = None  # fp32 [...], a multiplier
    zero_point: torch.Tensor | None = None  # uint8, shaped like `scale`

    def select(self, index: int | slice | torch.Tensor | None) -> "Parts":
        """The matrices at `index` of the first dimension."""
        others = (self.global_scale, self.zero_point)
        optional = (None if part is None else part[index] for part in others)
        return Parts(self.data[index], self.scale[index], *optional)


class Codec(abc.ABC):
    """value = decode(data) * decode_scale(scale) * global_scale."""

    data_dtype: torch.dtype
    codes_per_byte = 1
    has_global_scale = False
    # Whether one group's scale may underflow to zero in a sound checkpoint.
    scales_may_vanish = False

    def __init__(self, format: Format) -> None:
        self.format = format

    @abc.abstractmethod
    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        """Round to nearest. `static_scale` replaces the scale that spans a whole matrix."""

    @abc.abstractmethod
    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        """The codes as a new fp32 tensor, before any scale."""

    def decode_scale(self, scale: torch.Tensor) -> torch.Tensor:
        return scale.float()

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        """`data` in the standard dtype, without a copy."""
        require_tensor(f"{self.format.name} data", data, (self.data_dtype,))
        return data

    def adopt_scale(self, scale: torch.Tensor) -> torch.Tensor:
        """`scale` in the standard dtype, with its values unchanged."""
        require_tensor(f"{self.format.name} scale", scale, FLOAT_DTYPES)
        return scale.float()

    def adopt_zero_point(self, zero_point: torch.Tensor | None, rows: int) -> torch.Tensor | None:
        if zero_point is not None:
            raise MoEError(f"zero_point was given, but {self.format!r} has no zero points")
        return None

    def adopt(self, parts: Parts, columns: int | None) -> tuple[Parts, int]:
        """Check the shapes and dtypes of packed tensors, and give them the standard ones."""
        name, data = self.format.name, self.adopt_data(parts.data)
        if data.dim() < 2:
            raise MoEError(f"{name} data has shape {list(data.shape)}; expected a matrix")
        *batch, rows, width = data.shape
        columns = width * self.codes_per_byte if columns is None else columns
        if -(-columns // self.codes_per_byte) != width:
            raise MoEError(f"{name} data has {width} bytes a row, which is not {columns} columns")
        groups = (*batch, *count_groups(self.format.group, rows, columns))
        scale = _fit(f"{name} scale", self.adopt_scale(parts.scale), groups, data)
        zero_point = self.adopt_zero_point(parts.zero_point, rows)
        if zero_point is not None:
            zero_point = _fit(f"{name} zero_point", zero_point, groups, data)
        global_scale = parts.global_scale
        if (global_scale is not None) != self.has_global_scale:
            needs = "needs a" if self.has_global_scale else "has no"
            raise MoEError(f"{name} {needs} global_scale")
        if global_scale is not None:
            require_tensor(f"{name} global_scale", global_scale, FLOAT_DTYPES)
            global_scale = _fit(f"{name} global_scale", global_scale.float(), tuple(batch), data)
        return Parts(data, scale, global_scale, zero_point), columns

    def dequantize(self, parts: Parts, columns: int) -> torch.Tensor:
        values = self.decode(parts, columns)
        values = multiply_in_place(values, self.decode_scale(parts.scale), self.format.group)
        if parts.global_scale is not None:
            values.mul_(parts.global_scale[..., None, None])
        return values

    def find_fault(self, parts: Parts, columns: int) -> str | None:
        """Why one matrix cannot be a sound weight, if it cannot."""
        if parts.global_scale is not None:
            if not SMALLEST_NORMAL <= (found := parts.global_scale.item()) < torch.inf:
                return f"its global_scale is {found:g}; expected a positive, finite scale"
        scale = self.decode_scale(parts.scale)
        if not scale.isfinite().all():
            return f"its scale holds {scale[~scale.isfinite()][0]:g}; expected finite scales"
        dead = scale.abs() < SMALLEST_NORMAL
        if dead.all() if self.scales_may_vanish else dead.any():
            dead &= group_max(self.decode(parts, columns).abs(), self.format.group) > 0
            if dead.any():
                return f"its scale holds {scale[dead][0]:g}, which erases non-zero codes"
        return None

    def alignment(self, dimension: int) -> int:
        """What a cut along the rows (-2) or the columns (-1) must start on a multiple of."""
        return self.format.group[dimension] or (self.codes_per_byte if dimension == -1 else 1)

    def shard(self, parts: Parts, dimension: int, start: int, stop: int) -> Parts:
        """Views of rows or columns `start:stop`."""
        if start % self.alignment(dimension):
            raise MoEError(
                f"a cut at {start} splits a scale group of {self.format}; "
                f"expected a multiple of {self.alignment(dimension)}"
            )

        def cut(tensor: torch.Tensor, unit: int | None) -> torch.Tensor:
            if unit is None:
                return tensor
            return tensor.narrow(dimension, start // unit, -(-stop // unit) - start // unit)

        size = self.format.group[dimension]
        return Parts(
            cut(parts.data, self.codes_per_byte if dimension == -1 else 1),
            cut(parts.scale, size),
            parts.global_scale,
            None if parts.zero_point is None else cut(parts.zero_point, size),
        )


def finite_max(values: torch.Tensor) -> torch.Tensor:
    """Each matrix's largest finite magnitude, so that one bad row cannot spoil the others."""
    largest = group_max(values.abs().nan_to_num_(0.0, 0.0), (None, None))
    return largest.clamp(min=SMALLEST_MAXIMUM)


def _fit(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], data: torch.Tensor
) -> torch.Tensor:
    """`tensor` as `shape`, which it may spell with more or fewer trailing ones."""

    def trimmed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return trimmed(sizes[:-1]) if sizes and sizes[-1] == 1 else tuple(sizes)

    if tensor.device != data.device:
        raise MoEError(f"{name} is on {tensor.device}; expected it with its data, on {data.device}")
    if tensor.dim() == 0 and len(trimmed(shape)) <= data.dim() - 2:
        return tensor.expand(shape).contiguous()
    if trimmed(tensor.shape) != trimmed(shape):
        raise MoEError(
            f"{name} has shape {list(tensor.shape)}; "
            f"expected {list(shape)} for data of shape {list(data.shape)}"
        )
    return tensor.reshape(shape)
