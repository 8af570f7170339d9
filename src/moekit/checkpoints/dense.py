"""The tensors outside the MoE blocks, unpacked."""

import re
import warnings
from collections.abc import Iterator

import torch

from moekit.checkpoints.architecture import LAYER_NAME
from moekit.checkpoints.families import text_config
from moekit.checkpoints.layers import Model, format_numbers
from moekit.checkpoints.matrices import read_unpacked
from moekit.checkpoints.stored import Modules, Stored, join_name

# Calibration for a quantized attention cache, which is not used.
_CACHE_SCALES = re.compile(r"(?:^|\.)(?:q|k|v|kv|prob|output)_(?:scale|zero_point)$")
_TOWER = re.compile(
    r"(?:model\.|language_model\.)*"
    r"(?:visual|vision_\w+|audio_\w+|multi_modal_projector|mm_projector)\."
)
_PREDICTION_MODULE = re.compile(r"(?:model\.|language_model\.)*mtp\.")
_PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


def is_language_model(model: Model, name: str) -> bool:
    """Whether a tensor is not a vision tower's, nor a multi-token prediction layer's."""
    if match := LAYER_NAME.match(name):
        return int(match["layer"]) < model.architecture.num_layers
    return not is_tower(name) and not _PREDICTION_MODULE.match(name)


def is_tower(name: str) -> bool:
    return _TOWER.match(name) is not None


def warn_of_extra_layers(model: Model) -> None:
    """Of those beyond the config's count that are not for multi-token prediction."""
    config, count = text_config(model.tensors.config), model.architecture.num_layers
    predicting = max(config.integer(key, 0, least=0) for key in _PREDICTION_COUNTS)
    blocks: dict[int, set[str]] = {}
    for match in filter(None, map(LAYER_NAME.match, model.other_names)):
        if int(match["layer"]) >= count:
            blocks.setdefault(int(match["layer"]), set()).add(match["block"])
    # Prediction layers come last, and most have a projection of this name.
    extra = [index for index in sorted(blocks) if "eh_proj" not in blocks[index]]
    if len(blocks) > predicting and extra:
        warnings.warn(
            f"{model.tensors.name} has tensors of layer {format_numbers(tuple(extra))}, which "
            f"are left out: its config gives {count} layers",
            stacklevel=2,
        )


def dense_tensors(
    model: Model, names: list[str], dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Copies of `names`. Packed weights come in `dtype`; the rest are as stored."""
    kept = ((name, name) for name in names if not _CACHE_SCALES.search(name))
    modules = Modules(model.tensors, kept, prefix="")
    for stored in modules.stored.values():
        yield from unpacked_module(model, stored, dtype)
    modules.require_all_used()


def unpacked_module(
    model: Model, stored: Stored, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    parts = list(stored.names)
    if stored.is_packed:
        weight = read_unpacked(stored, model.dialect, dtype)
        yield join_name(stored.name, "weight"), weight.contiguous()
        parts = [part for part in parts if part in ("bias", "e_score_correction_bias", "tid2eid")]
    for part in parts:
        yield stored.names[part], stored.take(part).clone()
