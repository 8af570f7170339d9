"""NVIDIA's ModelOpt. Its NVFP4 `weight_scale_2` multiplies."""

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.names import ModuleList, usual_name
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, packed
from moekit.checkpoints.stored import Stored
from moekit.errors import require_choice
from moekit.formats.format import Format
from moekit.formats.weights import Weight

_MIXED = "MIXED_PRECISION"


class TwoScales(Scheme):
    def read(self, stored: Stored) -> Weight:
        data, scale, overall = map(stored.take, ("weight", "weight_scale", "weight_scale_2"))
        return packed(stored, self.format, data, scale, global_scale=overall)


class SpacedBlocks(Scheme):
    """Block scales as `[row blocks, 1, column blocks, 1]`."""

    def read(self, stored: Stored) -> Weight:
        data, scale = stored.take("weight"), stored.take(self.scale_part(stored))
        if scale.dim() == data.dim() + 2:
            scale = scale.squeeze((-3, -1))
        return packed(stored, self.format, data, scale)


_SCHEMES = {
    "FP8": Scheme(Format("fp8-tensor"), "fp8-tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Format("fp8-channel"), "dynamic"),
    "FP8_PB_WO": SpacedBlocks(Format("fp8-block")),
    "MXFP8": Scheme(Format("mxfp8"), "dynamic"),
    "NVFP4": TwoScales(Format("nvfp4"), "nvfp4"),
    "W4A16_NVFP4": TwoScales(Format("nvfp4")),
}


class ModelOpt(Dialect):
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        self.ignored = ModuleList(
            config.sequence("ignore", str) + config.sequence("exclude_modules", str)
        )
        self.layers = config.section("quantized_layers")
        self.keys = {usual_name(key): key for key in self.layers.values}
        # With no algorithm, only the attention cache was quantized.
        is_uniform = config.text("quant_algo", _MIXED).upper() != _MIXED
        self.uniform = _scheme(config) if is_uniform else None

    def scheme(self, stored: Stored) -> Scheme | None:
        if stored.name in self.ignored:
            return None
        if self.uniform is not None:
            return self.uniform
        # An entry names a projection, or a module that contains it, such as all the experts.
        name = usual_name(stored.name)
        while name and name not in self.keys:
            name = name.rpartition(".")[0]
        return _scheme(self.layers.section(self.keys[name])) if name else None


def _scheme(config: JsonConfig) -> Scheme:
    algorithm = config.text("quant_algo").upper()
    require_choice(f"{config.origin}: quant_algo", algorithm, _SCHEMES)
    if algorithm.endswith("NVFP4") and config.integer("group_size", 16) != 16:
        raise config.refusal("group_size", "16 for NVFP4")
    return _SCHEMES[algorithm]
