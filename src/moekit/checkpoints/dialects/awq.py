"""AWQ: eight outputs to a word, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

from dataclasses import dataclass

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.int4 import WORDS, group_size, int4_weight, nibbles
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, is_listed
from moekit.checkpoints.stored import Stored
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.elements import pack_nibbles
from moekit.formats.format import Format
from moekit.formats.weights import Weight


@dataclass(frozen=True, kw_only=True)
class AwqScheme(Scheme):
    group: int

    def read(self, stored: Stored) -> Weight:
        codes = _outputs_first(stored.take("qweight", WORDS, ("in", "out / 8")))
        rows, columns = codes.shape
        if columns % 8:
            raise MoEError(
                f"{stored.label('qweight')} has {columns} rows; expected a multiple of 8"
            )
        scale = stored.take("scales", FLOAT_DTYPES, ("groups", rows)).T
        zero_point = _outputs_first(stored.take("qzeros", WORDS, ("groups", rows // 8)))
        words = pack_nibbles(codes).contiguous().view(torch.int32)
        return int4_weight(stored, self.group, words, scale, zero_point)


def _outputs_first(words: torch.Tensor) -> torch.Tensor:
    """`[n, out / 8]` words as `[out, n]` codes."""
    return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


class Awq(Dialect):
    methods = ("awq",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        if config.integer("bits") != 4:
            raise config.refusal("bits", "4")
        for key in ("version", "format"):
            if config.text(key, "gemm").lower() != "gemm":
                raise config.refusal(key, "gemm")
        self.words = AwqScheme(Format("int4"), group=group_size(config))

    def scheme(self, stored: Stored) -> Scheme | None:
        ignored = self.config.sequence("modules_to_not_convert", str)
        return None if is_listed(stored.name, ignored) else self.words
