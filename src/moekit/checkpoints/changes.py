"""What a user has changed in a live MoE block, and a fused layer would lose."""

import copy
import inspect
from collections.abc import Collection
from typing import Any

import torch

from moekit.checkpoints.generic import is_experts


def pristine(model: Any) -> torch.nn.Module:
    """The model as its config describes it, on the meta device."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def find_change(
    block: torch.nn.Module, fresh: torch.nn.Module, kept: Collection[str]
) -> str | None:
    """The first difference from `fresh`, outside the children named in `kept`."""
    live, expected = (
        {
            name: module
            for name, module in one.named_modules()
            if name.partition(".")[0] not in kept or name in kept
        }
        for one in (block, fresh)
    )
    live.pop("experts.moekit", None)  # what `experts_implementation` has borrowed
    for name in sorted(live.keys() | expected.keys()):
        if name not in live or name not in expected:
            return f"its {name} was added or removed"
        if name not in kept and (change := _difference(live[name], expected[name])):
            return f"its {name} {change}" if name else f"it {change}"
    return None


def is_replaced(module: torch.nn.Module, method: str) -> bool:
    """Whether code from elsewhere has replaced or wrapped a method, on the module or its class."""
    # accelerate's forward only moves tensors between devices, and keeps the one that it replaced.
    is_hooked = method == "forward" and "_hf_hook" in vars(module)
    own = vars(module).get("_old_forward" if is_hooked else method)
    function = getattr(type(module), method)
    if own is not None and getattr(own, "__func__", None) is not function:
        return True
    homes = {kind.__module__ for kind in type(module).__mro__}
    while function is not None:
        # `functools.wraps` copies a function's `__module__`, but not its globals.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home not in homes and not home.startswith(("transformers.", "torch.")):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _methods(module: torch.nn.Module) -> list[str]:
    """Those that a forward pass may run: all that its class adds to `Module`'s."""
    methods = inspect.getmembers_static(type(module), inspect.isfunction)
    return ["forward", *(name for name, _ in methods if not hasattr(torch.nn.Module, name))]


def _difference(module: torch.nn.Module, fresh: torch.nn.Module) -> str | None:
    if hasattr(module, "base_layer"):
        return "has an adapter; merge it with PEFT, or use load_model(adapter=...)"
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # transformers' own hooks record router logits, which the layer does too.
    if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
        return "has a hook"
    for method in _methods(module):
        if is_replaced(module, method):
            return f"has a {method} of its own"
    if type(module) is not type(fresh):
        is_quantized = type(module).__module__.startswith("transformers.integrations.")
        return None if is_quantized and is_experts(module) else f"is a {type(module).__name__}"
    for name, value in vars(fresh).items():
        if isinstance(value, int | float | str | None) and name[0] != "_" and name != "training":
            if (found := getattr(module, name, None)) != value:
                return f"has {name}={found!r}, where the config gives {value!r}"
    for name, tensor in (
        *fresh.named_parameters(recurse=False),
        *fresh.named_buffers(recurse=False),
    ):
        if getattr(getattr(module, name, None), "shape", None) != tensor.shape:
            return f"has a {name} of another shape than the config gives"
    return None
