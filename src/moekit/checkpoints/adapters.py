"""Reading a LoRA adapter that PEFT saved. Each of its tensors is applied or refused."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moekit.checkpoints.architecture import Architecture, Stacking
from moekit.checkpoints.config import JsonConfig, read_config
from moekit.checkpoints.conversions import Conversions, ExpertNames, without_wrappers
from moekit.checkpoints.dialects.names import Expressions
from moekit.checkpoints.hub import locate
from moekit.checkpoints.lora import Factors, unstack_factors
from moekit.checkpoints.refresh import Refresh
from moekit.checkpoints.source import ADAPTER_CONFIG, Source, open_safetensors
from moekit.errors import FLOAT_DTYPES, MoEError, require_shape, require_tensor
from moekit.layer import MoE
from moekit.quantized_linear import QuantizedLinear

_WEIGHTS_FILE = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(?:\.weight)?")
# Variants of LoRA that compute something else, or that change the base weights as they load.
_VARIANTS = re.compile(r"use_(?!rslora)|(?!eva_|runtime_).*_config$|alora_|layer_replication")
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass
class LoraAdapter:
    """What an adapter changes: experts by layer and projection, and the host's tensors by name."""

    experts: dict[int, dict[str, Factors]] = field(default_factory=lambda: defaultdict(dict))
    factors: dict[str, Factors] = field(default_factory=dict)
    replacements: dict[str, torch.Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def merge_dense(self, host: Any, layers: Mapping[int, MoE], architecture: Architecture) -> None:
        """Apply all but `experts` to a loaded model."""
        for name in self.replacements | self.factors:
            change = self.replacements.get(name)
            if name in self.factors:
                a, b = self.factors[name]
                change = b @ a if change is None else torch.addmm(change.float(), b, a)
            assert change is not None
            owner, changes = host, {name: change}
            if (place := architecture.locate(name)) is not None:
                owner = layers[place[0]]
                refresh = owner._from_checkpoint
                assert isinstance(refresh, Refresh)
                changes = dataclasses.replace(refresh, has_merged_adapter=False)(changes)
                owner._from_checkpoint = dataclasses.replace(refresh, has_merged_adapter=True)
            for entry, tensor in changes.items():
                _change(owner, entry, tensor, host.dtype, add=name not in self.replacements)
            vars(host)["_moekit_merged_adapter"] = True


def _change(
    owner: torch.nn.Module, name: str, tensor: torch.Tensor, dtype: torch.dtype, *, add: bool
) -> None:
    """By a new tensor, since the old one may be tied to another that the adapter leaves alone."""
    path, _, leaf = name.rpartition(".")
    module = owner.get_submodule(path)
    if isinstance(module, QuantizedLinear) and leaf == "weight":
        module.unpack(dtype)
    old = getattr(module, leaf)
    new = (tensor.to(old.device) + (old if add else 0)).to(old.dtype)
    is_parameter = isinstance(old, torch.nn.Parameter)
    setattr(module, leaf, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new)


def read_adapter(
    source: Source, host: Any, paths: Mapping[int, str], architecture: Architecture
) -> LoraAdapter:
    """`host` is the whole model on the meta device, and `paths` are its experts modules'."""
    config, tensors = _read_files(source)
    conversions, state = Conversions(host), host.state_dict()
    names = ExpertNames(conversions, paths, dict.fromkeys(paths, Stacking(False, False)))
    modules = {f"{path}.down_proj": index for index, path in paths.items()}
    adapter = LoraAdapter()
    separate: dict[tuple[int, str], dict[int, Factors]] = defaultdict(dict)

    def host_name(name: str, shape: tuple[int, ...]) -> str:
        found = conversions.destination(name)
        if found is None or found.converter is not None or names.locate(name):
            raise MoEError(
                f"the adapter changes {name}, which moekit cannot find in this "
                f"{type(host).__name__}; it would be dropped"
            )
        require_shape(f"the adapter's change to {name}", shape, tuple(state[found.name].shape))
        return found.name

    pairs, whole = _pair_up(tensors)
    for name, tensor in whole.items():
        adapter.replacements[host_name(without_wrappers(name), tensor.shape)] = tensor
    for wrapper, (a, b) in pairs.items():
        # PEFT nests one wrapper for each parameter of a module, the first innermost.
        module, depth = without_wrappers(wrapper), wrapper.count(".base_layer")
        if (down := conversions.destination(f"{module}.down_proj")) and down.name in modules:
            experts = host.get_submodule(paths[index := modules[down.name]])
            parameter = _wrapped_parameter(config, module, experts, depth)
            scale = _scale(config, f"{module}.{parameter}", len(a) // architecture.num_experts)
            stacked = Factors(a, b * scale)
            adapter.experts[index] |= unstack_factors(
                parameter, stacked, experts, architecture.layout
            )
        elif place := names.locate(f"{module}.weight"):
            _, expert, projection, _ = place[1].split(".")
            factors = Factors(a, b * _scale(config, module, len(a)))
            separate[place[0], projection.removesuffix("_proj")][int(expert)] = factors
        else:
            name = host_name(f"{module}.weight", (len(b), a.shape[1]))
            key = f"{module}.weight" if _is_target(config, f"{module}.weight") else module
            adapter.factors[name] = Factors(a, b * _scale(config, key, len(a)))
    for (index, projection), each in separate.items():
        adapter.experts[index][projection] = _stack(each, architecture, projection)
    return adapter


def _read_files(source: Source) -> tuple[JsonConfig, dict[str, torch.Tensor]]:
    location = locate(source)
    config = read_config(location.folder / ADAPTER_CONFIG)
    if config.text("peft_type") != "LORA":
        raise config.refusal("peft_type", "'LORA'")
    for key, value in config.values.items():
        if value and _VARIANTS.match(key):
            raise config.refusal(key, "plain LoRA; merge this adapter with PEFT")
    if str(config.get("init_lora_weights")).startswith(_BASE_CHANGING_STARTS):
        raise config.refusal("init_lora_weights", "a start that leaves the base weights alone")
    path = location.folder / _WEIGHTS_FILE
    if location.repository is not None:
        path = location.fetch(_WEIGHTS_FILE)
    file = open_safetensors(path)
    tensors = {name: file.get_tensor(name) for name in file.keys()}
    if not tensors:
        raise MoEError(f"{path} holds no tensors; expected an adapter's")
    return config, {name.removeprefix("base_model.model."): one for name, one in tensors.items()}


def _pair_up(
    tensors: dict[str, torch.Tensor],
) -> tuple[dict[str, Factors], dict[str, torch.Tensor]]:
    """Each wrapped module's unscaled factors, and the tensors that were saved whole."""
    sides: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    whole = {}
    for name, tensor in tensors.items():
        if (match := _FACTOR.fullmatch(name)) is None:
            whole[name] = tensor
            continue
        require_tensor(f"the adapter's {name}", tensor, FLOAT_DTYPES, ("rows", "columns"))
        if not tensor.isfinite().all():
            raise MoEError(f"the adapter's {name} holds NaN or infinity; expected finite values")
        if match["embedding"]:  # whose weight is [in, out]
            sides[match["module"]]["A" if match["side"] == "B" else "B"] = tensor.float().T
        else:
            sides[match["module"]][match["side"]] = tensor.float()
    for module, pair in sides.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1] or not len(pair["A"]):
            raise MoEError(f"the adapter's {module} needs a lora_A and a lora_B of one rank")
    return {module: Factors(pair["A"], pair["B"]) for module, pair in sides.items()}, whole


def _is_target(config: JsonConfig, parameter: str) -> bool:
    targets = config.sequence("target_parameters", str)
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def _wrapped_parameter(config: JsonConfig, path: str, module: torch.nn.Module, depth: int) -> str:
    own = [name for name, _ in module.named_parameters(recurse=False)]
    wrapped = [name for name in own if _is_target(config, f"{path}.{name}")]
    if depth >= len(wrapped) or not wrapped[-1 - depth].endswith("_proj"):
        raise config.refusal("target_parameters", f"the weights of {path} that the adapter changes")
    return wrapped[-1 - depth]


def _scale(config: JsonConfig, name: str, rank: int) -> float:
    patterns = config.section("alpha_pattern")
    expressions = {key: rf"(.*\.)?({key})$" for key in patterns.values}
    key = Expressions(config.origin, expressions).first(name)
    alpha = config.number("lora_alpha") if key is None else patterns.number(key)
    return alpha / max(rank, 1) ** (0.5 if config.flag("use_rslora", False) else 1)


def _stack(each: dict[int, Factors], architecture: Architecture, projection: str) -> Factors:
    """Zeros fill in for the experts that are not adapted, and up to the highest rank."""
    experts, (rows, columns) = architecture.num_experts, architecture.shape(projection)
    rank = max(len(a) for a, _ in each.values())
    stacked = Factors(torch.zeros(experts, rank, columns), torch.zeros(experts, rows, rank))
    for expert, (a, b) in each.items():
        if expert >= experts or (len(b), a.shape[1]) != (rows, columns):
            raise MoEError(
                f"the adapter changes a {len(b)} x {a.shape[1]} {projection} projection of expert "
                f"{expert}; the model has {experts} experts, of {rows} x {columns}"
            )
        stacked.a[expert, : len(a)], stacked.b[expert, :, : len(a)] = a, b
    return stacked
