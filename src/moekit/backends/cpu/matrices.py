"""One projection's tensors as the native kernels see them: an encoding, addresses and strides."""

from collections.abc import Iterator

import torch

from moekit.errors import dtype_name
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.kernels.cpu.decoders import ELEMENTS, SCALE_TYPES, Encoding
from moekit.kernels.cpu.records import DTYPES, MatrixRecord


def encoding_of(weight: Weight) -> Encoding:
    if not isinstance(weight, QuantizedWeight):
        return Encoding(dtype_name(weight.dtype))
    format = weight.format
    rows, columns = format.group
    if columns is None:
        return Encoding(format.element, zero_points=format.zero_points)
    is_float = weight.scale.dtype in DTYPES
    scale_type = dtype_name(weight.scale.dtype) if is_float else format.scale_type
    return Encoding(format.element, scale_type, rows or 0, columns, format.zero_points)


def unreadable(weight: Weight, bias: torch.Tensor | None) -> str | None:
    """Why the kernels cannot read this projection where it lies, if they cannot."""
    encoding, tensors = encoding_of(weight), dict(_tensors(weight, bias))
    if (
        encoding.element not in ELEMENTS
        or encoding.scale_type not in (None, *SCALE_TYPES)
        or (encoding.zero_points and encoding.element != "int4")
        or ("row_scale" in tensors and tensors["row_scale"].dtype != torch.float32)
    ):
        return "has a format with no kernel"
    for name, tensor in tensors.items():
        along_rows = tensor.mT if name == "bias" else tensor
        if along_rows.shape[2] > 1 and along_rows.stride(2) != 1:
            return f"has {name} whose rows are not contiguous"
    return None


def record_of(weight: Weight, bias: torch.Tensor | None) -> MatrixRecord:
    """Without its kernels."""
    _, rows, columns = weight.shape
    fields = {"rows": rows, "columns": columns, "gain": encoding_of(weight).gain}
    for name, tensor in _tensors(weight, bias):
        fields[name] = tensor.data_ptr()
        fields[f"{name}_per_expert"] = tensor.stride(0) * tensor.itemsize
        fields[f"{name}_per_row"] = tensor.stride(1) * tensor.itemsize
    return MatrixRecord(**fields, bias_dtype=0 if bias is None else DTYPES.index(bias.dtype))


def _tensors(weight: Weight, bias: torch.Tensor | None) -> Iterator[tuple[str, torch.Tensor]]:
    """Views with three dimensions, by their names in `MatrixRecord`."""
    if bias is not None:
        yield "bias", bias[..., None]
    if not isinstance(weight, QuantizedWeight):
        yield "data", weight
        return
    yield "data", weight.data
    per_row = (*weight.shape[:2], 1)
    if weight.format.group[1] is None:
        yield "row_scale", weight.scale.expand(per_row)
    else:
        yield "scale", weight.scale
    if weight.global_scale is not None:
        yield "row_scale", weight.global_scale[:, None, None].expand(per_row)
    if weight.zero_point is not None:
        yield "zero_point", weight.zero_point
