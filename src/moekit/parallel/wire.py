"""A token as it travels: one run of bytes, so that one collective or one copy moves it.

| row data | scales | NVFP4's global scale | top_k int32 ids | top_k fp32 weights | padding |

A transport whose packets all reach every rank can ask for a stamp after the weights.
"""

from typing import NamedTuple

import torch

from moekit.backends.interface import Rows
from moekit.errors import require_choice
from moekit.formats.format import Format, as_format
from moekit.formats.scales import encode_ue8m0
from moekit.formats.tensors import QuantizedRows, codec_of, quantize_rows
from moekit.parallel.stamps import STAMP_SIZE
from moekit.routing import Routing

WIRE_FORMATS = ("fp8-token", "fp8-group128", "fp8-group32", "mxfp8", "nvfp4", "int8-token")
# Rows start on a sector of GPU memory, so that kernels can read them in place at full speed.
ALIGNMENT = 32


def wire_format(given: Format | str) -> Format | None:
    name = given.name if isinstance(given, Format) else given
    require_choice("wire_format", name, ("none", *WIRE_FORMATS))
    return None if given == "none" else as_format(given)


class _Field(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype


class Wire:
    """Attributes: `width`, the bytes of one packet."""

    def __init__(
        self,
        hidden: int,
        top_k: int,
        dtype: torch.dtype,
        format: Format | None,
        *,
        stamped: bool = False,
    ) -> None:
        self._hidden, self._dtype, self._format = hidden, dtype, format
        columns = {"data": (hidden, dtype)}
        if format is not None:
            codec = codec_of(format)
            scale_dtype = torch.float32 if format.scale_type == "float" else torch.uint8
            columns["data"] = (-(-hidden // codec.codes_per_byte), codec.data_dtype)
            columns["scale"] = (-(-hidden // (format.group[1] or hidden)), scale_dtype)
            if codec.has_global_scale:
                columns["global_scale"] = (1, torch.float32)
        columns |= {"ids": (top_k, torch.int32), "weights": (top_k, torch.float32)}
        if stamped:
            columns["stamp"] = (STAMP_SIZE, torch.int32)
        self._fields: dict[str, _Field] = {}
        stop = 0
        for name, (count, kind) in columns.items():
            start = stop + -stop % 4
            stop = start + count * kind.itemsize
            self._fields[name] = _Field(start, stop, kind)
        self.width = stop + -stop % ALIGNMENT

    def field(self, packets: torch.Tensor, name: str) -> torch.Tensor:
        """A view of one field of `[packets, width]` bytes."""
        start, stop, dtype = self._fields[name]
        return packets[:, start:stop].view(dtype)

    def blank(self, count: int, device: torch.device) -> torch.Tensor:
        """Packets whose ids are all -1."""
        return torch.full((count, self.width), 0xFF, dtype=torch.uint8, device=device)

    def pack(
        self,
        rows: torch.Tensor,
        routing: Routing,
        static_scale: torch.Tensor | None = None,
        *,
        count: int | None = None,
    ) -> torch.Tensor:
        """A packet for each token, and then blank ones up to `count`."""
        packets = self.blank(len(rows) if count is None else count, rows.device)
        if not len(rows):
            return packets
        values = {"data": rows, "ids": routing.ids, "weights": routing.weights}
        if self._format is not None:
            if "global_scale" in self._fields:
                # A row with no route may hold anything, and must not steer the scale of all.
                rows = rows.masked_fill((routing.ids < 0).all(1, keepdim=True), 0)
            quantized = quantize_rows(rows, self._format, scale=static_scale)
            scale = quantized.scale
            if self._format.scale_type != "float":
                scale = encode_ue8m0(scale) if scale.itemsize > 1 else scale.view(torch.uint8)
            values |= {"data": quantized.data, "scale": scale}
            if quantized.global_scale is not None:
                values["global_scale"] = quantized.global_scale
        for name, value in values.items():
            self.field(packets[: len(rows)], name).copy_(value)
        return packets

    def rows(self, packets: torch.Tensor) -> Rows:
        """The packets' rows, read where they lie."""
        data = self.field(packets, "data")
        if self._format is None:
            return data
        has_global_scale = "global_scale" in self._fields
        rows = QuantizedRows(
            self._format,
            data,
            self.field(packets, "scale"),
            dtype=self._dtype,
            global_scale=data.new_ones((), dtype=torch.float32) if has_global_scale else None,
            columns=self._hidden,
        )
        if not has_global_scale:
            return rows
        # Each sender has its own global scale, and quantized rows can hold only one.
        return (rows.dequantize() * self.field(packets, "global_scale")).to(self._dtype)
