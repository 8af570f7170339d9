"""Intel's AutoRound, which stores its weights as GPTQ, AWQ or compressed-tensors does."""

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.awq import awq_scheme
from moekit.checkpoints.dialects.compressed_tensors import CompressedScheme
from moekit.checkpoints.dialects.gptq import gptq_scheme
from moekit.checkpoints.dialects.names import Expressions, ModuleList, usual_name
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.stored import Stored
from moekit.errors import MoEError, require_choice
from moekit.formats.format import Format

# Of each packing that is GPTQ's: whether its zero points are stored minus one.
_MINUS_ONE = {
    "auto_round:auto_gptq": True,
    "auto_round:gptq": True,
    "auto_round": False,
    "auto_round:gptqmodel": False,
}
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_COMPRESSED = "auto_round:llm_compressor"
_FLOATS = {("mx", 4, 32): "mxfp4", ("mx", 8, 32): "mxfp8", ("nv", 4, 16): "nvfp4"}
_REGEX_SIGNS = set("*+?\\[(|^$")


class AutoRound(Dialect):
    methods = ("auto-round", "auto_round", "intel/auto-round")

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        for key in ("rotation_config", "hadamard_config"):
            if config.get(key):
                raise config.refusal(key, "none: moekit does not rotate activations")
        keys = config.section("extra_config").values
        self.named = {usual_name(key): key for key in keys if not _REGEX_SIGNS & set(key)}
        self.listed = ModuleList(self.named)
        searches = {key: f".*{key}" for key in keys if _REGEX_SIGNS & set(key)}
        self.expressions = Expressions(config.origin, searches)

    def scheme(self, stored: Stored) -> Scheme | None:
        config, name = self.config, self.listed.find(usual_name(stored.name))
        if (key := self.named[name] if name else self.expressions.first(stored.name)) is not None:
            changes = config.section("extra_config").section(key).values
            config = JsonConfig(config.origin, {**config.values, **changes})
        return None if config.integer("bits") > 8 else _scheme(config)


def _scheme(config: JsonConfig) -> Scheme:
    # Early releases name a backend instead.
    packing = config.text("packing_format", config.text("backend", "auto_round:auto_gptq"))
    if config.get("packing_format") is None and "awq" not in packing and config.flag("sym", True):
        packing = "auto_round"
    require_choice(f"{config.origin}: packing_format", packing, (*_MINUS_ONE, *_AWQ, _COMPRESSED))
    kind = config.text("data_type", "int")
    if packing == _COMPRESSED:
        bits, group = config.integer("bits"), config.integer("group_size")
        if "_fp" not in kind or (name := _FLOATS.get((kind[:2], bits, group))) is None:
            raise MoEError(
                f"{config.origin} describes {bits}-bit {kind} in groups of {group}; "
                "expected MXFP4, MXFP8 or NVFP4"
            )
        inputs = "nvfp4" if name == "nvfp4" else "dynamic"
        return CompressedScheme(
            Format(name), inputs if config.integer("act_bits", 16) <= 8 else "none"
        )
    if not kind.startswith("int"):
        raise config.refusal("data_type", f"int, for {packing}")
    if packing in _AWQ:
        return awq_scheme(config)
    return gptq_scheme(config, minus_one=_MINUS_ONE[packing])
