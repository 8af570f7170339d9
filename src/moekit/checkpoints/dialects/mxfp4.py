"""gpt-oss's `mxfp4`: `[experts, out, in / 32, 16]` bytes, and one UE8M0 byte for each 16."""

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
