"""From stored projections to `Experts`, one matrix at a time."""

import dataclasses
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from moekit.caching.pages import host_empty
from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.lora import ExpertFactors, adapted_experts
from moekit.checkpoints.matrices import check_matrix
from moekit.checkpoints.projections import StoredProjection
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.formats.codec import Parts
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight, parts_of, present, quantize, weight_from_parts
from moekit.formats.weights import COLUMNS, ROWS, Weight, as_float, format_of, shard
from moekit.options import Options
from moekit.parallel.share import Share


@dataclass(frozen=True)
class LoadPlan:
    """What the routed experts are to become.

    Attributes:
        formats: each projection's; None is plain weights in `dtype`.
        static: whether the checkpoint's static activation scales are read.
        share: the experts to keep, and their part of the intermediate size; None is all.
    """

    formats: dict[str, Format | None]
    dtype: torch.dtype
    options: Options
    static: bool
    share: Share | None = None


def make_plan(
    projections: dict[str, StoredProjection],
    dtype: torch.dtype,
    wanted: Format | None,
    options: Options,
) -> LoadPlan:
    formats: dict[str, Format | None] = {}
    inputs: set[str] = set()
    for names in ([name for name in projections if name != "down"], ["down"]):
        modules = [module for name in names for module in projections[name].modules]
        stored = {format_of(header) for name in names for header in projections[name].headers}
        kept = next(iter(stored)) if len(stored) == 1 else None
        formats |= dict.fromkeys(names, wanted or kept)
        if (wanted or kept) is None and any(scheme for _, scheme in modules):
            warnings.warn(
                "some experts are unpacked, because they mix formats within a projection, reorder "
                "their groups or are INT8 with zero points; pass quantize= to pack them again",
                stacklevel=2,
            )
        if (wanted or kept) is not None:
            is_unchanged = wanted in (None, kept)
            inputs |= {
                scheme.inputs if scheme and is_unchanged else "none" for _, scheme in modules
            }
    if options.input_format == "auto" and "none" in inputs:
        # "auto" may quantize activations to FP8, which a weight-only scheme never does.
        options = dataclasses.replace(options, input_format="none")
    # Calibration leaves unreached experts with dead scales: read only those that will be used.
    rows = "fp8-tensor" if options.input_format == "auto" else options.input_format
    static = inputs == {rows} and rows != "none" and all(formats.values())
    if static and options.input_format == "auto":
        static = all(projection.has_sound_input_scales() for projection in projections.values())
    return LoadPlan(formats, dtype, options, static)


def build_experts(
    projections: dict[str, StoredProjection],
    architecture: Architecture,
    plan: LoadPlan,
    device: torch.device,
    *,
    borrow: bool = False,
    lora: ExpertFactors | None = None,
    in_host_pages: bool = False,
) -> Experts:
    """With `borrow`, weights that need no change are views of the stored ones.

    With `in_host_pages`, `device` only converts each matrix, on its way to a cache's memory.
    """
    arguments: dict[str, Any] = {}
    for name, projection in projections.items():
        whole = projection.whole() if borrow and plan.share is None else None
        if whole is not None and format_of(whole) == plan.formats[name]:
            arguments[name] = whole.to(plan.dtype) if isinstance(whole, torch.Tensor) else whole
        else:
            arguments[name] = _stack(projection, name, plan, device, in_host_pages)
    device = torch.device("cpu") if in_host_pages else device
    if plan.static:
        first = [projections[name].input_scale(device) for name in projections if name != "down"]
        arguments["input_scale"] = torch.stack(first).max()
        arguments["down_input_scale"] = projections["down"].input_scale(device)
    if architecture.layout.biases:
        arguments |= read_biases(projections, plan, device)
    arguments |= {
        "activation": architecture.activation,
        "weight_on_input": architecture.layout.weight_on_input,
        "options": plan.options,
    }
    return adapted_experts(arguments, lora, plan.share) if lora else Experts(**arguments)


def read_biases(
    projections: dict[str, StoredProjection], plan: LoadPlan, device: torch.device
) -> dict[str, torch.Tensor]:
    biases = {}
    for name, projection in projections.items():
        bias = projection.bias()
        if (share := plan.share) is not None:
            bias = bias[list(share.experts), slice(None) if name == "down" else share.intermediate]
        biases[f"{name}_bias"] = bias.to(
            device, plan.dtype, copy=True, memory_format=torch.contiguous_format
        )
    return biases


def read_matrix(
    projection: StoredProjection, name: str, expert: int, plan: LoadPlan, device: torch.device
) -> Weight:
    """One expert's matrix, checked, and cut and converted as planned."""
    stored, format = projection.modules[expert][0], plan.formats[name]
    matrix = projection.headers[0] if device.type == "meta" else projection.matrix(expert)

    def cut(matrix: Weight) -> Weight:
        if plan.share is None:
            return matrix
        span = plan.share.intermediate
        return shard(matrix, COLUMNS if name == "down" else ROWS, span.start, span.stop)

    if format_of(matrix) == format:
        matrix = cut(matrix).to(device)
        check_matrix(stored, matrix, expert)
        return matrix.to(plan.dtype) if isinstance(matrix, torch.Tensor) else matrix
    matrix = matrix.to(device)
    check_matrix(stored, matrix, expert)
    matrix = as_float(matrix).to(plan.dtype)
    try:
        # Cut afterwards, so that scales which span a row do not depend on the number of ranks.
        return cut(matrix if format is None else quantize(matrix, format))
    except MoEError as error:
        raise MoEError(f"{stored.name}, expert {expert}: {error}") from None


def _stack(
    projection: StoredProjection,
    name: str,
    plan: LoadPlan,
    device: torch.device,
    in_host_pages: bool,
) -> Weight:
    allocate = host_empty if in_host_pages else functools.partial(torch.empty, device=device)
    experts = range(len(projection.modules)) if plan.share is None else plan.share.experts
    stacked: dict[str, torch.Tensor] = {}
    for slot, expert in enumerate(experts[:1] if device.type == "meta" else experts):
        matrix = read_matrix(projection, name, expert, plan, device)
        parts = (
            present(parts_of(matrix)) if isinstance(matrix, QuantizedWeight) else {"data": matrix}
        )
        for role, part in parts.items():
            if role not in stacked:
                stacked[role] = allocate((len(experts), *part.shape), dtype=part.dtype)
            elif stacked[role].dtype != part.dtype:  # INT4 scales, which keep their stored dtype
                stacked[role] = stacked[role].float()
            stacked[role][slot] = part
    if isinstance(matrix, QuantizedWeight):
        return weight_from_parts(matrix.format, Parts(**stacked), matrix.columns)
    return stacked["data"]
