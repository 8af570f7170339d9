"""NVFP4: E2M1 elements, one E4M3 scale for 16 columns and one fp32 multiplier a matrix."""

import torch

from moekit.errors import require_tensor
from moekit.formats.codec import Codec, Parts, finite_max
from moekit.formats.elements import (
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
)
from moekit.formats.groups import divide, group_max, spread


class Nvfp4(Codec):
    data_dtype = torch.uint8
    codes_per_byte = 2
    has_global_scale = True
    scales_may_vanish = True

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values, group = values.float(), self.format.group
        if static_scale is None:
            overall = divide(finite_max(values), E4M3_MAX * E2M1_MAX)
        else:
            overall = static_scale.expand(*values.shape[:-2], 1, 1).contiguous()
        scale = encode_e4m3(group_max(values.abs(), group) / (E2M1_MAX * overall))
        # Elements are rounded against the scale as stored, not as wished.
        step = spread(decode_e4m3(scale) * overall, group, values.shape)
        codes = encode_e2m1(torch.where(step > 0, values / step, 0.0))
        return Parts(codes, scale, overall[..., 0, 0])

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return decode_e2m1(parts.data, columns)

    def decode_scale(self, scale: torch.Tensor) -> torch.Tensor:
        return decode_e4m3(scale)

    def adopt_data(self, data: torch.Tensor) -> torch.Tensor:
        require_tensor("nvfp4 data", data, (torch.uint8, torch.int8, torch.float4_e2m1fn_x2))
        return data.view(torch.uint8)

    def adopt_scale(self, scale: torch.Tensor) -> torch.Tensor:
        require_tensor("nvfp4 scale", scale, (E4M3, torch.uint8))
        return scale.view(E4M3)
