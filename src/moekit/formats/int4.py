"""INT4 in groups of columns: value = (nibble - zero point) * scale, the zero point 8 by default.

The bytes are those of compressed-tensors' int32 words. Scales keep their own float dtype, since
widening them would cost a tenth more memory at groups of 32.
"""

import torch

from moekit.errors import FLOAT_DTYPES, MoEError, require_tensor
from moekit.formats.codec import Codec, Parts
from moekit.formats.elements import pack_nibbles, unpack_nibbles
from moekit.formats.groups import divide, group_max, spread

SYMMETRIC_ZERO = 8
LARGEST_CODE = 15


class Int4(Codec):
    data_dtype = torch.uint8
    codes_per_byte = 2
    scales_may_vanish = True

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        dtype, values, group = values.dtype, values.float(), self.format.group
        above, below = group_max(values, group), group_max(-values, group)
        span = above + below if self.format.zero_points else 2 * torch.maximum(above, below)
        scale = divide(span, LARGEST_CODE).clamp(min=torch.finfo(dtype).tiny).to(dtype)
        codes = (values / spread(scale.float(), group, values.shape)).round_()
        zero_point = None
        if self.format.zero_points:
            zero_point = (below / scale.float()).round_().clamp_(0, LARGEST_CODE).to(torch.uint8)
        codes += self._zero(zero_point, values.shape)
        data = pack_nibbles(codes.clamp_(0, LARGEST_CODE).to(torch.uint8))
        return Parts(data, scale, None, zero_point)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        codes = unpack_nibbles(parts.data, columns).float()
        return codes.sub_(self._zero(parts.zero_point, codes.shape))

    def _zero(self, zero_point: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor | int:
        return (
            SYMMETRIC_ZERO if zero_point is None else spread(zero_point, self.format.group, shape)
        )

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        require_tensor("int4 data", data, (torch.uint8, torch.int32))
        if data.dtype == torch.int32 and data.dim() and data.stride(-1) != 1:
            data = data.clone(memory_format=torch.contiguous_format)
        return data.view(torch.uint8)

    def adopt_scale(self, scale: torch.Tensor) -> torch.Tensor:
        require_tensor("int4 scale", scale, FLOAT_DTYPES)
        return scale

    def adopt_zero_point(self, zero_point: torch.Tensor | None, rows: int) -> torch.Tensor | None:
        if not self.format.zero_points:
            return super().adopt_zero_point(zero_point, rows)
        if zero_point is None:
            raise MoEError(f"{self.format!r} needs a zero_point")
        require_tensor("int4 zero_point", zero_point, (torch.uint8, torch.int32))
        if zero_point.dtype == torch.uint8:
            return zero_point
        if zero_point.dim() < 2 or zero_point.shape[-2] != -(-rows // 8):
            raise MoEError(
                f"int32 zero_point has shape {list(zero_point.shape)}; expected {rows} rows "
                "packed eight to a word, or one uint8 for each scale"
            )
        shifts = torch.arange(0, 32, 4, device=zero_point.device)[:, None]
        nibbles = (zero_point[..., None, :] >> shifts & 15).flatten(-3, -2)
        return nibbles[..., :rows, :].to(torch.uint8)

    def find_fault(self, parts: Parts, columns: int) -> str | None:
        # GPTQ stores its zero points minus one, so 16 occurs.
        if parts.zero_point is not None and (parts.zero_point > LARGEST_CODE + 1).any():
            return f"its zero_point holds {parts.zero_point.max()}; expected 0 to 16"
        return super().find_fault(parts, columns)
