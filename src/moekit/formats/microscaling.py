"""MXFP8 and MXFP4: E4M3 or E2M1 elements with one UE8M0 byte for 32 columns."""

import torch

from moekit.errors import require_tensor
from moekit.formats.codec import SMALLEST_MAXIMUM, Codec, Parts
from moekit.formats.elements import (
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
)
from moekit.formats.fp8 import find_nan_code
from moekit.formats.groups import divide, group_max, spread
from moekit.formats.scales import UE8M0_DTYPES, UE8M0_NAN, decode_ue8m0, encode_ue8m0


class _Microscaling(Codec):
    def _normalize(self, values: torch.Tensor, largest: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Scales round up, so that no element saturates."""
        values, group = values.float(), self.format.group
        maximum = group_max(values.abs(), group).clamp(min=SMALLEST_MAXIMUM)
        scale = encode_ue8m0(divide(maximum, largest))
        return values / spread(decode_ue8m0(scale), group, values.shape), scale

    def decode_scale(self, scale: torch.Tensor) -> torch.Tensor:
        return decode_ue8m0(scale)

    def adopt_scale(self, scale: torch.Tensor) -> torch.Tensor:
        require_tensor(f"{self.format.name} scale", scale, UE8M0_DTYPES)
        return scale.view(torch.uint8)

    def find_fault(self, parts: Parts, columns: int) -> str | None:
        if not parts.scale.numel():
            return None
        largest = parts.scale.max().item()
        if largest == UE8M0_NAN:
            return "its scale holds byte 255, which is NaN; expected finite scales"
        return super().find_fault(parts, columns) if largest == 0 else None


class Mxfp8(_Microscaling):
    data_dtype = E4M3

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values, scale = self._normalize(values, E4M3_MAX)
        return Parts(encode_e4m3(values), scale)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return decode_e4m3(parts.data)

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        require_tensor("mxfp8 data", data, (E4M3, torch.uint8))
        return data.view(E4M3)

    def find_fault(self, parts: Parts, columns: int) -> str | None:
        return find_nan_code(parts.data) or super().find_fault(parts, columns)


class Mxfp4(_Microscaling):
    data_dtype = torch.uint8
    codes_per_byte = 2

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values, scale = self._normalize(values, E2M1_MAX)
        return Parts(encode_e2m1(values), scale)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return decode_e2m1(parts.data, columns)

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        require_tensor("mxfp4 data", data, (torch.uint8, torch.int8, torch.float4_e2m1fn_x2))
        return data.view(torch.uint8)
