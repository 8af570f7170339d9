"""AMD's Quark. Its NVFP4 has ModelOpt's tensors, and its INT4 has AWQ's layout."""

from dataclasses import dataclass

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.awq import AwqScheme
from moekit.checkpoints.dialects.integers import group_size, midpoint, unpack_words
from moekit.checkpoints.dialects.modelopt import TwoScales
from moekit.checkpoints.dialects.names import ModuleList
from moekit.checkpoints.dialects.scheme import (
    Dialect,
    Scheme,
    fp8_blocks,
    packed,
    take_null_zero_point,
)
from moekit.checkpoints.stored import Stored
from moekit.errors import MoEError, require_choice
from moekit.formats.format import Format
from moekit.formats.weights import Weight

_BY_TENSOR_OR_ROW = {
    ("fp8_e4m3", "per_tensor"): "fp8-tensor",
    ("fp8_e4m3", "per_channel"): "fp8-channel",
    ("int8", "per_tensor"): "int8",
    ("int8", "per_channel"): "int8",
}


class QuarkScheme(Scheme):
    def read(self, stored: Stored) -> Weight:
        take_null_zero_point(stored)
        data, scale = stored.take("weight"), stored.take("weight_scale")
        if self.format.name == "int8" and scale.numel() == 1:
            scale = scale.reshape(1).expand(data.shape[:-1])
        return packed(stored, self.format, data, scale)


@dataclass(frozen=True, kw_only=True)
class QuarkInt4(AwqScheme):
    signed: bool
    interleaved: bool
    parts: tuple[str, str, str] = ("weight", "weight_scale", "weight_zero_point")

    def outputs_first(self, words: torch.Tensor) -> torch.Tensor:
        codes = super().outputs_first(words) if self.interleaved else unpack_words(words, 4).T
        return codes ^ midpoint(4) if self.signed else codes


class Quark(Dialect):
    methods = ("quark",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        export = config.section("export")
        if export.text("weight_format", "real_quantized") != "real_quantized":
            raise export.refusal("weight_format", "real_quantized")
        packing = export.text("pack_method", "reorder")
        require_choice(f"{export.origin}: pack_method", packing, ("reorder", "order"))
        self.interleaved = packing == "reorder"
        for step in _one_or_several(config, "algo_config"):
            if step.get("online_r1_rotation") or step.get("r4"):
                raise config.refusal("algo_config", "none that rotates activations at run time")
        self.ignored = ModuleList(config.sequence("exclude", str))
        self.overrides = ModuleList(config.section("layer_quant_config").values)

    def scheme(self, stored: Stored) -> Scheme | None:
        if stored.name in self.ignored:
            return None
        by_class = self.config.section("layer_type_quant_config")
        if (key := self.overrides.find(stored.name)) is not None:
            settings = self.config.section("layer_quant_config").section(key)
        elif "Linear" in by_class.values:
            settings = by_class.section("Linear")
        else:
            settings = self.config.section("global_quant_config")
        stages = _one_or_several(settings, "weight")
        return self._scheme(stages, _inputs(settings)) if stages else None

    def _scheme(self, stages: list[JsonConfig], inputs: str) -> Scheme:
        weights = stages[0]
        found = [(stage.text("dtype"), stage.text("qscheme")) for stage in stages]
        match found:
            case [("fp4", "per_group")] if weights.get("scale_format") == "e8m0":
                return QuarkScheme(Format("mxfp4"), inputs)
            case [("fp4", "per_group"), ("fp8_e4m3", "per_tensor")]:
                return TwoScales(Format("nvfp4"), inputs)
            case [("fp8_e4m3", "per_block")]:
                return QuarkScheme(fp8_blocks(weights, "block_size"), inputs)
            case [("int4" | "uint4" as kind, "per_group")]:
                group, signed = group_size(weights), kind == "int4"
                return QuarkInt4(
                    Format("int4"), inputs, group=group, signed=signed, interleaved=self.interleaved
                )
            case [only] if only in _BY_TENSOR_OR_ROW:
                if only[1] == "per_channel" and weights.get("ch_axis", 0) != 0:
                    raise weights.refusal("ch_axis", "0: a scale for each output")
                return QuarkScheme(Format(_BY_TENSOR_OR_ROW[only]), inputs)
        raise MoEError(
            f"{weights.origin} is {', then '.join(map(' '.join, found))}; "
            "expected FP8, MXFP4, NVFP4, INT8 by tensor or channel, or INT4 in groups"
        )


def _inputs(settings: JsonConfig) -> str:
    stages = _one_or_several(settings, "input_tensors")
    if not stages:
        return "none"
    last = stages[-1]
    if (last.get("dtype"), last.get("qscheme")) != ("fp8_e4m3", "per_tensor"):
        return "dynamic"
    return "dynamic" if last.get("is_dynamic") else "nvfp4" if len(stages) > 1 else "fp8-tensor"


def _one_or_several(config: JsonConfig, key: str) -> list[JsonConfig]:
    if isinstance(config.get(key), dict):
        return [config.section(key)]
    return [JsonConfig(f"{config.origin}: {key}", one) for one in config.sequence(key, dict)]
