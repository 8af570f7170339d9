"""compressed-tensors, read and written. Its NVFP4 global scales are reciprocals."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.integers import (
    WHOLE_ROW,
    WORDS,
    as_words,
    flip_sign,
    group_size,
    integer_weight,
    is_reordered,
    unpack_words,
)
from moekit.checkpoints.dialects.names import Expressions, other_spellings
from moekit.checkpoints.dialects.scheme import (
    Dialect,
    Scheme,
    fp8_blocks,
    packed,
    take_null_zero_point,
)
from moekit.checkpoints.stored import INPUT_SCALES, Stored
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError
from moekit.formats.elements import pack_nibbles
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight

# (type, num_bits, strategy, group_size) of each format with one spelling.
_ARGUMENTS: dict[str, tuple[str, int, str, int | None]] = {
    "fp8-tensor": ("float", 8, "tensor", None),
    "fp8-channel": ("float", 8, "channel", None),
    "mxfp8": ("float", 8, "group", 32),
    "mxfp4": ("float", 4, "group", 32),
    "nvfp4": ("float", 4, "tensor_group", 16),
}
# A transform anywhere else applies to activations, at run time.
_FUSED_TRANSFORMS = ("weight_input", "weight_output")


class CompressedScheme(Scheme):
    """FP8 and FP4."""

    def read(self, stored: Stored) -> Weight:
        take_null_zero_point(stored)
        data = stored.take("weight_packed" if self.format.element == "e2m1" else "weight")
        overall = None
        if self.format.name == "nvfp4":
            overall = stored.take("weight_global_scale", FLOAT_DTYPES).float().reciprocal()
        return packed(stored, self.format, data, stored.take("weight_scale"), global_scale=overall)


@dataclass(frozen=True, kw_only=True)
class CompressedIntegers(Scheme):
    bits: int
    group: int
    symmetric: bool
    reordered: bool = False

    def read(self, stored: Stored) -> Weight:
        if self.symmetric:
            take_null_zero_point(stored)
        if self.bits == 4 or {"weight_shape", "weight_packed"} & stored.names.keys():
            return self._from_words(stored, stored.take("weight_packed", WORDS))
        data = stored.take("weight", (torch.int8,))
        if self.symmetric and self.group == WHOLE_ROW:
            return packed(stored, self.format, data, stored.take("weight_scale"))
        if not data.dim() or data.shape[-1] % 4:
            raise MoEError(
                f"{stored.label('weight')} has shape {list(data.shape)}; "
                "expected a multiple of 4 columns"
            )
        return self._from_words(stored, as_words(flip_sign(data)))

    def _from_words(self, stored: Stored, words: torch.Tensor) -> Weight:
        if words.dim() < 2:
            stored.take(stored.spelling("weight_packed", "weight"), None, ("out", "words"))
        (*stack, rows, width), per_word = words.shape, 32 // self.bits
        zero_point = order = None
        if not self.symmetric and "weight" in stored.names:
            zero_point = flip_sign(stored.take("weight_zero_point", (torch.int8,)))
        elif not self.symmetric:
            zeros = stored.take(
                "weight_zero_point", WORDS, (*stack, -(-rows // per_word), "groups")
            )
            zero_point = unpack_words(zeros.mT, self.bits)[..., :rows].mT
        if "weight_g_idx" in stored.names:
            order = stored.take("weight_g_idx", ID_DTYPES, (per_word * width,))
        scale, order = stored.take("weight_scale"), order if self.reordered else None
        weight = integer_weight(stored, self.bits, self.group, words, scale, zero_point, order)
        if "weight_shape" in stored.names:
            sizes = stored.take("weight_shape", ID_DTYPES, (*stack, 2))
            if not sizes.is_meta and sizes.flatten()[-2:].tolist() != list(weight.shape[-2:]):
                raise MoEError(
                    f"{stored.label('weight_shape')} is {sizes.tolist()}; "
                    f"expected the packed weight's {list(weight.shape)}"
                )
        return weight


class CompressedTensors(Dialect):
    methods = ("compressed-tensors", "compressed_tensors")

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        _require_fused_transforms(config.section("transform_config"))
        if config.section("sparsity_config").text("format", "dense") != "dense":
            raise config.section("sparsity_config").refusal("format", "dense")
        groups = config.section("config_groups")
        self.groups = [
            group
            for group in map(groups.section, groups.values)
            if group.get("weights") is not None
        ]
        self.targets: dict[str, JsonConfig] = {}
        for group in self.groups:
            for target in group.sequence("targets", str):
                self.targets.setdefault(target, group)
        self.ignored = set(config.sequence("ignore", str))
        self.target_patterns, self.ignored_patterns = (
            Expressions(config.origin, {one: one[3:] for one in names if one.startswith("re:")})
            for names in (self.targets, self.ignored)
        )
        self._fits: dict[object, list[JsonConfig]] = {}

    def scheme(self, stored: Stored) -> Scheme | None:
        if stored.name in self.ignored or self.ignored_patterns.first(stored.name):
            return None
        if (group := self._targeted(stored.name) or self._inferred(stored)) is None:
            return None
        scheme = _scheme(group)
        if isinstance(scheme, CompressedIntegers) and "weight_g_idx" in stored.names:
            return replace(scheme, reordered=is_reordered(stored, "weight_g_idx", scheme.group))
        return scheme

    def _targeted(self, name: str) -> JsonConfig | None:
        """A name beats a pattern."""
        return self.targets.get(name) or self.targets.get(self.target_patterns.first(name) or "")

    def _inferred(self, stored: Stored) -> JsonConfig | None:
        """Targets may name a class, or spell modules as a host holds them. The tensors decide."""
        if len(self.groups) == 1:
            return self.groups[0]
        if (look := stored.outline()) not in self._fits:
            self._fits[look] = [group for group in self.groups if _describes(group, stored)]
        fits = self._fits[look]
        if len(fits) == 1:
            return fits[0]
        likely = (*map(self._targeted, other_spellings(stored.name)), self.targets.get("Linear"))
        return next((group for group in likely if group and (group in fits or not fits)), None)


def _describes(group: JsonConfig, stored: Stored) -> bool:
    """Whether the module has just the tensors of this group's format, with their dtypes."""
    trial = replace(stored.headers(), used={"bias", *INPUT_SCALES})
    try:
        _scheme(group).read(trial)
    except MoEError:
        return False
    return trial.used >= stored.names.keys()


def _require_fused_transforms(transforms: JsonConfig) -> None:
    groups = transforms.section("config_groups")
    for group in map(groups.section, groups.values):
        for step in group.sequence("apply", dict):
            if step.get("location") not in _FUSED_TRANSFORMS:
                raise MoEError(
                    f"{group.origin} applies at {step.get('location')!r}; expected only transforms "
                    "that are fused into the weights: moekit does not rotate activations"
                )


def _scheme(group: JsonConfig) -> Scheme:
    weights, inputs = group.section("weights"), _inputs(group.section("input_activations"))
    kind, bits = weights.text("type", "int"), weights.integer("num_bits", 8)
    strategy, symmetric = weights.text("strategy"), weights.flag("symmetric", True)
    if kind == "int" and bits in (4, 8) and strategy in ("group", "channel"):
        size = group_size(weights) if strategy == "group" else WHOLE_ROW
        format = Format(f"int{bits}")
        return CompressedIntegers(format, inputs, bits=bits, group=size, symmetric=symmetric)
    if (kind, bits, strategy) == ("float", 8, "block") and symmetric:
        return CompressedScheme(fp8_blocks(weights, "block_structure"), inputs)
    found = (kind, bits, strategy, weights.integer("group_size") if "group" in strategy else None)
    for name, arguments in _ARGUMENTS.items():
        if arguments == found and symmetric:
            return CompressedScheme(Format(name), inputs)
    raise MoEError(
        f"{weights.origin} are {'' if symmetric else 'asymmetric '}{bits}-bit {kind} by "
        f"{strategy}; expected FP8, MXFP8, MXFP4, NVFP4, or INT4 or INT8 by channel or group"
    )


def _inputs(inputs: JsonConfig) -> str:
    if not inputs.values or inputs.integer("num_bits", 8) > 8:
        return "none"
    if inputs.get("strategy") == "tensor_group":
        return "nvfp4"
    is_static = inputs.get("strategy") == "tensor" and not inputs.get("dynamic")
    return "fp8-tensor" if is_static and inputs.get("type") == "float" else "dynamic"


def write_settings(
    format: Format, targets: list[str], ignore: list[str], *, fp8_activations: bool
) -> dict[str, Any]:
    """A `quantization_config`: weight-only, or W8A8 with dynamic scales."""
    rows, columns = format.group
    weights: dict[str, Any] = {"symmetric": not format.zero_points, "dynamic": False}
    if format.name == "fp8-block":
        kind, bits, strategy, size = "float", 8, "block", None
        weights["block_structure"] = [rows, columns]
    elif format.element in ("int4", "int8"):
        kind, bits = "int", 4 if format.element == "int4" else 8
        strategy, size = "group" if columns else "channel", columns
    else:
        kind, bits, strategy, size = _ARGUMENTS[format.name]
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": size}
    if format.name in ("mxfp8", "mxfp4", "nvfp4"):
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format.name == "nvfp4" else "torch.uint8"
    storage = {
        "nvfp4": "nvfp4-pack-quantized",
        "mxfp4": "mxfp4-pack-quantized",
        "mxfp8": "mxfp8-quantized",
    }.get(format.name, "pack-quantized" if kind == "int" else "float-quantized")
    inputs = None
    if fp8_activations:
        spread = {"tensor": "tensor", "channel": "token", "block": "group"}[strategy]
        inputs = {"type": "float", "num_bits": 8, "strategy": spread, "group_size": columns}
        inputs |= {"symmetric": True, "dynamic": True}
    group = {"targets": targets, "weights": weights, "input_activations": inputs, "format": storage}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def write_parts(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """One matrix's tensors, by part."""
    format, data = weight.format, weight.data
    parts = {"weight_scale": weight.scale}
    if format.group == (None, None):
        parts["weight_scale"] = weight.scale.reshape(1)
    if weight.global_scale is not None:
        parts["weight_global_scale"] = weight.global_scale.reciprocal().reshape(1)
    if weight.zero_point is not None:
        zeros = functional.pad(weight.zero_point.T, (0, -len(data) % 8))
        parts["weight_zero_point"] = as_words(pack_nibbles(zeros)).T
    if format.element in ("int4", "int8"):
        data = as_words(flip_sign(data) if format.element == "int8" else data)
        parts["weight_shape"] = torch.tensor(weight.shape)
    return parts | {"weight" if format.element == "e4m3" else "weight_packed": data}
