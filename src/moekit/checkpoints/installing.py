"""Putting a layer into a transformers model, and guarding what the model can then not do."""

import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.conversions import without_wrappers
from moekit.checkpoints.generic import HostedExperts
from moekit.errors import MoEError
from moekit.layer import MoE


class HostedBlock(torch.nn.Module):
    """A layer, for a family whose decoder does not call its block as `block(x)`."""

    def __init__(self, layer: MoE, call: str) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> Any:
        if self.call == "token ids":
            return self.layer(x, token_ids=input_ids)
        if self.call == "with weights":
            output, routing = self.layer(x, return_routing=True)
            return output, routing.weights
        assert self.layer.to_logits is not None
        rows = x.reshape(-1, x.shape[-1])
        logits = self.layer.to_logits(rows)
        return self.layer(rows, logits=logits), logits


class DroppedAdapterCheck:
    """A forward pre-hook that refuses to run with an adapter that PEFT found no place for.

    PEFT only warns of it, and offers no hook for the moment at which it is added.
    """

    def __init__(self, model: torch.nn.Module, accepted: frozenset[str]) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory
        self._accepted = accepted

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model()
        return type(self), (torch.nn.Identity() if model is None else model, self._accepted)

    def __call__(self, *arguments: object) -> None:
        if torch.compiler.is_compiling() or (model := self._model()) is None:
            return
        for adapter, config in vars(model).get("peft_config", {}).items():
            if adapter in self._accepted:
                continue
            for target in _lost_targets(model, adapter, config):
                raise MoEError(
                    f"PEFT dropped adapter {adapter!r} from {target}, which moekit's layers "
                    "do not have; use load_model(adapter=...), or add it and then patch"
                )
            self._accepted |= {adapter}


def _lost_targets(model: torch.nn.Module, adapter: str, config: Any) -> Iterator[str]:
    from peft.tuners.tuners_utils import check_target_module_exists

    wrapped = [
        f".{without_wrappers(path)}.{module.parameter_name}"
        for path, module in model.named_modules()
        if hasattr(module, "parameter_name") and adapter in module.lora_A
    ]
    for target in getattr(config, "target_parameters", None) or ():
        if not any(name.endswith(f".{target}") for name in wrapped):
            yield target
    if not getattr(config, "target_modules", None):
        return
    for path, module in model.named_modules():
        for name in vars(module).get("_former_linears", ()):
            if check_target_module_exists(config, f"{path}.{name}"):
                yield f"{path}.{name}"


def leave_gap(model: torch.nn.Module, path: str) -> None:
    """Take a block out of a model that is being built, for `install` to fill its place."""
    gap = torch.nn.Identity()
    vars(gap)["_former_linears"] = _linears(model.get_submodule(path))
    model.set_submodule(path, gap)


def _linears(block: torch.nn.Module) -> list[str]:
    """The modules that an adapter could name, and that a fused layer holds under other names."""
    found = (name for name, one in block.named_modules() if isinstance(one, torch.nn.Linear))
    return vars(block).get("_former_linears", list(found))


def find_blocks(model: torch.nn.Module, architecture: Architecture) -> dict[int, str]:
    """Each MoE layer's block, by its path in the model."""
    paths = {}
    for path, module in model.named_modules():
        number = path.rpartition(".")[0].rpartition(".")[2]
        if hasattr(module, "experts") and number.isdigit():
            paths[int(number)] = path
    if tuple(paths) != architecture.moe_layers:
        raise MoEError(
            f"the model has MoE blocks in layers {list(paths)}; "
            f"expected them in {list(architecture.moe_layers)}, from its config"
        )
    return paths


def install(model: torch.nn.Module, path: str, layer: MoE, architecture: Architecture) -> None:
    """`path` is the block's, or the experts module's where the host keeps its router."""
    call = architecture.layout.call
    module: torch.nn.Module
    if call is None:
        module = HostedExperts(layer, model.get_submodule(path))
    else:
        module = layer if call == "rows" else HostedBlock(layer, call)
        vars(module)["_former_linears"] = _linears(model.get_submodule(path))
        if layer.router.table is None:
            layer.register_forward_pre_hook(_report_router_logits)
    module.register_state_dict_pre_hook(_refuse_inside_save)
    model.set_submodule(path, module.train(model.training))


def guard(model: torch.nn.Module, first_path: str) -> None:
    """Protect each transformers model that holds the installed layer at `first_path`."""
    from transformers import PreTrainedModel

    parts = first_path.split(".")
    holders = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    for holder in holders:
        if isinstance(holder, PreTrainedModel):
            vars(holder)["save_pretrained"] = _refuse_to_save
            applied = frozenset(vars(holder).get("peft_config", ()))
            holders[-1].register_forward_pre_hook(DroppedAdapterCheck(holder, applied))


def _report_router_logits(layer: Any, arguments: tuple[torch.Tensor, ...]) -> None:
    """transformers finds router logits by the router's class, which is now gone.

    A hook on `to_logits` would stop the backend from fusing it, so they are computed again.
    """
    from transformers.utils import output_capturing

    collected = output_capturing._active_collector.get()
    if collected is not None and "router_logits" in collected:
        collected["router_logits"].append(layer.to_logits(arguments[0].flatten(0, -2)))


def _refuse_inside_save(*arguments: object) -> None:
    """For a model around the patched one, which `guard` cannot reach."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_globals.get("__name__"), frame.f_code.co_name
        if caller == ("transformers.modeling_utils", "save_pretrained"):
            _refuse_to_save()


def _refuse_to_save(*arguments: object, **keywords: object) -> NoReturn:
    raise MoEError(
        "save_pretrained would write moekit's tensor names, which nothing loads; "
        "save the model before patching it, or use `moekit quantize`"
    )
