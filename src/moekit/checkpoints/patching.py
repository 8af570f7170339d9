"""`patch`: moekit's layers in place of a transformers model's MoE blocks, or of their experts."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch

from moekit.backends.selector import choose
from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.changes import find_change, is_replaced, pristine
from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.conversions import without_wrappers
from moekit.checkpoints.dialects import find_dialect
from moekit.checkpoints.families import describe, find_family
from moekit.checkpoints.generic import (
    by_layer,
    describe_modules,
    expert_weights,
    is_experts,
    no_experts,
)
from moekit.checkpoints.hosts import building, import_transformers
from moekit.checkpoints.installing import find_blocks, guard, install
from moekit.checkpoints.layers import Request, build_layer, weight_format
from moekit.checkpoints.lora import Factors, unstack_factors
from moekit.checkpoints.stored import Modules
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.experts import held_description
from moekit.formats.format import Format
from moekit.layer import MoE
from moekit.options import Options
from moekit.parallel.settings import Parallel
from moekit.shared import declare_shared_expert

Host = TypeVar("Host", bound=torch.nn.Module)


@dataclass(frozen=True)
class _Site:
    """A module to replace: a whole block, or only its experts, inside any of PEFT's wrappers."""

    index: int
    path: str
    architecture: Architecture
    wrappers: list[Any] = field(default_factory=list)


def patch(
    model: Host,
    *,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
) -> Host:
    """Swap a transformers model's MoE blocks for moekit's layers, in place, and return it.

    A block keeps its own router and shared expert if its family has no row, or if it has been
    changed. The layers borrow the model's expert weights, or with `quantize`, `parallel` or a LoRA
    adapter replace them. A model that is refused is left as it was.
    """
    host, format = transformers_model(model), weight_format(quantize)
    if any(isinstance(module, MoE) for module in model.modules()):
        raise MoEError("model already has moekit's layers; expected one that is not patched")
    config = JsonConfig("the model's config", host.config.to_dict())
    sites = _find_sites(host, config)
    request = Request(
        device=torch.device("meta"),
        dtype=torch.float32,
        quantize=format,
        options=options,
        parallel=parallel,
    )
    # Every site is tried first, without copies. Then each is freed as soon as it is replaced.
    for site in sites:
        _build(host, config, site, request, rehearsal=True)
    for site in sites:
        install(host, site.path, _build(host, config, site, request), site.architecture)
        for wrapper in site.wrappers:
            # PEFT then calls the experts directly, and unmerges before any change of adapter.
            wrapper.merged_adapters += _unmerged_adapters(wrapper)
            wrapper.unmerge = _refuse_to_unmerge
    guard(host, sites[0].path)
    return model


def transformers_model(model: object) -> Any:
    """`model`, or the one inside a wrapper such as PEFT's."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    for module in modules:
        if isinstance(module, import_transformers().PreTrainedModel):
            return module
    raise MoEError(f"model is a {type(model).__name__}; expected a transformers model")


def _with_constants(config: JsonConfig, fresh: torch.nn.Module) -> JsonConfig:
    """Some releases of transformers fix gpt-oss's constants in code, whatever its config says."""
    for module in fresh.modules():
        if type(module).__name__ == "GptOssExperts":
            constants = {"swiglu_limit": module.limit, "swiglu_alpha": module.alpha}
            return JsonConfig(config.origin, {**config.values, **constants})
    return config


def _find_sites(host: Any, config: JsonConfig) -> list[_Site]:
    fused, reasons = _find_fusable(host, config)
    inside = {id(one) for site in fused for one in host.get_submodule(site.path).modules()}
    modules = {
        path: module
        for path, module in host.named_modules()
        if is_experts(module) and id(module) not in inside
    }
    for block, reason in reasons.items():
        if not any(map(is_experts, host.get_submodule(block).modules())):
            raise MoEError(f"moekit would have to replace all of {block}, but {reason}")
    if not fused and not modules:
        raise no_experts(host, config)
    for path, module in modules.items():
        if is_replaced(module, "forward"):
            raise MoEError(f"{path} has a forward of its own, which moekit's experts would drop")
    paths = by_layer(list(modules)) or dict(enumerate(modules))
    names = {index: without_wrappers(path) for index, path in paths.items()}
    by_index = {index: modules[path] for index, path in paths.items()}
    described = describe_modules(host, by_index, names) if modules else {}
    return fused + [
        _Site(index, path, described[index], _wrappers(host, path)) for index, path in paths.items()
    ]


def _find_fusable(host: Any, config: JsonConfig) -> tuple[list[_Site], dict[str, str]]:
    """The blocks that their family's row describes, and why it does not describe the others."""
    family = find_family(config)
    if family is None or family.layout.call is None:
        return [], {}
    try:
        with building(config):
            fresh = pristine(host)
        architecture = describe(family, _with_constants(config, fresh))
        for key, value in family.host_assumes.items():
            if architecture.rule[key] != value:
                raise MoEError(
                    f"transformers routes with {key}={value!r}, whatever the config says"
                )
        paths = find_blocks(host, architecture)
    except MoEError as error:
        if not any(map(is_experts, host.modules())):
            raise
        warnings.warn(f"the model keeps its own routers: {error}", stacklevel=4)
        return [], {}
    sites, reasons = [], {}
    for index, path in paths.items():
        block = host.get_submodule(path)
        kept = _kept_modules(block, architecture).values()
        reason = find_change(block, fresh.get_submodule(path), kept)
        if reason is None and is_experts(block.experts):
            dtype = block.experts.down_proj.dtype
            if dtype in FLOAT_DTYPES and dtype != _activation_dtype(host):
                reason = "its experts have a dtype of their own"
        if reason is None:
            sites.append(_Site(index, path, architecture))
            name = _kept_modules(block, architecture).get("shared")
            if name and not find_change(
                block.get_submodule(name), fresh.get_submodule(f"{path}.{name}"), ()
            ):
                activation = architecture.shared_activations.get(index, architecture.activation)
                declare_shared_expert(block.get_submodule(name), activation)
        else:
            reasons[path] = reason
    return sites, reasons


def _activation_dtype(host: Any) -> torch.dtype:
    return host.get_input_embeddings().weight.dtype


def _kept_modules(block: torch.nn.Module, architecture: Architecture) -> dict[str, str]:
    """The children that stay the host's, with any adapters and hooks, by their role in `MoE`."""
    layout, children = architecture.layout, dict(block.named_children())
    kept = {
        "shared": next((name for name in layout.shared if name in children), None),
        "shared_gate": layout.shared_gate,
    }
    if layout.latent and architecture.latent_size:
        kept["to_latent"], kept["from_latent"] = layout.latent
    return {role: name for role, name in kept.items() if name}


def _wrappers(host: torch.nn.Module, path: str) -> list[Any]:
    """PEFT's wrappers around the module at `path`: one for each adapted parameter."""
    found = []
    while path.endswith(".base_layer"):
        found.append(wrapper := host.get_submodule(path := path.removesuffix(".base_layer")))
        if not str(getattr(wrapper, "parameter_name", "")).endswith("_proj"):
            raise MoEError(f"{path} has an adapter that is not LoRA on its weights; merge it first")
    return found


def _unmerged_adapters(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _live_factors(site: _Site, module: torch.nn.Module) -> dict[str, Factors]:
    """Several active adapters add up, as one whose rank is the sum of theirs."""
    parts: dict[str, list[Factors]] = {}
    for wrapper in site.wrappers:
        for name in _unmerged_adapters(wrapper):
            a, b = (side[name].weight.detach().float() for side in (wrapper.lora_A, wrapper.lora_B))
            stacked, layout = Factors(a, b * wrapper.scaling[name]), site.architecture.layout
            for key, one in unstack_factors(
                wrapper.parameter_name, stacked, module, layout
            ).items():
                parts.setdefault(key, []).append(one)
    return {
        key: Factors(torch.cat([a for a, _ in each], 1), torch.cat([b for _, b in each], 2))
        for key, each in parts.items()
    }


def _refuse_to_unmerge() -> NoReturn:
    raise MoEError(
        "patch fixed the experts' adapter; to change or disable it, load the model again"
    )


def _build(
    host: Any, config: JsonConfig, site: _Site, request: Request, *, rehearsal: bool = False
) -> MoE:
    module, architecture = host.get_submodule(site.path), site.architecture
    prefix = without_wrappers(site.path) + "."
    if architecture.layout.call is None:
        hosted, prefix = {}, prefix.removesuffix("experts.")
        inside = {f"experts.{name}": one for name, one in expert_weights(module).items()}
    else:
        kept = _kept_modules(module, architecture)
        hosted = {role: module.get_submodule(name) for role, name in kept.items()}
        state = module.state_dict().items()
        inside = {name: one for name, one in state if name.partition(".")[0] not in kept.values()}
    tensors = {prefix + name: tensor for name, tensor in inside.items()}
    routed = (tensor for name, tensor in inside.items() if name.startswith("experts."))
    largest = max(routed, key=torch.Tensor.numel)
    is_packed = not largest.is_floating_point() or largest.element_size() == 1
    dtype = _activation_dtype(host) if is_packed else largest.dtype
    request = dataclasses.replace(request, device=largest.device, dtype=dtype)
    if rehearsal:
        _require_values(tensors, finite=request.quantize is not None)
    dialect, lora = find_dialect(config) if is_packed else None, _live_factors(site, module)

    def build(request: Request, lora: dict[str, Factors]) -> MoE:
        block = Modules(tensors, ((name, name.removeprefix(prefix)) for name in tensors), prefix)
        return build_layer(block, architecture, dialect, site.index, request, hosted, lora=lora)

    if not rehearsal:
        return build(request, lora)
    # The values are checked where they lie, and the result on the meta device.
    build(dataclasses.replace(request, quantize=None, parallel=None), {})
    tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
    outline = build(dataclasses.replace(request, device=torch.device("meta"), parallel=None), lora)
    _require_backend(outline, request.device)
    return outline


def _require_backend(layer: MoE, device: torch.device) -> None:
    description = held_description(layer.experts)
    try:
        choose(description, device)
    except MoEError:
        if device.type != "cpu" or not torch.cuda.is_available():
            raise
        choose(description, torch.device("cuda", torch.cuda.current_device()))  # it may yet move


def _require_values(tensors: dict[str, torch.Tensor], *, finite: bool) -> None:
    for name, tensor in tensors.items():
        if tensor.is_meta or type(tensor) is not torch.Tensor:
            found = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise MoEError(f"tensor {name} is {found}; expected a whole tensor, in memory")
        if finite and tensor.dtype in FLOAT_DTYPES and tensor.dim() == 3:
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise MoEError(f"tensor {name} holds NaN or infinity; expected finite values")
