"""`load_model`: transformers builds all but the MoE blocks, which never exist unpacked."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moekit.checkpoints.config import read_config
from moekit.checkpoints.dense import dense_tensors, is_language_model
from moekit.checkpoints.families import text_config
from moekit.checkpoints.layers import Device, Model, Request, as_device, weight_format
from moekit.checkpoints.patching import find_blocks, install
from moekit.checkpoints.source import Source
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.options import Options
from moekit.parallel.settings import Parallel

Progress = Callable[[int, int], None]  # (steps done, steps in all)


def load_model(
    source: Source,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
    gpu_experts: int | Sequence[int] | None = None,
) -> Any:
    """A transformers causal language model with moekit's layers. See `load_layer`.

    Quantized weights outside the routed experts are dequantized. Of a multimodal checkpoint, only
    the language model is loaded.
    """
    place, format = as_device(device), weight_format(quantize)
    model = Model(source)
    dtype = model.dtype(model.architecture.moe_layers[0]) if dtype is None else dtype
    request = Request(
        device=place,
        dtype=dtype,
        quantize=format,
        options=options,
        parallel=parallel,
        gpu_experts=gpu_experts,
    )
    return build_model(model, request)


def build_model(model: Model, request: Request, progress: Progress | None = None) -> Any:
    config = host_config(model)
    model.tensors.check_shards()
    host, paths = _without_blocks(model, config, request.dtype)
    host.to(request.device)
    for done, (index, path) in enumerate(paths.items(), 1):
        install(host, path, model.layer(index, request), model.architecture)
        if progress is not None:
            progress(done, len(paths))
    host.name_or_path = host.config.name_or_path = model.tensors.name
    if (file := model.tensors.folder / "generation_config.json").exists():
        values = dict(read_config(file).values)
        try:
            settings = type(host.generation_config).from_dict(values)
        except (ValueError, TypeError) as error:
            raise MoEError(f"cannot use {file}: {one_line(error)}") from error
        host.generation_config = settings
    return host


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise MoEError("whole models need transformers: pip install transformers") from None
    return transformers


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def host_config(model: Model) -> Any:
    transformers, stored = import_transformers(), model.tensors.config
    # Without these, transformers neither unpacks the experts nor looks for the checkpoint's code.
    dropped = ("quantization_config", "compression_config", "auto_map")

    def with_floats(entry: dict[str, Any]) -> Any:
        """transformers writes infinity and NaN, which JSON lacks, as objects."""
        return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry

    try:
        values = json.loads(json.dumps(stored.without(*dropped)), object_hook=with_floats)
        config = transformers.AutoConfig.for_model(**values)
    except Exception as error:  # its validators raise several unrelated types
        raise MoEError(f"transformers refuses {stored.origin}: {one_line(error)}") from error
    config = config.get_text_config()
    # transformers knows fewer aliases, and would report its defaults in their place.
    for key in ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"):
        if hasattr(config, key):
            setattr(config, key, text_config(stored).integer(key))
    return config


def _without_blocks(model: Model, config: Any, dtype: torch.dtype) -> tuple[Any, dict[int, str]]:
    """The model with gaps for its MoE blocks, and the path of each."""
    usual = import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    paths: dict[int, str] = {}

    def build(self: Any, config: Any) -> None:
        # from_pretrained builds on the meta device, so the blocks dropped here took no memory.
        try:
            usual.__init__(self, config)
        except (KeyError, TypeError, ValueError) as error:  # a value that its validators let by
            raise MoEError(
                f"transformers cannot build the model of {model.tensors.config.origin}: "
                f"{type(error).__name__}: {one_line(error)}"
            ) from error
        paths.update(find_blocks(self, model.architecture))
        for path in paths.values():
            self.set_submodule(path, torch.nn.Identity())

    # transformers chooses tensor renamings and attention kernels by a class's name and module.
    gapped: Any = type(
        usual.__name__, (usual,), {"__init__": build, "__module__": usual.__module__}
    )
    names = [name for name in model.other_names if is_language_model(model, name)]
    tensors = dict(dense_tensors(model, names, dtype))
    model.tensors.release()
    host, report = gapped.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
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
