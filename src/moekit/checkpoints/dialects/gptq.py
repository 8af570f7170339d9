"""GPTQ: eight input columns to a word, and zero points packed along the outputs, minus one."""

from dataclasses import dataclass

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.int4 import WORDS, group_size, int4_weight, nibbles
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, is_listed, matches
from moekit.checkpoints.stored import Stored
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_choice
from moekit.formats.format import Format
from moekit.formats.int4 import SYMMETRIC_ZERO
from moekit.formats.weights import Weight


@dataclass(frozen=True, kw_only=True)
class GptqScheme(Scheme):
    group: int
    symmetric: bool
    reordered: bool
    zero_offset: int

    def read(self, stored: Stored) -> Weight:
        words = stored.take("qweight", WORDS, ("in / 8", "out")).T
        rows, columns = words.shape[0], 8 * words.shape[1]
        scale = stored.take("scales", FLOAT_DTYPES, ("groups", rows)).T
        zeros = stored.take("qzeros", WORDS, ("groups", -(-rows // 8)))
        zero_point = nibbles(zeros)[:, :rows].T + self.zero_offset
        order = None
        if self.reordered or "g_idx" in stored.names:
            order = stored.take("g_idx", ID_DTYPES, (columns,))
        if not words.is_meta:
            self._check_claims(stored, zero_point, order)
        zeros_kept = None if self.symmetric else zero_point
        return int4_weight(
            stored, self.group, words, scale, zeros_kept, order if self.reordered else None
        )

    def _check_claims(
        self, stored: Stored, zero_point: torch.Tensor, order: torch.Tensor | None
    ) -> None:
        """Tensors that the config makes redundant are dropped, so they have to agree with it."""
        if self.symmetric and (zero_point != SYMMETRIC_ZERO).any():
            raise MoEError(
                f"{stored.label('qzeros')} holds a zero point other than {SYMMETRIC_ZERO}; "
                "expected none, since the config has sym set"
            )
        if order is not None and not self.reordered:
            size = len(order) if self.group == -1 else self.group
            if (order != torch.arange(len(order), device=order.device) // size).any():
                raise MoEError(
                    f"{stored.label('g_idx')} reorders the groups; "
                    "expected them in order, since the config does not have desc_act set"
                )


class Gptq(Dialect):
    methods = ("gptq",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        if not config.section("dynamic").values:
            _scheme(config)

    def scheme(self, stored: Stored) -> Scheme | None:
        config = self.config
        if is_listed(stored.name, config.sequence("modules_to_not_convert", str)):
            return None
        # GPTQModel's overrides: "-:" skips the modules that match, "+:" changes their settings.
        overrides = config.section("dynamic")
        for key in overrides.values:
            if matches(config, key.removeprefix("-:").removeprefix("+:"), stored.name):
                if key.startswith("-:"):
                    return None
                values = {**config.values, **overrides.section(key).values}
                return _scheme(JsonConfig(config.origin, values))
        return _scheme(config)


def _scheme(config: JsonConfig) -> Scheme:
    if config.integer("bits") != 4:
        raise config.refusal("bits", "4")
    version = config.text("checkpoint_format", config.text("format", "gptq"))
    require_choice(f"{config.origin}: checkpoint_format", version, ("gptq", "gptq_v2"))
    group = group_size(config)
    return GptqScheme(
        Format("int4"),
        group=group,
        symmetric=config.flag("sym", True),
        reordered=config.flag("desc_act", False) and group != -1,
        zero_offset=1 if version == "gptq" else 0,
    )
