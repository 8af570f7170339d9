"""Which kernels can run a layer, and how each rounds its activations."""

import torch

from moekit.backends.interface import Description
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight, format_of
from moekit.tuning.records import Card, Config, Problem

# Why a Hopper kernel cannot be built by the installed Triton, once that is known.
UNBUILDABLE: dict[str, str] = {}

_GROUP128, _TOKEN, _TENSOR = (Format(name) for name in ("fp8-group128", "fp8-token", "fp8-tensor"))
_MOST_LANES = 32


def problem_of(
    layer: Description, card: Card, top_k: int, dtype: torch.dtype, rows: Format | None
) -> Problem:
    """`rows` is the format of input that arrives quantized."""
    tests = {
        "token": _token_runs(layer, dtype, rows) and top_k <= _MOST_LANES,
        "packed": _packed_runs(layer, dtype, rows),
        "wide": _wide_runs(layer, card, dtype, rows),
    }
    suits = card.architecture == 90 and dtype != torch.float32 and not layer.options.batch_invariant
    kernels = [name for name, runs in tests.items() if runs and suits and name not in UNBUILDABLE]
    weights = _weights(layer)
    names = list(dict.fromkeys(_format_key(weight) for weight in weights))
    if layer.named_input_format or (
        layer.options.input_format == "none" and _multiplies_fp8(layer)
    ):
        names.append(str(layer.options.input_format))
    return Problem(
        *(layer.local_experts, top_k, layer.hidden_size, layer.intermediate_size),
        gated=layer.gate is not None,
        format="+".join(names),
        weight_bits=max(_bits(weight) for weight in weights),
        value_bits=8 * dtype.itemsize,
        kernels=("portable", *kernels),
        stepwise=_GROUP128 in (rows, *_busy_rounding(layer, card, dtype))
        or any(_in_blocks(weight) for weight in weights),
    )


def rounding(
    layer: Description, card: Card, config: Config, dtype: torch.dtype
) -> tuple[Format | None, Format | None]:
    """The formats of the tokens, and of the activations between the projections."""
    # Narrow tiles wait for the weights, so there FP8 would lose precision and gain nothing.
    busy = config.kernel == "wide" or (config.kernel == "portable" and config.tokens >= 64)
    return _busy_rounding(layer, card, dtype) if busy else (layer.named_input_format,) * 2


def _busy_rounding(
    layer: Description, card: Card, dtype: torch.dtype
) -> tuple[Format | None, Format | None]:
    free = layer.options.input_format == "auto" and not layer.options.batch_invariant
    if not (free and _multiplies_fp8(layer) and card.architecture >= 89 and dtype.itemsize == 2):
        return (layer.named_input_format,) * 2
    static = layer.down_input_scale is not None and not _in_blocks(layer.down)
    return _GROUP128 if _in_blocks(layer.up) else _TOKEN, _TENSOR if static else _GROUP128


def _weights(layer: Description) -> list[Weight]:
    return [weight for weight in (layer.up, layer.gate, layer.down) if weight is not None]


def _bits(weight: Weight) -> int:
    if isinstance(weight, QuantizedWeight):
        return 4 if weight.format.element in ("e2m1", "int4") else 8
    return 8 * weight.element_size()


def _format_key(weight: Weight) -> str:
    if not isinstance(weight, QuantizedWeight):
        return f"{_bits(weight)}-bit"
    format = weight.format
    group = f"-{format.group[1]}" if format.name in ("int4", "fp8-block") else ""
    return f"{format.name}{group}{'-zeros' if format.zero_points else ''}"


def _is_fp8(format: Format | None) -> bool:
    """Whether its fp32 scales change no faster than a stage of 128 columns."""
    return format is not None and format.name.startswith("fp8") and format.group[1] in (None, 128)


def _in_blocks(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.format.group[1] is not None


def _multiplies_fp8(layer: Description) -> bool:
    return all(
        isinstance(weight, QuantizedWeight)
        and _is_fp8(weight.format)
        and weight.format.group != (1, 128)
        for weight in _weights(layer)
    )


def _in_vectors(weight: Weight) -> bool:
    """Whether every row is whole runs of 16 aligned bytes."""
    data = weight.data if isinstance(weight, QuantizedWeight) else weight
    sizes = (*data.stride()[:2], weight.shape[2] * _bits(weight) / 8 / data.element_size())
    aligned = all(size > 0 and size * data.element_size() % 16 == 0 for size in sizes)
    return aligned and data.stride(2) == 1 and data.data_ptr() % 16 == 0


def _in_words(groups: torch.Tensor | None, count: int) -> bool:
    """Whether every `count` scales or zero points of a row lie, aligned, inside one word."""
    if groups is None:
        return True
    size = count * groups.element_size()
    starts = (groups.data_ptr(), *(step * groups.element_size() for step in groups.stride()[:2]))
    in_order = groups.stride(2) == 1 or groups.shape[2] == 1
    return in_order and size <= 4 and all(start % size == 0 for start in starts)


def _decodes(weight: Weight, dtype: torch.dtype) -> bool:
    """Whether `kernels.hopper.registers` can give it in `dtype`."""
    if not isinstance(weight, QuantizedWeight) or weight.format.element == "int8":
        return False
    return dtype == torch.bfloat16 or (weight.format.name == "int4" and weight.scale.dtype == dtype)


def _token_runs(layer: Description, dtype: torch.dtype, rows: Format | None) -> bool:
    def runs(weight: Weight) -> bool:
        if not isinstance(weight, QuantizedWeight):
            return _in_vectors(weight)
        # Four lanes' 64 bytes share a product, and so its scale.
        splits = weight.format.name.startswith("fp8") and weight.format.group[1] == 32
        pairs = weight.format.name != "nvfp4" or _in_words(weight.scale, 2)
        return _in_vectors(weight) and _decodes(weight, dtype) and pairs and not splits

    unrounded = rows is None and layer.named_input_format is None
    return unrounded and all(runs(weight) for weight in _weights(layer))


def _packed_runs(layer: Description, dtype: torch.dtype, rows: Format | None) -> bool:
    def runs(weight: Weight) -> bool:
        if not (_decodes(weight, dtype) and _in_vectors(weight) and weight.shape[2] % 64 == 0):
            return False
        assert isinstance(weight, QuantizedWeight)
        if (columns := weight.format.group[1]) is None:
            return True
        if weight.format.name.startswith("fp8"):
            return weight.format.group == (128, 128)
        count = max(1, 64 // columns)
        return _in_words(weight.scale, count) and _in_words(weight.zero_point, count)

    unrounded = rows is None and layer.named_input_format is None
    return unrounded and all(runs(weight) for weight in _weights(layer))


def _wide_runs(layer: Description, card: Card, dtype: torch.dtype, rows: Format | None) -> bool:
    weights = _weights(layer)
    tokens, hidden = _busy_rounding(layer, card, dtype)
    tokens = rows or tokens
    if not all(_in_vectors(weight) for weight in weights):
        return False
    if all(format_of(weight) is None for weight in weights):
        return tokens is None and hidden is None
    # A tile sees 128 of a row's activations, so it cannot find a scale that spans more.
    fused = hidden == _GROUP128 or (hidden == _TENSOR and layer.down_input_scale is not None)
    return _multiplies_fp8(layer) and _is_fp8(tokens) and fused
