"""`load_layer`, and the assembly of a layer from one block's tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moekit.backends.selector import require_known
from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects import find_dialect
from moekit.checkpoints.dialects.scheme import Dialect
from moekit.checkpoints.families import Architecture, describe, text_config
from moekit.checkpoints.projections import Projection, find_projections
from moekit.checkpoints.refresh import Refresh
from moekit.checkpoints.routed import LoadPlan, build_experts, make_plan
from moekit.checkpoints.source import Checkpoint, Source
from moekit.checkpoints.stored import Modules
from moekit.checkpoints.surroundings import build_surroundings, read_surroundings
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

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_DTYPES:
            raise MoEError(f"dtype is {self.dtype!r}; expected torch.bfloat16, float16 or float32")
        require_instance("options", self.options, Options)
        require_known(self.options.backend)
        if self.parallel is not None:
            require_instance("parallel", self.parallel, Parallel)


class Model:
    """A checkpoint, understood: its family, its dialect and where its MoE blocks are."""

    def __init__(self, source: Source, *, headers_only: bool = False) -> None:
        self.tensors = Checkpoint(source, headers_only=headers_only)
        self.architecture = describe(self.tensors.config)
        self.dialect = find_dialect(self.tensors.config, self.tensors.folder)
        self.other_names: list[str] = []
        self._block_names: dict[int, list[tuple[str, str]]] = defaultdict(list)
        for name in self.tensors:
            if place := self.architecture.locate(name):
                self._block_names[place[0]].append((name, place[1]))
            else:
                self.other_names.append(name)

    def block(self, index: int) -> Modules:
        layers = self.architecture.moe_layers
        if not isinstance(index, int) or isinstance(index, bool) or index not in layers:
            is_dense = type(index) is int and 0 <= index < self.architecture.num_layers
            raise MoEError(
                f"index is {index!r}{', a dense layer' if is_dense else ''}; "
                f"expected one of the MoE layers: {format_numbers(layers)}"
            )
        if not (names := self._block_names[index]):
            block = f"layers.{index}.{self.architecture.layout.blocks[0]}"
            raise MoEError(f"the tensors of {block} are missing from {self.tensors.folder}")
        return Modules(self.tensors, names, prefix=names[0][0].removesuffix(names[0][1]))

    def dtype(self, index: int) -> torch.dtype:
        """That of plain experts, which then keep their values; otherwise the config's."""
        down = find_projections(self.block(index), self.architecture, self.dialect)["down"]
        if down.modules[0][1] is None and isinstance(header := down.headers[0], torch.Tensor):
            return header.dtype
        return config_dtype(self.tensors.config)

    def layer(self, index: int, request: Request) -> MoE:
        try:
            return build_layer(self.block(index), self.architecture, self.dialect, index, request)
        finally:
            self.tensors.release()


def load_layer(
    source: Source,
    index: int,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
    gpu_experts: int | Sequence[int] | None = None,
) -> MoE:
    """One decoder layer's MoE block, with its experts as packed as the checkpoint has them.

    Args:
        source: a checkpoint folder or a hub id. Only the shards that hold the layer are fetched.
        index: the decoder layer's number.
        device: by default torch's. On "meta", only headers are read.
        dtype: of activations and plain weights; by default the checkpoint's.
        quantize: round the routed experts to this format as they are read.
        parallel: read only this rank's experts, and its slice of each.
        gpu_experts: put only so many experts, or those with these ids, on `device`.
    """
    place, format = as_device(device), weight_format(quantize)
    model = Model(source, headers_only=place.type == "meta")
    dtype = model.dtype(index) if dtype is None else dtype
    request = Request(
        device=place,
        dtype=dtype,
        quantize=format,
        options=options,
        parallel=parallel,
        gpu_experts=gpu_experts,
    )
    return model.layer(index, request)


@torch.no_grad()
def build_layer(
    block: Modules,
    architecture: Architecture,
    dialect: Dialect | None,
    index: int,
    request: Request,
    hosted: dict[str, Any] | None = None,
) -> MoE:
    """`hosted` marks a live model's block: tensors are borrowed, and these modules are kept."""
    projections = find_projections(block, architecture, dialect)
    required = ("",) if hosted is None else ("to_logits", "router")
    state = read_surroundings(block, architecture, dialect, index, request.dtype, required=required)
    block.require_all_used()
    state = {name: tensor.to(request.device, copy=hosted is None) for name, tensor in state.items()}
    arguments = build_surroundings(state, architecture) | (hosted or {})
    plan = make_plan(projections, request.dtype, request.quantize, request.options)
    share = _find_share(projections, architecture, plan, request.parallel)
    experts = build_experts(
        projections,
        architecture,
        replace(plan, share=share),
        # The layer moves the GPU's experts there itself, so the card never has to hold them all.
        request.device if request.gpu_experts is None else torch.device("cpu"),
        borrow=hosted is not None,
    )
    if hosted is None or (request.quantize is not None and dialect is None):
        own_weights(experts)
    layer = MoE(
        experts=experts,
        **arguments,
        parallel=request.parallel,
        gpu_experts=request.gpu_experts,
        _share=share,
    )
    layer._from_checkpoint = Refresh.of(layer, architecture, dialect, index, block.prefix, plan)
    return layer


def _find_share(
    projections: dict[str, Projection],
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


def config_dtype(config: JsonConfig) -> torch.dtype:
    name = config.get("dtype") or text_config(config).get("dtype")
    return next((dtype for dtype in FLOAT_DTYPES if dtype_name(dtype) == name), torch.bfloat16)


def format_numbers(numbers: tuple[int, ...]) -> str:
    if len(numbers) > 2 and numbers == tuple(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
