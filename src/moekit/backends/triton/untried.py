"""The first-use check of a GEMM kernel, with the steps around it. Importing this needs Triton."""

from collections.abc import Hashable

import torch

from moekit.backends.first_use.probes import compare_call, kind_of, with_input_format
from moekit.backends.first_use.verdicts import Comparison, Subject, first_use_fault, is_proven
from moekit.backends.interface import Rows
from moekit.backends.triton.kernel import CallKind
from moekit.backends.triton.pipeline import Pipeline
from moekit.backends.triton.schedule import activation_formats
from moekit.backends.triton.variants import KERNELS
from moekit.routing import Routing, Scores
from moekit.tuning.records import KernelConfig


class KernelCheck:
    """For one layer and one kind of call. Each set of compiled kernels is compared once."""

    def __init__(self, pipeline: Pipeline, call: CallKind) -> None:
        self._pipeline, self._call = pipeline, call
        # By a config's id, as hashing it and the layer would take microseconds of every call.
        self._proven: dict[Hashable, KernelConfig] = {}

    def fault(
        self, config: KernelConfig, x: Rows, choice: Routing | Scores, summed: bool
    ) -> str | None:
        layer, top_k = self._call.layer, self._call.top_k
        _, steps = self._pipeline.steps_of(x, choice, summed)
        if (id(config), steps) in self._proven:
            return None

        def run(x: Rows, choice: Routing | Scores) -> torch.Tensor:
            output = self._pipeline.run(x, choice, config, summed=summed)
            return output if summed else output.unflatten(0, (x.shape[0], top_k))

        def compare() -> list[Comparison]:
            quantizes = any(activation_formats(self._call, config))
            held_to = layer if quantizes else with_input_format(layer, "none")
            return [compare_call(held_to, run, x, choice, summed=summed)]

        subject = Subject(KERNELS[config.kernel], layer.device, f"the {config.kernel} kernel")
        kind = (kind_of(layer), top_k, config, steps)
        fault = first_use_fault(subject, kind, compare)
        if is_proven(subject, kind):
            self._proven[id(config), steps] = config
        return fault
