"""The transformers config and class for a checkpoint."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.families import text_config
from moekit.errors import MoEError

# Publishers' model types whose language model transformers knows under another name.
_LANGUAGE_MODELS = {
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "deepseek_ref": "deepseek_v4",
    "minimax_m3": "minimax_m3_vl_text",
}
# transformers knows fewer spellings of these, and would use its defaults in their place.
_ALIASED_KEYS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
    *("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise MoEError("whole models need transformers: pip install transformers") from None
    return transformers


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def find_host(stored: JsonConfig, *, vision: bool = False) -> tuple[Any, Any]:
    """The class and its config: a causal language model's if there is one and no `vision`."""
    transformers, config = import_transformers(), _host_config(stored, vision)
    tables = [
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    ]
    tables.insert(len(tables) if vision else 0, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    classes = [table[type(config)] for table in tables if type(config) in table]
    classes += [getattr(transformers, name, None) for name in stored.sequence("architectures", str)]
    for kind in classes:
        for part in (config, config.get_text_config()):
            if getattr(kind, "config_class", None) is type(part):
                return kind, part
    raise stored.refusal("model_type", "one for which transformers has a whole model")


def skeleton(stored: JsonConfig, *, vision: bool = False) -> Any:
    """The model on the meta device, where it takes no memory."""
    kind, config = find_host(stored, vision=vision)
    with building(stored), torch.device("meta"):
        return kind(config)


@contextmanager
def building(stored: JsonConfig) -> Iterator[None]:
    """Around a model's constructor, which fails in many ways on values that validators let by."""
    try:
        yield
    except Exception as error:
        raise MoEError(
            f"transformers cannot build the model of {stored.origin}: "
            f"{type(error).__name__}: {one_line(error)}"
        ) from error


def _host_config(stored: JsonConfig, vision: bool) -> Any:
    transformers, text = import_transformers(), text_config(stored)
    model_type, whole = stored.text("model_type"), stored
    if model_type in _LANGUAGE_MODELS and not (vision and text is not stored):
        model_type, whole = _LANGUAGE_MODELS[model_type], text
    if model_type not in transformers.CONFIG_MAPPING:
        raise stored.refusal("model_type", f"one that transformers {transformers.__version__} has")
    # Without these, transformers neither unpacks the experts nor looks for the checkpoint's code.
    dropped = ("quantization_config", "compression_config", "auto_map")

    def with_floats(entry: dict[str, Any]) -> Any:
        """transformers writes infinity and NaN, which JSON lacks, as objects."""
        return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry

    def in_range(digits: str) -> float:
        """Nemotron writes 1e308 for no limit, on which `torch.clamp` overflows."""
        number = float(digits)
        return number * math.inf if abs(number) > torch.finfo(torch.float32).max else number

    try:
        text_form = json.dumps(whole.without(*dropped))
        values = json.loads(text_form, object_hook=with_floats, parse_float=in_range)
        if stored.get("tie_word_embeddings"):  # which a multimodal config may keep outside
            values["tie_word_embeddings"] = True
        config = transformers.AutoConfig.for_model(**values | {"model_type": model_type})
    except Exception as error:  # its validators raise several unrelated types
        raise MoEError(f"transformers refuses {stored.origin}: {one_line(error)}") from error
    language = config.get_text_config()
    for key in _ALIASED_KEYS:
        if hasattr(language, key) and (value := text.get(key)) is not None:
            if getattr(language, key) != value:
                with building(stored):
                    setattr(language, key, value)
    return config
