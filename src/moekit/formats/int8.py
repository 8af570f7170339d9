"""Symmetric INT8 with one fp32 scale a row."""

import torch

from moekit.formats.codec import SMALLEST_MAXIMUM, Codec, Parts
from moekit.formats.groups import divide, group_max

INT8_MAX = 127.0


class Int8(Codec):
    data_dtype = torch.int8

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values = values.float()
        maximum = group_max(values.abs(), self.format.group).clamp(min=SMALLEST_MAXIMUM)
        scale = divide(maximum, INT8_MAX)
        # A row that is not finite keeps that in its scale.
        return Parts((values / scale).round_().nan_to_num_(0.0).to(torch.int8), scale)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return parts.data.float()
