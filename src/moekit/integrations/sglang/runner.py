"""The hook around `MoeRunner.run`. Importing this imports SGLang."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_parallel, get_schedule, max_prefill_buffer_tokens

from moekit.backends.triton.availability import why_unavailable
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.formats.weights import format_name
from moekit.integrations.borrowing import Loan
from moekit.integrations.sglang import weights
from moekit.integrations.warming import warm_up_like
from moekit.options import Options
from moekit.routing import Routing, find_holes

logger = logging.getLogger("moekit")


def run(
    original: Callable[..., Any],
    runner: Any,
    dispatch_output: Any,
    quant_info: Any,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    # Addresses cannot be compared in a trace.
    if not torch.compiler.is_compiling():
        experts = _why_unsuited(runner, dispatch_output, quant_info) or _borrowed(
            runner, quant_info
        )
        if isinstance(experts, Experts):
            x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
            routing = Routing(chosen.topk_ids, chosen.topk_weights)
            output = functools.partial(_output, experts, runner.config)
            # A layer's first call is before SGLang captures its graphs or takes a request.
            if not hasattr(runner, "moekit_is_warm"):
                warm_up_like(experts, _max_tokens(), x.dtype, routing, output)
                runner.moekit_is_warm = True
            return StandardCombineInput(output(x, routing))
        _log_once(f"moekit leaves experts to SGLang: {experts}")
    return original(runner, dispatch_output, quant_info, *arguments, **keywords)


def _why_unsuited(runner: Any, dispatched: Any, quant_info: Any) -> str | None:
    if type(quant_info) is not TritonMoeQuantInfo or not runner.runner_backend.is_triton():
        return (
            f"the runner is {runner.runner_backend.value}; launch with --moe-runner-backend triton"
        )
    if runner.lora_enabled:
        return "it uses LoRA"
    if runner.down_gemm_overlap_args is not None:
        return "it overlaps the down projection with the combine"
    if type(dispatched) is not StandardDispatchOutput or dispatched.hidden_states_scale is not None:
        return f"its tokens come as a {type(dispatched).__name__} and not as plain rows"
    if type(dispatched.topk_output) is not StandardTopKOutput:
        return f"its routing is a {type(dispatched.topk_output).__name__}"
    device = dispatched.hidden_states.device
    return None if device.type == "cpu" else why_unavailable(device)


def _borrowed(runner: Any, quant_info: Any) -> Experts | str:
    """The experts, or why there are none."""
    config, batch_invariant = runner.config, is_batch_invariant_mode_enabled()

    def build() -> Experts | str:
        try:
            arguments = weights.arguments(quant_info, config)
        except MoEError as reason:
            return str(reason)
        # Outside the `try`: a dead scale is an error, whoever would run it.
        experts = Experts(**arguments, options=Options(batch_invariant=batch_invariant))
        _log_once(f"moekit runs the {format_name(arguments['up'])} experts")
        return experts

    if not hasattr(runner, "moekit"):
        runner.moekit = Loan()
    settings = [
        batch_invariant,
        *(getattr(quant_info, name) for name in weights.LAYOUT),
        *(getattr(config, name) for name in weights.RULE),
    ]
    return runner.moekit.get([getattr(quant_info, one) for one in weights.TENSORS], settings, build)


def _max_tokens() -> int:
    """Under data-parallel attention the layer gets the tokens of every rank."""
    own = max_prefill_buffer_tokens() or get_schedule().max_prefill_tokens
    return own * get_parallel().attn_dp_size


def _output(experts: Experts, config: Any, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    if config.no_combine:
        # The routed scale belongs to the sum, which is then the model's.
        routes = experts.routes(x, routing)
        if config.no_combine_keep_router_weight and not experts.weight_on_input:
            holes = find_holes(routing.ids, experts.num_experts)
            routes *= routing.weights.masked_fill(holes, 0)[..., None]
        return routes
    output = experts.forward(x, routing)
    scale = 1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor
    if config.inplace:
        return torch.mul(output, scale, out=x)
    return output if scale == 1 else output.mul_(scale)


@functools.cache
def _log_once(message: str) -> None:
    logger.info(message)
