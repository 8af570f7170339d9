"""Which kernel and tiles each token count gets, for one layer and one kind of call."""

import dataclasses
import math
import warnings
from pathlib import Path

from moekit.backends.triton import precision
from moekit.backends.triton.kernel import CallKind, GroupedKernel
from moekit.backends.triton.precision import ActivationFormats
from moekit.backends.triton.variants import KERNELS
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight
from moekit.tuning import files
from moekit.tuning.records import KernelConfig, Problem

_INVARIANT_TOKENS = tuple(1 << power for power in range(16))


class Schedule:
    """Configs come from a tuned file, or else from the kernels' defaults."""

    def __init__(self, call: CallKind) -> None:
        reasons = {name: kernel.declines(call) for name, kernel in KERNELS.items()}
        self.declined = {name: reason for name, reason in reasons.items() if reason is not None}
        self.problem = _problem_of(call, [name for name in KERNELS if name not in self.declined])
        self.call = call
        self.unbuildable: dict[KernelConfig, str] = {}
        self._chosen: dict[tuple[int, bool], KernelConfig] = {}
        if call.layer.options.batch_invariant:
            last = KERNELS[self.problem.kernels[-1]]
            alike = {one: last.invariant_config(self.problem, one) for one in _INVARIANT_TOKENS}
            self.tuned = files.Tuned("those that sum alike, as batch_invariant asks", alike)
        else:
            self.tuned = files.find(self.problem, KERNELS)

    def config(self, tokens: int, *, permuted: bool = False) -> KernelConfig:
        """`tokens` counts routes that are not holes. `permuted` asks for a grouped GEMM."""
        key = (step_of(tokens), permuted)
        if key not in self._chosen:
            self._chosen[key] = self._choose(*key)
        return self._chosen[key]

    def give_up(self, config: KernelConfig, reason: str) -> bool:
        """Stop choosing a config that does not build. It says whether there is another choice."""
        source = Path(self.tuned.source)
        if config in self.tuned.entries.values() and source.is_file():
            files.warn_once(source, f"{config} does not build ({reason})")
            self.forget_file()
            return True
        if KERNELS[config.kernel].runs_everything or config in self.unbuildable:
            return False
        warnings.warn(f"this Triton cannot build {config} ({reason})", stacklevel=2)
        self.unbuildable[config] = reason
        self._chosen.clear()
        return True

    def distrust(self, kernel: str, reason: str) -> bool:
        """Stop choosing a kernel that is wrong. It says whether there is another choice."""
        self.declined[kernel] = reason
        if KERNELS[kernel].runs_everything:
            return False
        others = tuple(name for name in self.problem.kernels if name != kernel)
        self.problem = dataclasses.replace(self.problem, kernels=others)
        self._chosen.clear()
        return True

    def forget_file(self) -> None:
        self.tuned = files.UNTUNED
        self._chosen.clear()

    def _choose(self, tokens: int, permuted: bool) -> KernelConfig:
        problem = self.problem
        if permuted:
            grouped = (name for name in problem.kernels if isinstance(KERNELS[name], GroupedKernel))
            problem = dataclasses.replace(problem, kernels=tuple(grouped))
        if entries := self.tuned.entries:
            nearest = entries[min(entries, key=lambda count: abs(math.log(count / tokens)))]
            if KERNELS[nearest.kernel].serves(problem, nearest):
                return nearest
        defaults = (KERNELS[name].default(problem, tokens) for name in problem.kernels)
        return next(one for one in defaults if one is not None and one not in self.unbuildable)


def step_of(tokens: int) -> int:
    """`tokens` rounded down to 1, 2, 3, 4, 6, 8, 12, ...: where configs can change."""
    spare = max(0, tokens.bit_length() - 2)
    return max(1, tokens >> spare << spare)


def activation_formats(call: CallKind, config: KernelConfig) -> ActivationFormats:
    """What `config` quantizes activations to. Rows that arrive quantized stay as they are."""
    # A batch-invariant layer has one precision, and that is the one which large batches need.
    if KERNELS[config.kernel].is_compute_bound(config) or call.layer.options.batch_invariant:
        return precision.compute_bound_formats(call.layer, call.gpu, call.dtype)
    return (call.layer.named_input_format,) * 2


def _problem_of(call: CallKind, kernels: list[str]) -> Problem:
    layer, weights = call.layer, precision.weights_of(call.layer)
    names = list(dict.fromkeys(map(_format_key, weights)))
    inputs = str(layer.options.input_format)
    if layer.named_input_format or (inputs == "none" and precision.multiplies_fp8(layer)):
        names.append(inputs)
    formats = (call.rows, *precision.compute_bound_formats(layer, call.gpu, call.dtype))
    return Problem(
        *(call.gpu, layer.tuned_experts or layer.local_experts, call.top_k),
        *(layer.hidden_size, layer.intermediate_size),
        gated=layer.gate is not None,
        format="+".join(names),
        weight_bits=max(map(precision.weight_bits, weights)),
        value_bits=8 * call.dtype.itemsize,
        kernels=tuple(kernels),
        scales_along_k=precision.GROUP128 in formats
        or any(map(precision.has_scales_along_k, weights)),
    )


def _format_key(weight: Weight) -> str:
    """As a tuned file's name has it."""
    if not isinstance(weight, QuantizedWeight):
        return f"{precision.weight_bits(weight)}-bit"
    format = weight.format
    varies = format.name in ("int4", "int8", "fp8-block") and format.group[1] is not None
    group = f"-{format.group[1]}" if varies else ""
    return f"{format.name}{group}{'-zeros' if format.zero_points else ''}"
