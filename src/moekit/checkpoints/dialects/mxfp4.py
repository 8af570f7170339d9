"""gpt-oss's `mxfp4`: `[experts, out, in / 32, 16]` bytes, and one UE8M0 byte for each 16."""

from typing import Any

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.names import ModuleList
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, packed
from moekit.checkpoints.stored import Stored
from moekit.formats.format import Format
from moekit.formats.weights import Weight


class Mxfp4Blocks(Scheme):
    def read(self, stored: Stored) -> Weight:
        blocks = stored.take("blocks", (torch.uint8,), ("experts", "out", "groups", 16))
        return packed(stored, self.format, blocks.flatten(-2), stored.take("scales"))


class Mxfp4Dialect(Dialect):
    methods = ("mxfp4", "gpt_oss_mxfp4")

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        self.ignored = ModuleList(config.sequence("modules_to_not_convert", str))

    def scheme(self, stored: Stored) -> Scheme | None:
        return None if stored.name in self.ignored else Mxfp4Blocks(Format("mxfp4"))


def write_settings() -> dict[str, Any]:
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def write_experts(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors of an experts module, from the `state_dict()` of MXFP4 `Experts`."""
    tensors = {}
    for held, part in (("weight", "blocks"), ("scale", "scales"), ("bias", "bias")):
        gate_up = torch.stack([state[f"gate_{held}"], state[f"up_{held}"]], 2).flatten(1, 2)
        for name, tensor in (("gate_up_proj", gate_up), ("down_proj", state[f"down_{held}"])):
            tensors[f"{name}_{part}"] = (
                tensor.unflatten(-1, (-1, 16)) if held == "weight" else tensor
            )
    return tensors
