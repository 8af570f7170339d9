"""gpt-oss's `mxfp4`: `[experts, out, in / 32, 16]` bytes, and one UE8M0 byte for each 16."""

import torch

from moekit.checkpoints.dialects.scheme import Dialect, Scheme, is_listed, packed
from moekit.checkpoints.stored import Stored
from moekit.formats.format import Format
from moekit.formats.weights import Weight


class Blocks(Scheme):
    def read(self, stored: Stored) -> Weight:
        blocks = stored.take("blocks", (torch.uint8,), ("experts", "out", "groups", 16))
        return packed(stored, self.format, blocks.flatten(-2), stored.take("scales"))


class Mxfp4Dialect(Dialect):
    methods = ("mxfp4", "gpt_oss_mxfp4")

    def scheme(self, stored: Stored) -> Scheme | None:
        if is_listed(stored.name, self.config.sequence("modules_to_not_convert", str)):
            return None
        return Blocks(Format("mxfp4"))
