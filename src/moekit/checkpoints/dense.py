"""The tensors outside the MoE blocks, unpacked."""

import re
from collections.abc import Iterator

import torch

from moekit.checkpoints.families import LAYER_NAME
from moekit.checkpoints.layers import Model
from moekit.checkpoints.matrices import read_unpacked
from moekit.checkpoints.stored import Modules, Stored, join_name

# Calibration for a quantized attention cache, which is not used.
_CACHE_SCALES = re.compile(r"(?:^|\.)(?:q|k|v|kv|prob|output)_(?:scale|zero_point)$")
_BESIDE_THE_TEXT = re.compile(
    r"(?:model\.)?(?:mtp|visual|vision_model|vision_tower|multi_modal_projector)\."
)


def is_language_model(model: Model, name: str) -> bool:
    """Whether a tensor is not a vision tower's, nor a multi-token prediction layer's."""
    if match := LAYER_NAME.match(name):
        return int(match["layer"]) < model.architecture.num_layers
    return not _BESIDE_THE_TEXT.match(name)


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
