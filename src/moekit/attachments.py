"""Hooks, wrappers and overrides on a child module. Fusing the child would bypass them."""

import torch
from torch.nn.modules import module as _torch_module

# The dictionaries in which torch keeps a module's forward hooks.
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def is_plain(module: object, kind: type[torch.nn.Module]) -> bool:
    """Whether calling `module` runs `kind.forward` and nothing else."""
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or _torch_module._global_forward_hooks
        or _torch_module._global_forward_pre_hooks
    )


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """All that run before or after `module`, those of every module included."""
    return [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *_torch_module._global_forward_hooks.values(),
        *_torch_module._global_forward_pre_hooks.values(),
    ]


def overrides(module: object, kind: type[torch.nn.Module], method: str) -> bool:
    """Whether a subclass, a wrapper or the instance itself has replaced `kind`'s `method`."""
    return method in module.__dict__ or getattr(type(module), method, None) is not getattr(
        kind, method
    )


def share_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """From now on both have the same forward hooks, and a hook's handle removes it from both."""
    for name in _HOOKS:
        target.__dict__[name] = source.__dict__[name]
