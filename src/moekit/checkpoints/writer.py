"""Writing a compressed-tensors checkpoint whose routed experts are quantized."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moekit.checkpoints.dense import dense_tensors, unpacked_module
from moekit.checkpoints.dialects import SIDE_FILES
from moekit.checkpoints.dialects.compressed_tensors import write_parts, write_settings
from moekit.checkpoints.hub import small_files
from moekit.checkpoints.layers import Model
from moekit.checkpoints.models import Progress
from moekit.checkpoints.projections import find_projections
from moekit.checkpoints.routed import LoadPlan, read_matrix
from moekit.checkpoints.source import INDEX_FILE, SINGLE_FILE
from moekit.checkpoints.surroundings import read_surroundings
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedWeight
from moekit.options import Options

SHARD_BYTES = 1 << 30


def write_quantized(
    model: Model,
    destination: Path,
    format: Format,
    *,
    device: torch.device,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> int:
    """Returns the tensors' bytes. `destination` appears whole or not at all.

    Quantized weights outside the routed experts are unpacked.
    """
    architecture = model.architecture
    _require_whole_groups(model, format)
    destination = destination.expanduser().resolve()
    _require_free(destination, model.tensors.folder.resolve(), overwrite)
    model.tensors.check_shards()
    dtype = model.dtype(architecture.moe_layers[0])
    plan = LoadPlan(dict.fromkeys(architecture.layout.projections, format), dtype, Options(), False)
    total = len(architecture.moe_layers) * len(plan.formats) * architecture.num_experts
    done = 0
    with _staged(destination, model.tensors.folder.resolve(), overwrite) as folder:
        shards = _Shards(folder)
        for name, tensor in dense_tensors(model, model.other_names, dtype):
            shards.add(name, tensor)
        for index in architecture.moe_layers:
            model.tensors.release()
            for tensors, is_expert in _block_tensors(model, index, plan, device):
                for name, tensor in tensors.items():
                    shards.add(name, tensor)
                done += is_expert
                if progress is not None:
                    progress(done, total)
        shards.finish()
        _copy_small_files(model.tensors.folder, folder)
        # Last, so that what a killed process leaves behind cannot be loaded.
        _write_json(folder / "config.json", _config(model, format))
    return shards.total_bytes


def _block_tensors(
    model: Model, index: int, plan: LoadPlan, device: torch.device
) -> Iterator[tuple[dict[str, torch.Tensor], bool]]:
    block, architecture = model.block(index), model.architecture
    layout = architecture.layout
    projections = find_projections(block, architecture, model.dialect)
    read_surroundings(block, architecture, model.dialect, index, plan.dtype)
    block.require_all_used()
    routed = {stored.name for one in projections.values() for stored, _ in one.modules}
    for stored in block.stored.values():
        if stored.name not in routed:
            yield dict(unpacked_module(model, stored, plan.dtype)), False
    for name, projection in projections.items():
        bias = projection.bias() if layout.biases else None
        for expert in range(architecture.num_experts):
            weight = read_matrix(projection, name, expert, plan, device)
            assert isinstance(weight, QuantizedWeight)
            parts = write_parts(weight) | ({} if bias is None else {"bias": bias[expert]})
            module = layout.names(f"{block.prefix}experts.{expert}", name)[0]
            yield {f"{module}.{part}": tensor for part, tensor in parts.items()}, True


def _config(model: Model, format: Format) -> dict[str, Any]:
    layers = "|".join(map(str, model.architecture.moe_layers))
    # Hosts rename blocks and projections, so the target names neither.
    targets = [rf"re:(.*\.)?layers\.({layers})\.\w+\.experts\.\d+\.\w+$"]
    ignore = ["lm_head", r"re:(.*\.)?mtp\."]
    dropped = ("quantization_config", "compression_config", "expert_dtype")
    values = model.tensors.config.without(*dropped)
    return {**values, "quantization_config": write_settings(format, targets, ignore)}


def _require_whole_groups(model: Model, format: Format) -> None:
    """moekit runs a short last group, but compressed-tensors cannot describe one."""
    height, width = format.group
    unit = 4 if format.element == "int8" else width if height == 1 else None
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


def _require_free(destination: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(destination):
        raise MoEError(f"{destination} holds the model being read; expected another folder")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not overwrite:
        raise MoEError(f"{destination} already exists; choose another folder, or pass --overwrite")
    if not (destination / "config.json").is_file() or not any(destination.glob("*.safetensors")):
        raise MoEError(f"{destination} is not a checkpoint folder, so it will not be replaced")


@contextmanager
def _staged(destination: Path, source: Path, overwrite: bool) -> Iterator[Path]:
    """A folder beside `destination`, which takes its place if nothing goes wrong."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        _require_free(destination, source, overwrite)  # again, since hours may have passed
        if destination.exists():
            destination.rename(old)
        new.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(scratch, ignore_errors=True)


def _copy_small_files(source: Path, destination: Path) -> None:
    for path in small_files(source):
        is_replaced = path.name in ("config.json", *SIDE_FILES) or path.name.endswith(".index.json")
        if not is_replaced:
            shutil.copyfile(path, destination / path.name)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
