"""One file a quantization dialect, and the choice between them."""

from pathlib import Path

from moekit.checkpoints.config import JsonConfig, read_config
from moekit.checkpoints.dialects.auto_round import AutoRound
from moekit.checkpoints.dialects.awq import Awq
from moekit.checkpoints.dialects.compressed_tensors import CompressedTensors
from moekit.checkpoints.dialects.fp8 import Fp8Dialect
from moekit.checkpoints.dialects.gptq import Gptq
from moekit.checkpoints.dialects.modelopt import ModelOpt
from moekit.checkpoints.dialects.mxfp4 import Mxfp4Dialect
from moekit.checkpoints.dialects.mxfp8 import Mxfp8Dialect
from moekit.checkpoints.dialects.quark import Quark
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.families import text_config
from moekit.checkpoints.stored import DATA_PARTS, Stored
from moekit.errors import MoEError, dtype_name, require_choice

DIALECTS: dict[str, type[Dialect]] = {
    method: dialect
    for dialect in (
        Fp8Dialect,
        Mxfp8Dialect,
        Mxfp4Dialect,
        ModelOpt,
        CompressedTensors,
        Gptq,
        Awq,
        AutoRound,
        Quark,
    )
    for method in dialect.methods
}
# Files in which some writers keep their settings: the dialect, and the section that has them.
SIDE_FILES = {
    "hf_quant_config.json": ("modelopt", "quantization"),
    "quantize_config.json": ("gptq", ""),
    "quant_config.json": ("awq", ""),
}


def find_dialect(config: JsonConfig, folder: Path | None = None) -> Dialect | None:
    settings = config.section("quantization_config")
    if not settings.values:
        settings = text_config(config).section("quantization_config")
    if settings.get("quant_algo") is not None and settings.get("quant_method") is None:
        settings = JsonConfig(settings.origin, {**settings.values, "quant_method": "modelopt"})
    for name, (method, section) in SIDE_FILES.items():
        applies = not settings.values or str(settings.get("quant_method")).startswith(method)
        if applies and folder is not None and (folder / name).exists():
            side = read_config(folder / name)
            side = side.section(section) if section in side.values else side
            origin = settings.origin if settings.values else side.origin
            settings = JsonConfig(
                origin, {"quant_method": method, **side.values, **settings.values}
            )
    if not settings.values:
        return None
    method = settings.text("quant_method").lower()
    require_choice(f"{settings.origin}: quant_method", method, DIALECTS)
    # DeepSeek-V4 keeps this one outside its quantization_config.
    values = {"expert_dtype": config.get("expert_dtype"), **settings.values, "quant_method": method}
    return DIALECTS[method](JsonConfig(settings.origin, values))


def find_scheme(dialect: Dialect | None, stored: Stored) -> Scheme | None:
    """None for plain weights, which configs often fail to list: routers, for one."""
    if not stored.is_packed:
        return None
    if dialect is not None and (scheme := dialect.scheme(stored)) is not None:
        scheme.pass_over_input_scale(stored)
        return scheme
    part = stored.spelling(*DATA_PARTS)
    raise MoEError(
        f"{stored.label(part)} has dtype {dtype_name(stored[part].dtype)}; expected plain "
        "weights, since the config does not list it as quantized"
    )
