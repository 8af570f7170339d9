"""`load_layer`, and the assembly of a layer from one block's tensors."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch

from moekit.backends.selector import require_known
from moekit.caching.budget import require_host_memory
from moekit.caching.experts import require_slots
from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects import find_dialect
from moekit.checkpoints.dialects.scheme import Dialect
from moekit.checkpoints.families import (
    dense_refusal,
    describe,
    find_family,
    mentions_experts,
    text_config,
)
from moekit.checkpoints.generic import describe_checkpoint
from moekit.checkpoints.lora import ExpertFactors, LoraExperts
from moekit.checkpoints.projections import StoredProjection, find_projections
from moekit.checkpoints.refresh import Refresh
from moekit.checkpoints.routed import LoadPlan, build_experts, make_plan
from moekit.checkpoints.source import Checkpoint, Source
from moekit.checkpoints.stored import Modules, split_name
from moekit.checkpoints.surroundings import build_surroundings, move_state, read_surroundings
from moekit.errors import FLOAT_DTYPES, MoEError, dtype_name, require_choice, require_instance
from moekit.experts import own_weights
from moekit.formats.format import WEIGHT_FORMATS, Format, as_format
from moekit.layer import MoE
from moekit.options import Options
from moekit.parallel.settings import Parallel
from moekit.parallel.share import Share, cut_alignment

Device = torch.device | str | int


@dataclass(frozen=True, kw_only=True)
class Request:
    """The caller's choices for a layer."""

    device: torch.device
    dtype: torch.dtype
    quantize: Format | None = None
    options: Options = Options()
    parallel: Parallel | None = None
    gpu_experts: int | Sequence[int] | None = None
    expert_cache: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_DTYPES:
            raise MoEError(f"dtype is {self.dtype!r}; expected torch.bfloat16, float16 or float32")
        require_instance("options", self.options, Options)
        require_known(self.options.backend)
        if self.parallel is not None:
            require_instance("parallel", self.parallel, Parallel)


class Model:
    """A checkpoint, understood: its family, its dialect and where its MoE blocks are.

    A family with no row is described by transformers, unless `needs_row` refuses it.
    """

    def __init__(
        self,
        source: Source,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        headers_only: bool = False,
        needs_row: bool = False,
    ) -> None:
        self.tensors = Checkpoint(
            source, revision=revision, subfolder=subfolder, headers_only=headers_only
        )
        config = self.tensors.config
        config.require_sane_sizes()
        if (family := find_family(config)) is not None:
            architecture = describe(family, config)
        elif not mentions_experts(config):
            raise dense_refusal(config)
        elif needs_row:
            raise config.refusal(
                "model_type", "a family whose router moekit has; load_model takes the others too"
            )
        else:
            architecture = describe_checkpoint(config)
        self.dialect = find_dialect(config, self.tensors.folder)
        self._sort_names(architecture)

    def without_row(self) -> Self:
        """The same checkpoint, for a host that is to keep its router and shared expert."""
        generic = copy.copy(self)
        generic._sort_names(describe_checkpoint(self.tensors.config))
        return generic

    def _sort_names(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.other_names: list[str] = []
        self._block_names: dict[int, list[tuple[str, str]]] = defaultdict(list)
        for name in self.tensors:
            if place := architecture.locate(name):
                self._block_names[place[0]].append((name, place[1]))
            else:
                self.other_names.append(name)

    def block(self, index: int) -> Modules:
        layers, layout = self.architecture.moe_layers, self.architecture.layout
        is_integer = isinstance(index, int) and not isinstance(index, bool)
        if not is_integer or index not in self.architecture.moe_layer_set:
            is_dense = type(index) is int and 0 <= index < self.architecture.num_layers
            raise MoEError(
                f"index is {index!r}{', a dense layer' if is_dense else ''}; "
                f"expected one of the MoE layers: {format_numbers(layers)}"
            )
        if not (names := self._block_names[index]):
            path = f"layers.{index}.{(*layout.blocks, 'experts')[0]}"
            raise MoEError(f"the tensors of {path} are missing from {self.tensors.folder}")
        inside = (pair for pair in names if not pair[1].startswith(layout.beside))
        name, rest = next(inside, names[0])
        block = Modules(self.tensors, names, _block_prefix(name, rest))
        for stored in block.stored.values():
            # A dialect's patterns speak of the stored names, which the layout's may not be.
            stored.name = split_name(next(iter(stored.names.values())))[0]
        return block

    def dtype(self, index: int) -> torch.dtype:
        """That of plain experts, which then keep their values; otherwise the config's."""
        down = find_projections(self.block(index), self.architecture, self.dialect)["down"]
        if down.modules[0][1] is None and isinstance(header := down.headers[0], torch.Tensor):
            return header.dtype
        return config_dtype(self.tensors.config)

    def require_room(self, indexes: Sequence[int], request: Request) -> None:
        """That the host can hold these layers' experts for a cache, before any is read."""
        if (slots := request.expert_cache) is None:
            return
        require_slots(slots, self.architecture.top_k, self.architecture.num_experts)
        if slots < self.architecture.num_experts and request.device.type != "meta":
            outline = replace(request, device=torch.device("meta"))
            layers = (self.layer(index, outline).experts for index in indexes)
            require_host_memory(sum(one.nbytes for layer in layers for one in layer.buffers()))

    def layer(self, index: int, request: Request, lora: ExpertFactors | None = None) -> MoE:
        try:
            block = self.block(index)
            return build_layer(block, self.architecture, self.dialect, index, request, lora=lora)
        finally:
            self.tensors.release()


def _block_prefix(name: str, rest: str) -> str:
    """What comes before "experts." in the names of a block that holds tensor `name`."""
    if name.endswith(rest):
        return name.removesuffix(rest)
    block, found, _ = name.rpartition("experts.")
    return block if found else split_name(name)[0].rpartition(".")[0] + "."


def load_layer(
    source: Source,
    index: int,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
    gpu_experts: int | Sequence[int] | None = None,
    expert_cache: int | None = None,
) -> MoE:
    """One decoder layer's MoE block, with its experts as packed as the checkpoint has them.

    Args:
        source: a checkpoint folder or a hub id. Only the shards that hold the layer are fetched.
        index: the decoder layer's number.
        revision, subfolder: a hub repository's branch, tag or commit, and a folder within it.
        device: by default torch's. On "meta", only headers are read.
        dtype: of activations and plain weights, or its name; by default the checkpoint's.
        quantize: quantize the routed experts to this format as they are read.
        parallel: read only this rank's experts, and its slice of each.
        gpu_experts: put only so many experts, or those with these ids, on `device`.
        expert_cache: keep the experts in pinned host memory, and copies of so many on `device`.
    """
    place, format = as_device(device), weight_format(quantize)
    model = Model(
        source,
        revision=revision,
        subfolder=subfolder,
        headers_only=place.type == "meta",
        needs_row=True,
    )
    if model.tensors.has_adapter:
        warnings.warn(
            f"{model.tensors.name} also holds an adapter, which only load_model applies",
            stacklevel=2,
        )
    request = Request(
        device=place,
        dtype=choose_dtype(dtype, model, index),
        quantize=format,
        options=options,
        parallel=parallel,
        gpu_experts=gpu_experts,
        expert_cache=expert_cache,
    )
    model.require_room([index], request)
    return model.layer(index, request)


@torch.no_grad()
def build_layer(
    block: Modules,
    architecture: Architecture,
    dialect: Dialect | None,
    index: int,
    request: Request,
    hosted: dict[str, Any] | None = None,
    *,
    lora: ExpertFactors | None = None,
) -> MoE:
    """`hosted` marks a live model's block: tensors are borrowed, and these modules are kept."""
    # A live model's tensors have been through transformers' conversions already.
    stored_as = architecture if hosted is None else replace(architecture, name_rules=None)
    projections = find_projections(block, stored_as, dialect)
    required = ("",) if hosted is None else ("to_logits", "router")
    router = block.get(*architecture.layout.router, "")
    # A live router keeps the dtype that its loader gave it.
    is_live = hosted is not None and "weight" in router.names and not router.is_packed
    dtype = router["weight"].dtype if is_live else request.dtype
    state = read_surroundings(block, architecture, dialect, index, dtype, required=required)
    block.require_all_used()
    state = move_state(state, request.device, copy=hosted is None)
    arguments = build_surroundings(state, architecture, index, request.device) | (hosted or {})
    plan = make_plan(projections, request.dtype, request.quantize, request.options)
    share = _find_share(projections, architecture, plan, request.parallel)
    activation = architecture.routed_activations.get(index, architecture.activation)
    slots = architecture.num_experts if request.expert_cache is None else request.expert_cache
    is_cached = slots != architecture.num_experts and request.device.type != "meta"
    experts = build_experts(
        projections,
        replace(architecture, activation=activation),
        replace(plan, share=share),
        # The layer moves the GPU's experts there itself, so the GPU never has to hold them all.
        request.device if request.gpu_experts is None else torch.device("cpu"),
        borrow=hosted is not None,
        lora=lora,
        in_host_pages=is_cached,
    )
    if isinstance(experts, LoraExperts):
        if request.parallel is not None or request.gpu_experts is not None or is_cached:
            raise MoEError(
                "an adapter on packed experts cannot be used with parallel, gpu_experts or "
                "expert_cache; merge it into the plain model, and quantize that"
            )
    elif not is_cached and (hosted is None or (request.quantize is not None and dialect is None)):
        own_weights(experts)
    layer = MoE(
        experts=experts,
        **arguments,
        parallel=request.parallel,
        gpu_experts=request.gpu_experts,
        expert_cache=request.expert_cache,
        _share=share,
    )
    refresh = Refresh.of(layer, architecture, dialect, index, block.prefix, plan)
    is_merged = bool(lora) and not isinstance(experts, LoraExperts)
    layer._from_checkpoint = replace(refresh, has_merged_adapter=is_merged)
    return layer


def _find_share(
    projections: dict[str, StoredProjection],
    architecture: Architecture,
    plan: LoadPlan,
    parallel: Parallel | None,
) -> Share | None:
    if parallel is None or (parallel.expert_group is None and parallel.tensor_group is None):
        return None
    outline = build_experts(projections, architecture, plan, torch.device("meta"))
    return parallel._share(outline.num_experts, outline.intermediate_size, cut_alignment(outline))


def weight_format(format: Format | str | None) -> Format | None:
    if format is None:
        return None
    require_choice("quantize", getattr(format, "name", format), WEIGHT_FORMATS)
    return as_format(format)


def as_device(device: Device | None) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise MoEError(f"device is {device!r}, which torch cannot use: {reason}") from None


def choose_dtype(dtype: torch.dtype | str | None, model: Model, index: int) -> torch.dtype:
    """As in transformers, "auto" is the config's, or else the weights'."""
    if not isinstance(dtype, str):
        return model.dtype(index) if dtype is None else dtype
    if dtype == "auto":
        return config_dtype(model.tensors.config, model.dtype(index))
    if (named := _named_dtype(dtype)) is None:
        require_choice("dtype", dtype, ("auto", *map(dtype_name, FLOAT_DTYPES)))
    return cast(torch.dtype, named)


def config_dtype(config: JsonConfig, default: torch.dtype = torch.bfloat16) -> torch.dtype:
    """Some configs name their packed weights' dtype, which is not one to compute in."""
    name = config.get("dtype") or text_config(config).get("dtype")
    if (named := _named_dtype(name)) in FLOAT_DTYPES:
        return named
    if named is None and name not in (None, "auto"):
        warnings.warn(
            f"{config.origin}: dtype is {name!r:.80}, which torch does not have; "
            f"{dtype_name(default)} is used",
            stacklevel=2,
        )
    return default


def _named_dtype(name: object) -> torch.dtype | None:
    named = getattr(torch, str(name).removeprefix("torch."), None)
    return named if isinstance(named, torch.dtype) else None


def format_numbers(numbers: tuple[int, ...]) -> str:
    if len(numbers) > 2 and numbers == tuple(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
