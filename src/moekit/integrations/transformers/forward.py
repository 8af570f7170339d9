"""The function that transformers calls in place of an experts module's `forward`."""

import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from moekit.backends.interface import Backend, Description
from moekit.backends.tracing import TracedBackend
from moekit.checkpoints.gates import Gate, recognise
from moekit.checkpoints.generic import is_experts, usual_top_k
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.explanation import explain, report
from moekit.inference import without_backward
from moekit.integrations.borrowing import Loan
from moekit.integrations.transformers.weights import Tensors, arguments, scales_to_widen, tensors_of
from moekit.options import Options
from moekit.route_outputs import transform_and_sum
from moekit.routing import Routing, find_holes

logger = logging.getLogger("moekit")

# The experts, and each fp32 scale that they read with the module's own that it copies.
_Built = tuple[Experts, list[tuple[torch.Tensor, torch.Tensor]]]


class Borrower(Loan[_Built]):
    """What moekit knows of one module. `gate` is None if the module keeps its own forward."""

    def __init__(self, gate: Gate | None, reason: str = "") -> None:
        super().__init__()
        self.gate, self.reason = gate, reason


def experts_forward(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    *,
    options: Options,
) -> torch.Tensor:
    if (borrower := getattr(module, "moekit", None)) is None:
        torch.compiler.disable(_adopt, reason="moekit probes a gate in one eager call")(module)
        borrower = module.moekit
    gate = borrower.gate
    if gate is None:
        own = inspect.unwrap(type(module).forward)
        return own(module, hidden_states, top_k_index, top_k_weights)

    tensors = tensors_of(module)
    x, routing = hidden_states, Routing(top_k_index, top_k_weights)
    if (dtype := tensors["down"].dtype) != x.dtype and dtype.itemsize > 1:
        x = x.to(dtype)  # they differ under autocast
    normed = getattr(module, "has_post_expert_norm", False)
    run: Callable[[torch.Tensor, Routing], torch.Tensor]
    if torch.compiler.is_compiling():
        backend = _traced(module, tensors, gate, options)
        run = backend.routes if normed else backend.run
    else:
        experts = _borrowed(module, borrower, tensors, gate, options)
        run = experts.routes if normed else experts.forward
    output = without_backward(lambda: run(x, routing), x, top_k_weights, *tensors.values())
    if normed:
        holes, norm = find_holes(top_k_index, len(tensors["down"])), module._apply_post_expert_norm
        output = transform_and_sum(norm, output, top_k_index, top_k_weights, holes)
    # Decoding waits for the host, where even a cast that does nothing takes microseconds.
    return output if output.dtype == hidden_states.dtype else output.to(hidden_states.dtype)


def report_on(module: Any) -> list[str] | None:
    """`explain`'s lines for an experts module that moekit implements, even before a call."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if not is_experts(module):
        return None
    forward: Any = ALL_EXPERTS_FUNCTIONS.get(module.config._experts_implementation or "")
    if getattr(forward, "func", None) is not experts_forward:
        return None
    if not hasattr(module, "moekit"):
        _adopt(module)
    if (borrower := module.moekit).gate is None:
        return [
            f"{type(module).__name__}'s own forward, as moekit cannot run it: {borrower.reason}"
        ]
    experts = _borrowed(module, borrower, tensors_of(module), borrower.gate, **forward.keywords)
    return [*report(experts, usual_top_k(module)), "routed by the host"]


def _adopt(module: Any) -> None:
    try:
        tensors = tensors_of(module)
        down = arguments(module, tensors, interleaved=False)["down"]
        function = module._apply_gate if module.has_gate else module.act_fn
        with torch.no_grad():
            gate = recognise(function, down.shape[2], down.device, gated=module.has_gate)
        if gate.interleaved and "first_scale" in tensors:
            raise MoEError("its quantized gate and up are interleaved")
    except MoEError as reason:
        message = f"moekit leaves {type(module).__name__} to its own, slower forward: {reason}"
        warnings.warn(message, stacklevel=1)
        module.moekit = Borrower(None, str(reason))
    else:
        module.moekit = Borrower(gate)


def _borrowed(
    module: Any, borrower: Borrower, tensors: Tensors, gate: Gate, options: Options
) -> Experts:
    def build() -> _Built:
        narrow = scales_to_widen(module, tensors)
        wide = {name: scale.float() for name, scale in narrow.items()}
        weights = arguments(module, tensors | wide, interleaved=gate.interleaved)
        experts = Experts(**weights, activation=gate.activation, options=options)
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s %s", type(module).__name__, explain(experts))
        return experts, [(wide[name], scale.detach()) for name, scale in narrow.items()]

    experts, copies = borrower.get(tensors.values(), options, build)
    for copy, scale in copies:
        copy.copy_(scale)  # nothing says when the module's are rewritten
    if getattr(vars(module).get("_hf_hook"), "offload", False):
        borrower.release()  # accelerate is about to free these weights
    return experts


def _traced(module: Any, tensors: Tensors, gate: Gate, options: Options) -> Backend:
    """Views made inside the graph, which so depends on the module's tensors and on no others."""
    description = Description(
        **arguments(module, tensors, interleaved=gate.interleaved),
        activation=gate.activation,
        input_scale=None,
        down_input_scale=None,
        expert_map=None,
        weight_on_input=False,
        options=options,
    )
    return TracedBackend(description)
