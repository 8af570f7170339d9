"""Operations on `[experts, out, in]` weights, whether plain or quantized."""

import torch

from moekit.errors import MoEError, dtype_name
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight, codec_of, parts_of, weight_from_parts

Weight = torch.Tensor | QuantizedWeight
ROWS, COLUMNS = -2, -1


def format_of(weight: Weight) -> Format | None:
    return weight.format if isinstance(weight, QuantizedWeight) else None


def format_name(weight: Weight) -> str:
    return str(weight.format) if isinstance(weight, QuantizedWeight) else dtype_name(weight.dtype)


def as_float(weight: Weight) -> torch.Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()


def select_experts(weight: Weight, index: int | slice | torch.Tensor | None) -> Weight:
    """`weight[index]`: a view for an integer, a slice or None; a copy for a tensor of ids."""
    if not isinstance(weight, QuantizedWeight):
        return weight[index]
    return weight_from_parts(weight.format, parts_of(weight).select(index), weight.columns)


def alignment(weight: Weight, dimension: int) -> int:
    """What a cut along ROWS or COLUMNS must start on a multiple of, to split no scale group."""
    return (
        codec_of(weight.format).alignment(dimension) if isinstance(weight, QuantizedWeight) else 1
    )


def shard(weight: Weight, dimension: int, start: int, stop: int) -> Weight:
    """A view of ROWS or COLUMNS `start:stop`."""
    if not 0 <= start <= stop <= weight.shape[dimension]:
        raise MoEError(f"cannot cut {start}:{stop} from a size of {weight.shape[dimension]}")
    if not isinstance(weight, QuantizedWeight):
        return weight.narrow(dimension, start, stop - start)
    parts = codec_of(weight.format).shard(parts_of(weight), dimension, start, stop)
    columns = stop - start if dimension == COLUMNS else weight.columns
    return weight_from_parts(weight.format, parts, columns)


def check_values(name: str, weight: Weight) -> None:
    """Refuse dead or non-finite scales and NaN codes. It reads every expert, and syncs."""
    if not isinstance(weight, QuantizedWeight) or weight.data.is_meta:
        return
    codec = codec_of(weight.format)
    for expert in range(weight.shape[0]):
        if fault := codec.find_fault(parts_of(weight).select(expert), weight.columns):
            raise MoEError(f"{name} of expert {expert}: {fault}")


def usual_dtype(*weights: object) -> torch.dtype:
    """The activations' dtype, as far as plain weights show it. fp32 may be only a router's."""
    plain = [weight.dtype for weight in weights if isinstance(weight, torch.Tensor)]
    return next(
        (one for one in plain if one != torch.float32), plain[0] if plain else torch.bfloat16
    )
