"""GPTQ: input columns packed into words, and zero points packed along the outputs."""

from dataclasses import dataclass, replace

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.integers import (
    WHOLE_ROW,
    WORDS,
    group_size,
    integer_weight,
    is_reordered,
    midpoint,
    unpack_words,
)
from moekit.checkpoints.dialects.names import Expressions, ModuleList
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.stored import Stored
from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_choice
from moekit.formats.format import Format
from moekit.formats.weights import Weight

# Version 1 subtracts this from each word of zero points. It is one subtraction, so a zero point
# of 0 borrows from its neighbours, and only adding to the whole word undoes that.
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True, kw_only=True)
class GptqScheme(Scheme):
    bits: int
    group: int
    symmetric: bool
    minus_one: bool
    may_reorder: bool
    reordered: bool = False

    def read(self, stored: Stored) -> Weight:
        per_word = 32 // self.bits
        words = stored.take("qweight", WORDS, (f"in / {per_word}", "out")).T
        rows, columns = words.shape[0], per_word * words.shape[1]
        scale = stored.take("scales", FLOAT_DTYPES, ("groups", rows)).T
        zeros = stored.take("qzeros", WORDS, (scale.shape[1], -(-rows // per_word)))
        zero_point = order = None
        if self.symmetric:
            self._require_midpoints(stored, unpack_words(zeros, self.bits)[:, :rows])
        else:
            if self.minus_one:
                zeros = (zeros.long() + _ONE_IN_EACH_CODE[self.bits]).int()
            zero_point = unpack_words(zeros, self.bits)[:, :rows].T
        if self.may_reorder or "g_idx" in stored.names:
            order = stored.take("g_idx", ID_DTYPES, (columns,))
            if not (self.may_reorder or order.is_meta) and is_reordered(
                stored, "g_idx", self.group
            ):
                raise MoEError(
                    f"{stored.label('g_idx')} reorders the groups; "
                    "expected them in order, since the config does not have desc_act set"
                )
        order = order if self.reordered else None
        return integer_weight(stored, self.bits, self.group, words, scale, zero_point, order)

    def _require_midpoints(self, stored: Stored, codes: torch.Tensor) -> None:
        """Writers disagree on subtracting one here, whatever version they name."""
        zero = midpoint(self.bits)
        if not codes.is_meta and not ((codes == zero).all() or (codes == zero - 1).all()):
            raise MoEError(
                f"{stored.label('qzeros')} holds a zero point other than {zero}; "
                "expected none, since the config has sym set"
            )


class Gptq(Dialect):
    methods = ("gptq",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        self.ignored = ModuleList(config.sequence("modules_to_not_convert", str))
        # GPTQModel's overrides: "-:" skips the modules that match, "+:" changes their settings.
        keys = config.section("dynamic").values
        expressions = {key: key.removeprefix("-:").removeprefix("+:") for key in keys}
        self.overrides = Expressions(config.origin, expressions)
        if not keys:
            _scheme(config)

    def scheme(self, stored: Stored) -> Scheme | None:
        config, key = self.config, self.overrides.first(stored.name)
        if stored.name in self.ignored or (key or "").startswith("-:"):
            return None
        if key is not None:
            changes = config.section("dynamic").section(key).values
            config = JsonConfig(config.origin, {**config.values, **changes})
        scheme = _scheme(config)
        # With static groups, desc_act changes the order of rounding and leaves the groups in order.
        if scheme.may_reorder and is_reordered(stored, "g_idx", scheme.group):
            return replace(scheme, reordered=True)
        return scheme


def _scheme(config: JsonConfig) -> GptqScheme:
    version = config.text("checkpoint_format", config.text("format", "gptq"))
    require_choice(f"{config.origin}: checkpoint_format", version, ("gptq", "gptq_v2"))
    return gptq_scheme(config, minus_one=version == "gptq", desc_act=config.flag("desc_act", False))


def gptq_scheme(config: JsonConfig, *, minus_one: bool, desc_act: bool = False) -> GptqScheme:
    if (bits := config.integer("bits")) not in _ONE_IN_EACH_CODE:
        raise config.refusal("bits", "4 or 8")
    group = group_size(config)
    return GptqScheme(
        Format(f"int{bits}"),
        bits=bits,
        group=group,
        symmetric=config.flag("sym", True),
        minus_one=minus_one,
        may_reorder=desc_act and group != WHOLE_ROW,
    )
