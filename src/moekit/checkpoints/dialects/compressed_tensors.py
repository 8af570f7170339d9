"""compressed-tensors, read and written. Its NVFP4 global scales are reciprocals."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.int4 import WORDS, group_size, int4_weight, nibbles
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, fp8_blocks, matches, packed
from moekit.checkpoints.stored import Stored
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
    "int8": ("int", 8, "channel", None),
}
_SIGN = 0x80  # 8-bit codes that are packed into words are offset by 128


@dataclass(frozen=True, kw_only=True)
class Compressed(Scheme):
    group: int = -1
    symmetric: bool = True

    def read(self, stored: Stored) -> Weight:
        in_words = self.format.element == "int4" or "weight_shape" in stored.names
        weight = self._from_words(stored) if in_words else self._from_bytes(stored)
        if self.symmetric and "weight_zero_point" in stored.names:
            zeros = stored.take("weight_zero_point")
            if not zeros.is_meta and zeros.float().any():
                raise MoEError(
                    f"{stored.label('weight_zero_point')} is not zero; "
                    "expected it to be, since the config says symmetric"
                )
        return weight

    def _from_bytes(self, stored: Stored) -> Weight:
        data = stored.take("weight_packed" if self.format.element == "e2m1" else "weight")
        overall = None
        if self.format.name == "nvfp4":
            overall = stored.take("weight_global_scale", FLOAT_DTYPES).float().reciprocal()
        return packed(stored, self.format, data, stored.take("weight_scale"), global_scale=overall)

    def _from_words(self, stored: Stored) -> Weight:
        words, scale = stored.take("weight_packed", WORDS), stored.take("weight_scale")
        if words.dim() < 2:
            stored.take("weight_packed", WORDS, ("out", "words"))
        weight: Weight
        if self.format.element == "int8":
            data = (words.contiguous().view(torch.uint8) ^ _SIGN).view(torch.int8)
            weight = packed(stored, self.format, data, scale)
        else:
            zero_point, order, rows = None, None, words.shape[-2]
            if not self.symmetric:
                shape = (*words.shape[:-2], -(-rows // 8), "groups")
                zeros = stored.take("weight_zero_point", WORDS, shape)
                zero_point = nibbles(zeros.mT)[..., :rows].mT
            if "weight_g_idx" in stored.names:
                order = stored.take("weight_g_idx", ID_DTYPES, (8 * words.shape[-1],))
            weight = int4_weight(stored, self.group, words, scale, zero_point, order)
        if "weight_shape" in stored.names:
            sizes = stored.take("weight_shape", ID_DTYPES, (*words.shape[:-2], 2))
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
        if config.section("transform_config").values:
            raise config.refusal("transform_config", "none: moekit does not rotate activations")
        if config.section("sparsity_config").text("format", "dense") != "dense":
            raise config.section("sparsity_config").refusal("format", "dense")
        groups = config.section("config_groups")
        self.targets = [
            (target, group)
            for group in map(groups.section, groups.values)
            for target in group.sequence("targets", str)
            if group.get("weights") is not None
        ]
        ignored = config.sequence("ignore", str)
        self.ignored_names = set(ignored)
        self.ignored_patterns = [target for target in ignored if target.startswith("re:")]

    def scheme(self, stored: Stored) -> Scheme | None:
        name = stored.name
        if name in self.ignored_names or any(
            self._matches(one, name) for one in self.ignored_patterns
        ):
            return None
        # A name beats a pattern, and a pattern beats a class, which only a live model could match.
        groups = [group for target, group in self.targets if target == name]
        groups += [group for target, group in self.targets if self._matches(target, name)]
        groups += [group for target, group in self.targets if target == "Linear"]
        # Targets may spell modules as transformers holds them, not as they are stored.
        if not groups and len({group.origin for _, group in self.targets}) == 1:
            groups = [self.targets[0][1]]
        return _scheme(groups[0]) if groups else None

    def _matches(self, target: str, name: str) -> bool:
        return target.startswith("re:") and matches(self.config, target[3:], name)


def _scheme(group: JsonConfig) -> Scheme:
    weights, inputs = group.section("weights"), _inputs(group.section("input_activations"))
    kind, bits = weights.text("type", "int"), weights.integer("num_bits", 8)
    strategy, symmetric = weights.text("strategy"), weights.flag("symmetric", True)
    if (kind, bits) == ("int", 4) and strategy in ("group", "channel"):
        size = group_size(weights) if strategy == "group" else -1
        return Compressed(Format("int4"), inputs, group=size, symmetric=symmetric)
    if (kind, bits, strategy) == ("float", 8, "block") and symmetric:
        return Compressed(fp8_blocks(weights, "block_structure"), inputs)
    found = (kind, bits, strategy, weights.integer("group_size") if "group" in strategy else None)
    for name, arguments in _ARGUMENTS.items():
        if arguments == found and symmetric:
            return Compressed(Format(name), inputs)
    raise MoEError(
        f"{weights.origin} are {'' if symmetric else 'asymmetric '}{bits}-bit {kind} by "
        f"{strategy}; expected FP8, MXFP8, MXFP4, NVFP4, INT4, or symmetric INT8 by channel"
    )


def _inputs(inputs: JsonConfig) -> str:
    if not inputs.values or inputs.integer("num_bits", 8) > 8:
        return "none"
    if inputs.get("strategy") == "tensor_group":
        return "nvfp4"
    is_static = inputs.get("strategy") == "tensor" and not inputs.get("dynamic")
    return "fp8-tensor" if is_static and inputs.get("type") == "float" else "dynamic"


def write_settings(format: Format, targets: list[str], ignore: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a weight-only checkpoint."""
    rows, columns = format.group
    weights: dict[str, Any] = {"symmetric": not format.zero_points, "dynamic": False}
    if format.name == "fp8-block":
        kind, bits, strategy, size = "float", 8, "block", None
        weights["block_structure"] = [rows, columns]
    elif format.name == "int4":
        kind, bits, strategy, size = "int", 4, "group", columns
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
    group = {"targets": targets, "weights": weights, "input_activations": None, "format": storage}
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
        parts["weight_zero_point"] = pack_nibbles(zeros).contiguous().view(torch.int32).T
    if format.element in ("int4", "int8"):
        data = data.view(torch.uint8) ^ _SIGN if format.element == "int8" else data
        data = data.contiguous().view(torch.int32)
        parts["weight_shape"] = torch.tensor(weight.shape)
    return parts | {"weight" if format.element == "e4m3" else "weight_packed": data}
