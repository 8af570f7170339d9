"""Writing a checkpoint whose routed experts are quantized."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moekit.checkpoints.companions import sort_companions
from moekit.checkpoints.dense import dense_tensors, unpacked_module
from moekit.checkpoints.dialects import compressed_tensors, mxfp4
from moekit.checkpoints.generic import find_experts
from moekit.checkpoints.hosts import skeleton
from moekit.checkpoints.layers import Model
from moekit.checkpoints.projections import find_projections
from moekit.checkpoints.readability import transformers_caveat, vllm_caveat
from moekit.checkpoints.routed import LoadPlan, build_experts, read_matrix
from moekit.checkpoints.source import INDEX_FILE, SINGLE_FILE
from moekit.checkpoints.staging import output_folder, staged
from moekit.checkpoints.surroundings import read_surroundings
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.options import Options
from moekit.progress import Progress

SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class Written:
    tensor_bytes: int
    left_out: list[str]  # the input's other copies of its weights


def write_quantized(
    model: Model,
    destination: Path,
    format: Format,
    *,
    device: torch.device,
    overwrite: bool = False,
    fp8_activations: bool = False,
    progress: Progress | None = None,
) -> Written:
    """`destination` gets a whole checkpoint or nothing.

    Quantized weights outside the routed experts are unpacked.
    """
    architecture, tensors = model.architecture, model.tensors
    _require_whole_groups(model, format)
    destination = output_folder(destination)
    files = tensors.location.list_files(skip=destination)
    kept, left_out = sort_companions(tensors, files)
    inputs = [tensors.folder / file for file in ("config.json", *tensors.files, *kept)]
    with staged(destination, inputs, overwrite) as folder:
        tensors.check_shards(spare=True)
        for file in kept:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tensors.location.fetch(file), folder / file)
        dtype = model.dtype(architecture.moe_layers[0])
        formats: dict[str, Format | None] = dict.fromkeys(architecture.layout.projections, format)
        plan = LoadPlan(formats, dtype, Options(), static=False)
        shards = _Shards(folder)
        others = [name for name in tensors if not architecture.locate(name)]
        for name, tensor in dense_tensors(model, others, dtype):
            shards.add(name, tensor)
        for done, (index, path) in enumerate(_expert_paths(model).items(), 1):
            tensors.release()
            for name, tensor in _block_tensors(model, index, path, plan, device):
                shards.add(name, tensor)
            if progress is not None:
                progress(done, len(architecture.moe_layers))
        shards.finish()
        # Last, so that what a killed process leaves behind cannot be loaded.
        _write_json(folder / "config.json", _config(model, format, fp8_activations))
    return Written(shards.total_bytes, left_out)


def caveats(model: Model, format: Format, *, fp8_activations: bool) -> list[str]:
    """What keeps other programs from reading what `write_quantized` writes."""
    if _is_published_layout(model, format):
        return ["transformers needs its MXFP4 kernels for it, or Mxfp4Config(dequantize=True)"]
    layout = model.architecture.layout
    experts = [
        f"{layout.names(f'{path}.0', name)[0]}.weight"
        for path in _expert_paths(model).values()
        for name in layout.projections
    ]
    others = [name for name in model.tensors if ".experts." not in name]
    found = (
        transformers_caveat(model.tensors.config, format, experts, others),
        vllm_caveat(model.architecture.family, format, fp8_activations),
    )
    return [caveat for caveat in found if caveat]


def _is_published_layout(model: Model, format: Format | None) -> bool:
    """Other programs read gpt-oss's packed experts only as its publisher stores them."""
    return model.architecture.family == "gpt-oss" and format == Format("mxfp4")


def _expert_paths(model: Model) -> dict[int, str]:
    """The module that is to hold each layer's experts: the input's, or else transformers'."""
    architecture = model.architecture
    paths = {index: f"{model.block(index).prefix}experts" for index in architecture.moe_layers}
    names = (architecture.layout.names(f"{path}.0", "down")[0] for path in paths.values())
    if all(architecture.locate(f"{name}.weight") for name in names):
        return paths
    return find_experts(skeleton(model.tensors.config))


def _block_tensors(
    model: Model, index: int, path: str, plan: LoadPlan, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    block, architecture = model.block(index), model.architecture
    projections = find_projections(block, architecture, model.dialect)
    read_surroundings(block, architecture, model.dialect, index, plan.dtype)
    block.require_all_used()
    routed = {stored.name for one in projections.values() for stored, _ in one.modules}
    for stored in block.stored.values():
        if stored.name not in routed:
            yield from unpacked_module(model, stored, plan.dtype)
    if _is_published_layout(model, plan.formats["up"]):
        state = build_experts(projections, architecture, plan, device).state_dict()
        for name, tensor in mxfp4.write_experts(state).items():
            yield f"{path}.{name}", tensor
        return
    for name, projection in projections.items():
        bias = projection.bias() if architecture.layout.biases else None
        for expert in range(architecture.num_experts):
            weight = read_matrix(projection, name, expert, plan, device)
            assert isinstance(weight, QuantizedWeight)
            parts = compressed_tensors.write_parts(weight)
            module = architecture.layout.names(f"{path}.{expert}", name)[0]
            for part, tensor in (parts if bias is None else parts | {"bias": bias[expert]}).items():
                yield f"{module}.{part}", tensor


def _config(model: Model, format: Format, fp8_activations: bool) -> dict[str, Any]:
    dropped = ("quantization_config", "compression_config", "expert_dtype", "transformers_weights")
    values = model.tensors.config.without(*dropped)
    if _is_published_layout(model, format):
        return {**values, "quantization_config": mxfp4.write_settings()}
    layers = "|".join(map(str, model.architecture.moe_layers))
    # Hosts rename blocks and projections, so the target names neither.
    targets = [rf"re:.*\.({layers})\.(\w+\.)*experts\.\d+\.\w+$"]
    ignore = ["lm_head", r"re:(.*\.)?mtp\."]
    settings = compressed_tensors.write_settings(
        format, targets, ignore, fp8_activations=fp8_activations
    )
    return {**values, "quantization_config": settings}


def _require_whole_groups(model: Model, format: Format) -> None:
    """moekit runs a short last group, but compressed-tensors cannot describe one."""
    height, width = format.group
    # INT8 by channel is packed four to a word.
    unit = width or 4 * (format.element == "int8") if height == 1 else None
    for size in model.architecture.shape("up"):
        if unit and size % unit:
            raise MoEError(
                f"the experts have a size of {size}; expected a multiple of {unit}, "
                f"which compressed-tensors needs for {format}"
            )


class _Shards:
    """Collects tensors, and writes a file whenever it has enough."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pending: dict[str, torch.Tensor] = {}
        self.written: list[list[str]] = []
        self.pending_bytes = self.total_bytes = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self.pending and self.pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self.pending[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.pending_bytes += tensor.nbytes
        self.total_bytes += tensor.nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self.written)
        files: dict[str, str] = {}
        for number, names in enumerate(self.written):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self.folder / f"{number}.part").rename(self.folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": files}
            _write_json(self.folder / INDEX_FILE, index)

    def _flush(self) -> None:
        path = self.folder / f"{len(self.written)}.part"
        try:
            save_file(self.pending, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise MoEError(f"cannot write {path}: {error}") from None
        # safetensors makes its files private to their owner, whatever the umask.
        path.chmod(self.folder.stat().st_mode & 0o666)
        self.written.append(list(self.pending))
        self.pending, self.pending_bytes = {}, 0


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
