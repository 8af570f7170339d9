"""E4M3 with fp32 scales: for a tensor, a row, a block or a group of columns."""

import torch

from moekit.errors import require_tensor
from moekit.formats.codec import SMALLEST_MAXIMUM, Codec, Parts, finite_max
from moekit.formats.elements import E4M3, E4M3_MAX, decode_e4m3, encode_e4m3, holds_nan
from moekit.formats.groups import divide, group_max, spread
from moekit.formats.scales import UE8M0_DTYPES, decode_ue8m0, encode_ue8m0


class Fp8(Codec):
    data_dtype = E4M3

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values, group = values.float(), self.format.group
        if static_scale is not None:
            scale = static_scale.expand(*values.shape[:-2], 1, 1).contiguous()
        elif group == (None, None):
            scale = divide(finite_max(values), E4M3_MAX)
        else:
            scale = divide(group_max(values.abs(), group).clamp(min=SMALLEST_MAXIMUM), E4M3_MAX)
        if self.format.scale_type == "ue8m0":
            scale = decode_ue8m0(encode_ue8m0(scale))
        return Parts(encode_e4m3(values / spread(scale, group, values.shape)), scale)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return decode_e4m3(parts.data)

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        require_tensor(f"{self.format.name} data", data, (E4M3, torch.uint8))
        return data.view(E4M3)

    def adopt_scale(self, scale: torch.Tensor) -> torch.Tensor:
        if getattr(scale, "dtype", None) in UE8M0_DTYPES:
            return decode_ue8m0(scale.view(torch.uint8))
        return super().adopt_scale(scale)

    def find_fault(self, parts: Parts, columns: int) -> str | None:
        return find_nan_code(parts.data) or super().find_fault(parts, columns)


def find_nan_code(data: torch.Tensor) -> str | None:
    """Kernels decode weights by moving bits, which would read a NaN code as 480."""
    return "its data holds NaN; expected finite FP8 values" if holds_nan(data) else None
