"""AWQ: eight outputs to a word, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

from dataclasses import dataclass

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.integers import (
    WORDS,
    as_words,
    group_size,
    integer_weight,
    unpack_words,
)
from moekit.checkpoints.dialects.names import ModuleList
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.stored import Stored
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.elements import pack_nibbles
from moekit.formats.format import Format
from moekit.formats.weights import Weight


@dataclass(frozen=True, kw_only=True)
class AwqScheme(Scheme):
    group: int
    parts: tuple[str, str, str] = ("qweight", "scales", "qzeros")

    def read(self, stored: Stored) -> Weight:
        data, scales, zeros = self.parts
        codes = self.outputs_first(stored.take(data, WORDS, ("in", "out / 8")))
        rows, columns = codes.shape
        if columns % 8:
            raise MoEError(f"{stored.label(data)} has {columns} rows; expected a multiple of 8")
        scale = stored.take(scales, FLOAT_DTYPES, ("groups", rows)).T
        zero_point = self.outputs_first(stored.take(zeros, WORDS, ("groups", rows // 8)))
        words = as_words(pack_nibbles(codes))
        return integer_weight(stored, 4, self.group, words, scale, zero_point)

    def outputs_first(self, words: torch.Tensor) -> torch.Tensor:
        """`[n, out / 8]` words as `[out, n]` codes."""
        return unpack_words(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


class Awq(Dialect):
    methods = ("awq",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        for key in ("version", "format"):
            if config.text(key, "gemm").lower() != "gemm":
                raise config.refusal(key, "gemm")
        self.ignored = ModuleList(config.sequence("modules_to_not_convert", str))
        self.uniform = awq_scheme(config)

    def scheme(self, stored: Stored) -> Scheme | None:
        return None if stored.name in self.ignored else self.uniform


def awq_scheme(config: JsonConfig) -> Scheme:
    if config.integer("bits") != 4:
        raise config.refusal("bits", "4")
    return AwqScheme(Format("int4"), group=group_size(config))
