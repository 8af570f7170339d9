"""Symmetric INT8 with one fp32 scale for each row, or for each group of its columns."""

import torch

from moekit.formats.codec import SMALLEST_MAXIMUM, Codec, Parts
from moekit.formats.format import Format
from moekit.formats.groups import divide, group_max, spread

INT8_MAX = 127.0


class Int8(Codec):
    data_dtype = torch.int8

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self.scales_may_vanish = format.group[1] is not None

    def quantize(self, values: torch.Tensor, static_scale: torch.Tensor | None) -> Parts:
        values, group = values.float(), self.format.group
        maximum = group_max(values.abs(), group).clamp(min=SMALLEST_MAXIMUM)
        scale = divide(maximum, INT8_MAX)
        # A row that is not finite keeps that in its scale.
        codes = values / spread(scale, group, values.shape)
        return Parts(codes.round_().nan_to_num_(0.0).to(torch.int8), scale)

    def decode(self, parts: Parts, columns: int) -> torch.Tensor:
        return parts.data.float()
