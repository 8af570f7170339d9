"""`explain`: what will run, and why."""

from collections.abc import Callable

import torch

from moekit.backends.selector import choose
from moekit.caching.experts import CachedExperts
from moekit.errors import MoEError, require_instance
from moekit.experts import Experts, backend_of, held_description
from moekit.formats.weights import format_name
from moekit.layer import MoE

# A host integration adds a function that gives the lines for a module of the host's that it runs.
HOST_REPORTS: set[Callable[[torch.nn.Module], list[str] | None]] = set()


def explain(layer_or_model: torch.nn.Module) -> str:
    """The backend that each MoE layer uses, why the others declined, and its weights' memory.

    The text is for people, and may change between releases.
    """
    require_instance("explain's argument", layer_or_model, torch.nn.Module)
    modules = dict(layer_or_model.named_modules())
    layers = [one for one in modules.values() if isinstance(one, MoE)]
    top_k = {id(part): layer.router.top_k for layer in layers for part in layer.modules()}
    spreads = {
        id(layer.experts): layer.spread.describe(layer.experts)
        for layer in layers
        if layer.spread is not None
    }
    alike: dict[str, list[str]] = {}
    for name, module in modules.items():
        if isinstance(module, Experts):
            lines = [*report(module, top_k.get(id(module), 1)), *spreads.get(id(module), ())]
        else:
            lines = [line for ask in HOST_REPORTS for line in ask(module) or ()]
        if lines:
            alike.setdefault("\n  ".join(lines), []).append(name or "experts")
    if not alike:
        raise MoEError(f"this {type(layer_or_model).__name__} has no moekit layer; patch it first")
    return "\n\n".join(
        f"{names[0]}{f' and {len(names) - 1} like it' if names[1:] else ''}: {text}"
        for text, names in alike.items()
    )


def report(experts: Experts, top_k: int) -> list[str]:
    layer = held_description(experts)
    formats = " and ".join(dict.fromkeys(map(format_name, (layer.up, layer.down))))
    formats += "" if layer.repacked is None else ", in the backend's own layout"
    size = sum(tensor.nbytes for tensor in experts.buffers())
    lines = [
        f"{layer.local_experts} {'gated' if layer.gate is not None else 'non-gated'} "
        f"{layer.activation.kind} experts, hidden {layer.hidden_size}, "
        f"intermediate {layer.intermediate_size}",
        f"weights: {formats}, {size / 2**20:.1f} MiB of memory on {layer.device}",
    ]
    if other := getattr(experts, "_instead_of_backend", None):
        return [*lines, f"backend: none; {other}"]
    if isinstance(experts, CachedExperts):
        layer = backend_of(experts).description
    choice = choose(layer, layer.device)
    # The one that has run knows which kernels did not build.
    backend = choice.backend(layer) if layer.device.type == "meta" else backend_of(experts)
    return [
        *lines,
        f"backend: {choice.backend.name}",
        *(f"  {line}" for line in backend.describe(top_k)),
        *(f"{name} declined: {reason}" for name, reason in choice.declined.items()),
    ]
