"""The Triton backend: it picks a config for each call, and keeps the workspace bounded."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.reference import ReferenceBackend
from moekit.backends.routing import route_on_device
from moekit.backends.triton.availability import interpreted, on_device, platform_of, why_unavailable
from moekit.backends.triton.kernel import CallKind
from moekit.backends.triton.schedule import Schedule, activation_formats, step_of
from moekit.backends.triton.variants import KERNELS
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows
from moekit.kernels import BuildError
from moekit.routing import Routing, Scores, routes_shape
from moekit.tuning.records import KernelConfig, gpu_of

if TYPE_CHECKING:
    from moekit.backends.triton.pipeline import Pipeline
    from moekit.backends.triton.untried import KernelCheck

_MOST_UNPERMUTED_ROUTES = 512
# Each token reads the dense weights again, so for more, cuBLAS is faster.
_MOST_DENSE_TOKENS = 8
_DESCRIBED_TOKENS = 1 << 14


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self.gpu = gpu_of(description.device)
        self._experts = (description.local_experts, description.global_experts)
        self._schedules: dict[tuple[int, torch.dtype, Format | None], Schedule] = {}
        self._chunks: dict[tuple[int, torch.dtype], int] = {}
        self._pipelines: dict[int, Pipeline] = {}
        self._checks: dict[Schedule, KernelCheck] = {}
        self._platform = platform_of(description.device)
        self._untried = {
            name for name, one in KERNELS.items() if self._platform not in (None, *one.has_run_on)
        }
        self.fuses_dense = 0 if description.options.batch_invariant else _MOST_DENSE_TOKENS

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        if interpreted() and description.options.backend == cls.name:
            return None
        return why_unavailable(device)

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        run = functools.partial(self._run, summed=True)
        return in_chunks(run, x, routing, self._chunk(routing.ids.shape[1], x.dtype))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        def run(x: Rows, routing: Routing) -> torch.Tensor:
            return self._run(x, routing, summed=False).unflatten(0, routing.ids.shape)

        return in_chunks(run, x, routing, self._chunk(routing.ids.shape[1], x.dtype))

    def route_and_run(self, x: Rows, scores: Scores) -> torch.Tensor:
        if x.shape[0] > self._chunk(scores.rule.top_k, x.dtype):
            return self.run(x, route_on_device(scores))
        return self._run(x, scores, summed=True)

    def fuse_dense(
        self, router: DenseProjection | None, shared: SharedWeights | None, dtype: torch.dtype
    ) -> FusedDense | None:
        from moekit.backends.triton.dense import fused_dense  # which needs Triton

        return fused_dense(router, shared, dtype, self.gpu)

    def schedule(self, top_k: int, dtype: torch.dtype, rows: Format | None = None) -> Schedule:
        if (top_k, dtype, rows) not in self._schedules:
            call = CallKind(self.description, self.gpu, top_k, dtype, rows)
            self._schedules[top_k, dtype, rows] = Schedule(call)
        return self._schedules[top_k, dtype, rows]

    def pipeline(self, top_k: int) -> "Pipeline":
        if top_k not in self._pipelines:
            from moekit.backends.triton.pipeline import Pipeline  # which needs Triton

            self._pipelines[top_k] = Pipeline(self.description, self.gpu, top_k)
        return self._pipelines[top_k]

    def _run(self, x: Rows, choice: Routing | Scores, *, summed: bool) -> torch.Tensor:
        if isinstance(choice, Scores):
            top_k, expected = choice.rule.top_k, None
        else:
            top_k, expected = choice.ids.shape[1], choice.expected_rows
        pipeline = self.pipeline(top_k)
        schedule = self.schedule(top_k, x.dtype, x.format if isinstance(x, QuantizedRows) else None)
        config = self.config(schedule, x.shape[0], expected, summed=summed)
        try:
            with on_device(self.description.device):
                is_untried = config.kernel in self._untried
                fault = is_untried and self._check(schedule).fault(config, x, choice, summed)
                if not fault:
                    return pipeline.run(x, choice, config, summed=summed)
            if not schedule.distrust(config.kernel, fault):
                return self._run_reference(x, choice, summed)
        except BuildError as error:
            if not schedule.give_up(config, str(error)):
                raise
        return self._run(x, choice, summed=summed)

    def _check(self, schedule: Schedule) -> "KernelCheck":
        if schedule not in self._checks:
            from moekit.backends.triton.untried import KernelCheck  # which needs Triton

            self._checks[schedule] = KernelCheck(self.pipeline(schedule.call.top_k), schedule.call)
        return self._checks[schedule]

    def _run_reference(self, x: Rows, choice: Routing | Scores, summed: bool) -> torch.Tensor:
        reference = ReferenceBackend(self.description)
        if isinstance(choice, Scores):
            return reference.route_and_run(x, choice)
        return reference.run(x, choice) if summed else reference.routes(x, choice).flatten(0, 1)

    def config(
        self,
        schedule: Schedule,
        tokens: int,
        expected_rows: int | None = None,
        *,
        summed: bool = True,
    ) -> KernelConfig:
        top_k, live = schedule.problem.top_k, self._live(tokens)
        live = min(tokens, live if expected_rows is None else expected_rows // top_k)
        return schedule.config(live, permuted=not summed or _needs_permutation(tokens, live, top_k))

    def _live(self, tokens: int) -> int:
        """How many tokens' worth of routes the expert map is expected to keep."""
        return tokens * self._experts[0] // self._experts[1]

    def _token_bytes(self, top_k: int, dtype: torch.dtype) -> int:
        layer = self.description
        width, channels = layer.hidden_size, layer.intermediate_size
        # Quantizing by name can take fp32 copies, to find a scale that spans the batch.
        copies = 12 if layer.named_input_format else 0
        route = max((6 + copies) * channels, dtype.itemsize * (channels + width) + channels // 4)
        return (
            top_k * (route + 64) + width * (3 * dtype.itemsize + copies) + 4 * layer.global_experts
        )

    def _chunk(self, top_k: int, dtype: torch.dtype) -> int:
        if (top_k, dtype) not in self._chunks:
            self._chunks[top_k, dtype] = tokens_per_chunk(self._token_bytes(top_k, dtype))
        return self._chunks[top_k, dtype]

    def _dtypes(self) -> list[torch.dtype]:
        """That calls may have, the usual one first. Quantized weights do not say."""
        weights = (self.description.up, self.description.down)
        plain = [weight.dtype for weight in weights if isinstance(weight, torch.Tensor)]
        return plain[:1] or [torch.bfloat16, torch.float32]

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        layer = self.description
        # The permutation's counters, a kernel's unused rows, and what the allocator rounds up.
        sizes = layer.local_experts + layer.hidden_size + layer.intermediate_size
        fixed = 1024 * sizes + (8 << 20)
        return fixed + max(
            min(tokens, self._chunk(top_k, dtype)) * self._token_bytes(top_k, dtype)
            + 16 * tokens * top_k
            for dtype in self._dtypes()
        )

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        pipeline, sizes = self.pipeline(top_k), dict[object, int]()
        for tokens in range(1, min(max_tokens, self._chunk(top_k, self._dtypes()[0])) + 1):
            live = self._live(tokens)
            permuted = _needs_permutation(tokens, live, top_k)
            sizes.setdefault((step_of(live), pipeline.size_class(tokens), permuted), tokens)
        return sorted({*sizes.values(), max_tokens})

    def compile_ahead(
        self, calls: Iterable[tuple[torch.Tensor, Routing | Scores]], *, summed: bool
    ) -> None:
        from moekit.backends.triton.compile_pool import compiling_in_parallel  # which needs Triton
        from moekit.backends.triton.pipeline import Pipeline

        if interpreted():
            return
        pipeline = functools.cache(
            lambda top_k: Pipeline(self.description, self.gpu, top_k, compile_only=True)
        )
        with on_device(self.description.device), compiling_in_parallel():
            for x, choice in calls:
                tokens, top_k = routes_shape(choice)
                if tokens <= self._chunk(top_k, x.dtype):
                    config = self.config(self.schedule(top_k, x.dtype), tokens, summed=summed)
                    with contextlib.suppress(BuildError):
                        pipeline(top_k).run(x, choice, config, summed=summed)

    def describe(self, top_k: int) -> list[str]:
        dtype = self._dtypes()[0]
        schedule = self.schedule(top_k, dtype)
        lines = [f"tiles: {schedule.tuned.source}"]
        if self._untried.intersection(schedule.problem.kernels):
            lines.append(f"not run before on {self._platform}: each first use is checked")
        counts = sorted({step_of(tokens) for tokens in range(1, _DESCRIBED_TOKENS)})

        def how(tokens: int) -> str:
            config = self.config(schedule, tokens)
            if config.kernel in schedule.declined:
                return "the reference, as no kernel is right"
            first, second = activation_formats(schedule.call, config)
            formats = first if first == second else f"{first}, then {second}"
            return f"{config.kernel} kernel, activations {formats or 'not quantized'}"

        for text, run in itertools.groupby(counts, how):
            start = next(run)
            lines.append(f"from {start} token{'s' * (start > 1)}: {text}")
        lines += [f"no {name} kernel: {reason}" for name, reason in schedule.declined.items()]
        return lines + [
            f"does not build: {one} ({why})" for one, why in schedule.unbuildable.items()
        ]


def _needs_permutation(tokens: int, live: int, top_k: int) -> bool:
    """Without one a hole takes over half the time of a route. A permutation drops it."""
    holes = tokens > 2 and step_of(live) < step_of(tokens)
    return holes or tokens * top_k > _MOST_UNPERMUTED_ROUTES
