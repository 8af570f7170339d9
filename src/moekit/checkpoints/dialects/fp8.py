"""`fp8`: a scale for each tensor or block. `weight_scale_inv` multiplies, despite its name."""

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.modelopt import TwoScales
from moekit.checkpoints.dialects.names import ModuleList
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, fp8_blocks
from moekit.checkpoints.stored import Stored
from moekit.errors import require_choice
from moekit.formats.format import Format
from moekit.formats.scales import UE8M0_DTYPES

_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


class BlockScheme(Scheme):
    def scale_part(self, stored: Stored) -> str:
        return stored.spelling("weight_scale_inv", super().scale_part(stored))


class Fp8Dialect(Dialect):
    methods = ("fp8",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        self.ignored = ignored_modules(config)
        self.activations = config.text("activation_scheme", "dynamic")
        choices = ("dynamic", "static", "none")
        require_choice(f"{config.origin}: activation_scheme", self.activations, choices)
        self.expert_dtype = config.get("expert_dtype")
        if self.expert_dtype is not None:
            require_choice(f"{config.origin}: expert_dtype", self.expert_dtype, ("fp4", "fp8"))
        has_blocks = config.get("weight_block_size") is not None
        self.blocks = fp8_blocks(config, "weight_block_size") if has_blocks else None

    def scheme(self, stored: Stored) -> Scheme | None:
        if stored.name in self.ignored:
            return None
        # ModelOpt converts an FP8 model's experts to NVFP4, and leaves its quant_method as it was.
        if "weight_scale_2" in stored.names:
            return TwoScales(Format("nvfp4"), "nvfp4")
        inputs = "fp8-tensor" if self.activations == "static" else self.activations
        if self.blocks is None:
            return Scheme(Format("fp8-tensor"), inputs)
        # DeepSeek-V4's routed experts are MXFP4 under a config that says FP8.
        if "experts" in stored.name.split(".") and stored["weight"].dtype in _BYTES:
            if self.expert_dtype != "fp8":
                return Scheme(Format("mxfp4"), inputs)
        scheme = BlockScheme(self.blocks, inputs)
        # Going by the stored dtype, not by scale_fmt, means that no scale is ever rounded.
        if stored[scheme.scale_part(stored)].dtype not in UE8M0_DTYPES:
            return scheme
        if self.blocks.name == "fp8-group32":
            return BlockScheme(Format("mxfp8"), inputs)
        side = self.blocks.group[0] if self.blocks.name == "fp8-block" else None
        return BlockScheme(Format(self.blocks.name, group=side, scale_type="ue8m0"), inputs)


def ignored_modules(config: JsonConfig) -> ModuleList:
    keys = ("ignored_layers", "modules_to_not_convert")
    return ModuleList(entry for key in keys for entry in config.sequence(key, str))
