"""What `engine.py` adds to vLLM's worker, which imports this for its `worker_extension_cls`."""

import inspect
import itertools
import operator
from typing import Any
from unittest import mock

import torch
from engine_models import randomize
from torch.fx.passes import split_module as passes
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import qwen3_moe

# The layers take turns on this many sets of experts, so that several engines fit one GPU. Each
# keeps its own router, and between two uses of a set a step reads more than L2 holds, even in INT4.
EXPERT_SETS = 2


class Probe:
    def start_trace(self) -> None:
        self.trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.trace.start()

    def kernels(self) -> list[tuple[str, int, int]]:
        """Since `start_trace`: names, launches and microseconds, the slowest first."""
        self.trace.stop()
        events = sorted(self.trace.key_averages(), key=lambda event: -event.device_time_total)
        return [(one.key[:90], one.count, round(one.device_time_total)) for one in events]


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def create_model(self, *arguments: Any, **keywords: Any) -> torch.nn.Module:
        factory, places, kept = qwen3_moe.FusedMoEFactory, itertools.count(), {}

        def with_shared_weights(**settings: Any) -> torch.nn.Module:
            runner = factory(**settings)
            own = runner.routed_experts
            runner.routed_experts = kept.setdefault(next(places) % EXPERT_SETS, own)
            if runner.routed_experts is not own:
                for parameter in own.parameters():
                    parameter.data = parameter.data.new_empty(0)
            return runner

        with mock.patch.object(qwen3_moe, "FusedMoEFactory", with_shared_weights):
            return super().create_model(*arguments, **keywords)

    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        randomize(model)


def backport_tuple_return() -> None:
    """vLLM's `torch.compile` path passes `split_module` an argument that torch 2.11 lacks."""
    original = passes.split_module
    if "tuple_return" in inspect.signature(original).parameters:
        return

    def split_module(*arguments: Any, tuple_return: bool = False, **keywords: Any) -> Any:
        whole = original(*arguments, **keywords)
        for call in whole.graph.find_nodes(op="call_module", sort=True) if tuple_return else []:
            part = getattr(whole, call.target)
            output = part.graph.output_node()
            if not isinstance(output.args[0], tuple):
                output.args = (output.args,)
                part.recompile()
                with whole.graph.inserting_after(call):
                    item = whole.graph.call_function(operator.getitem, (call, 0))
                call.replace_all_uses_with(item)
                item.args = (call, 0)
        whole.recompile()
        return whole

    passes.split_module = split_module


backport_tuple_return()
