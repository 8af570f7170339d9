"""`load_model`: transformers builds all but the routed experts, which never exist unpacked."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from moekit.checkpoints import device_maps
from moekit.checkpoints.adapters import LoraAdapter, read_adapter
from moekit.checkpoints.config import read_config
from moekit.checkpoints.dense import (
    dense_tensors,
    is_language_model,
    is_tower,
    warn_of_extra_layers,
)
from moekit.checkpoints.device_maps import DeviceMap
from moekit.checkpoints.generic import drop_weights, find_experts
from moekit.checkpoints.hosts import building, find_host, one_line, skeleton
from moekit.checkpoints.installing import find_blocks, guard, install, leave_gap
from moekit.checkpoints.layers import Device, Model, Request, choose_dtype, weight_format
from moekit.checkpoints.source import ADAPTER_CONFIG, Source
from moekit.errors import MoEError, require_instance
from moekit.formats.format import Format
from moekit.options import Options
from moekit.parallel.settings import Parallel
from moekit.progress import Progress


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostRequest:
    """The caller's choices for the model around the layers."""

    adapter: Source | None = None
    attn_implementation: str | None = None
    device_map: DeviceMap | None = None
    vision: bool = False


def load_model(
    source: Source,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: Source | None = None,
    vision: bool = False,
    attn_implementation: str | None = None,
    device_map: Device | DeviceMap | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
    gpu_experts: int | Sequence[int] | None = None,
    expert_cache: int | None = None,
) -> Any:
    """A transformers model with moekit's layers. See `load_layer` for the other arguments.

    Quantized weights outside the routed experts are dequantized.

    Args:
        adapter: the folder or hub id of a LoRA adapter that PEFT saved. By default, one that lies
            in the checkpoint's folder.
        vision: load a multimodal checkpoint whole, even if its language model can stand alone.
        attn_implementation, device_map: as for `from_pretrained`, but with no offloading.
    """
    (place, device_map), format = (
        device_maps.split_device_map(device, device_map),
        weight_format(quantize),
    )
    require_instance("vision", vision, bool)
    if device_map is not None and (parallel, gpu_experts, expert_cache) != (None, None, None):
        raise MoEError(
            "expert_cache, parallel and gpu_experts need one device; device_map names several"
        )
    model = Model(source, revision=revision, subfolder=subfolder)
    request = Request(
        device=place,
        dtype=choose_dtype(dtype, model, model.architecture.moe_layers[0]),
        quantize=format,
        options=options,
        parallel=parallel,
        gpu_experts=gpu_experts,
        expert_cache=expert_cache,
    )
    around = HostRequest(
        adapter=adapter,
        attn_implementation=attn_implementation,
        device_map=device_map,
        vision=vision,
    )
    return build_model(model, request, around=around)


def build_model(
    model: Model,
    request: Request,
    progress: Progress | None = None,
    *,
    around: HostRequest | None = None,
) -> Any:
    around = around or HostRequest()
    if model.architecture.layout.call is None and model.architecture.layout.router:
        model = model.without_row()
    architecture, adapter = model.architecture, _adapter(model, around)
    model.require_room(architecture.moe_layers, request)
    host, paths = _without_experts(model, request.dtype, around)
    host.to(request.device)
    devices: dict[str, Device] = {"": request.device}
    if around.device_map is not None:
        outline = dataclasses.replace(request, device=torch.device("meta"))
        states = {path: model.layer(index, outline).state_dict() for index, path in paths.items()}
        sizes = {path: sum(one.nbytes for one in state.values()) for path, state in states.items()}
        devices = device_maps.plan_devices(host, around.device_map, sizes)
    layers = {}
    for done, (index, path) in enumerate(paths.items(), 1):
        placed = dataclasses.replace(request, device=device_maps.device_of(devices, path))
        layers[index] = model.layer(index, placed, adapter.experts.pop(index, None))
        install(host, path, layers[index], architecture)
        if progress is not None:
            progress(done, len(paths))
    adapter.merge_dense(host, layers, architecture)
    guard(host, next(iter(paths.values())))
    if around.device_map is not None:
        device_maps.dispatch(host, devices)
    host.name_or_path = host.config.name_or_path = model.tensors.name
    if host.can_generate() and (file := model.tensors.folder / "generation_config.json").exists():
        values = dict(read_config(file).values)
        try:
            settings = type(host.generation_config).from_dict(values)
        except (ValueError, TypeError) as error:
            raise MoEError(f"cannot use {file}: {one_line(error)}") from error
        host.generation_config = settings
    return host


def _adapter(model: Model, around: HostRequest) -> LoraAdapter:
    """It is read first, so that a wrong one is refused before the weights are."""
    tensors, source = model.tensors, around.adapter
    if source is None and tensors.has_adapter:
        source = tensors.folder
    if source is None:
        if tensors.location.repository is not None and (tensors.folder / ADAPTER_CONFIG).exists():
            warnings.warn(
                f"{tensors.name} also holds an adapter, which is taken to be merged into its "
                "weights; if it is not, pass it as adapter=",
                stacklevel=4,
            )
        return LoraAdapter()
    whole = skeleton(model.tensors.config, vision=around.vision)
    paths = _find_paths(whole, model)
    if model.architecture.layout.call is not None:
        paths = {index: f"{path}.experts" for index, path in paths.items()}
    return read_adapter(source, whole, paths, model.architecture)


def _find_paths(host: Any, model: Model) -> dict[int, str]:
    """The modules that moekit's layers replace."""
    if model.architecture.layout.call is None:
        return find_experts(host)
    return find_blocks(host, model.architecture)


def _without_experts(
    model: Model, dtype: torch.dtype, around: HostRequest
) -> tuple[Any, dict[int, str]]:
    """The model with gaps for its MoE blocks or their experts, and the path of each."""
    stored = model.tensors.config
    usual, config = find_host(stored, vision=around.vision)
    model.tensors.check_shards()
    tensors = _host_tensors(model, dtype, is_whole=config.get_text_config() is not config)
    paths: dict[int, str] = {}

    def build(self: Any, config: Any) -> None:
        # from_pretrained builds on the meta device, so what is dropped here took no memory.
        with building(stored):
            usual.__init__(self, config)
        paths.update(_find_paths(self, model))
        for path in paths.values():
            if model.architecture.layout.call is None:
                drop_weights(self.get_submodule(path))
            else:
                leave_gap(self, path)
        # transformers would fill every misshapen tensor with random values before it reports it.
        needed, held = (
            sum(one.numel() for one in each) for each in (self.parameters(), tensors.values())
        )
        if needed > 2 * held + 2**26:
            raise MoEError(
                f"{stored.origin} describes {needed:,} weights outside the experts; "
                f"the checkpoint has {held:,}"
            )

    # transformers chooses tensor renamings and attention kernels by a class's name and module.
    gapped: Any = type(
        usual.__name__, (usual,), {"__init__": build, "__module__": usual.__module__}
    )
    attention = around.attn_implementation
    host, report = gapped.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **({} if attention is None else {"attn_implementation": attention}),
    )
    host.__class__ = usual
    folder = model.tensors.folder
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise MoEError(f"tensor {name} has shape {list(found)}; expected {list(expected)}")
    for name in sorted(report["missing_keys"]):
        raise MoEError(f"tensor {name} is missing from {folder}")
    # AutoGPTQ writes a bias of zeros for every module that has none.
    empty = {name for name, one in tensors.items() if name.endswith(".bias") and not one.any()}
    for name in sorted(set(report["unexpected_keys"]) - empty):
        raise MoEError(f"tensor {name} is unexpected: {usual.__name__} has no place for it")
    return host, paths


def _host_tensors(model: Model, dtype: torch.dtype, *, is_whole: bool) -> dict[str, torch.Tensor]:
    """All that transformers is to load. A whole multimodal model takes its towers too."""
    warn_of_extra_layers(model)
    names = [
        name
        for name in model.other_names
        if is_language_model(model, name) or (is_whole and is_tower(name))
    ]
    tensors = dict(dense_tensors(model, names, dtype))
    model.tensors.release()
    if is_whole:
        return tensors
    return {
        name.replace("language_model.model.blocks.", "model.layers.").removeprefix(
            "language_model."
        ): tensor
        for name, tensor in tensors.items()
    }
