"""Reading one stored module's weight, packed or not."""

import torch

from moekit.checkpoints.dialects import find_scheme
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, blame
from moekit.checkpoints.stored import DATA_PARTS, Stored
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.tensors import QuantizedWeight, codec_of, parts_of
from moekit.formats.weights import Weight, as_float, select_experts


def read_weight(stored: Stored, scheme: Scheme | None, shape: tuple[int, ...] | None) -> Weight:
    weight = stored.take("weight", FLOAT_DTYPES) if scheme is None else scheme.read(stored)
    if shape is not None and weight.shape != shape:
        axes = "[experts, out, in]" if len(shape) == 3 else "[out, in]"
        raise MoEError(
            f"{stored.label(stored.spelling(*DATA_PARTS))} has shape {list(weight.shape)} "
            f"as {axes} values; expected {list(shape)} from the config"
        )
    return weight


def check_matrix(stored: Stored, matrix: Weight, expert: int | None = None) -> None:
    """Refuse dead scales and NaN codes, under the name of the tensor that holds them."""
    if isinstance(matrix, QuantizedWeight) and not matrix.data.is_meta:
        if fault := codec_of(matrix.format).find_fault(parts_of(matrix), matrix.columns):
            raise blame(stored, fault if expert is None else f"in expert {expert}, {fault}")


def read_packed(
    stored: Stored, dialect: Dialect | None, dtype: torch.dtype, shape: tuple[int, int]
) -> Weight:
    """A matrix outside the routed experts, as packed as it is stored, or else in `dtype`."""
    weight = read_weight(stored, find_scheme(dialect, stored), shape)
    check_matrix(stored, weight)
    return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight


def read_unpacked(
    stored: Stored,
    dialect: Dialect | None,
    dtype: torch.dtype,
    shape: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """A weight outside the routed experts, in `dtype`. It may be a view of what is stored."""
    weight = read_weight(stored, find_scheme(dialect, stored), shape)
    if isinstance(weight, torch.Tensor):
        return weight.to(dtype)
    if len(weight.shape) == 2:
        check_matrix(stored, weight)
        return weight.dequantize().to(dtype)
    matrices = [select_experts(weight, index) for index in range(weight.shape[0])]
    for index, matrix in enumerate(matrices):
        check_matrix(stored, matrix, index)
    return torch.stack([as_float(matrix).to(dtype) for matrix in matrices])
