"""The launches of one call: top-k, permute, up, down and combine. Importing this needs Triton."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, cast

import torch
import triton.language as tl

from moekit.backends.interface import Description, Rows
from moekit.backends.triton.kernel import (
    CallKind,
    GemmCall,
    GemmKernel,
    GroupedKernel,
    UnpermutedKernel,
)
from moekit.backends.triton.precision import ActivationFormats
from moekit.backends.triton.schedule import activation_formats
from moekit.backends.triton.variants import KERNELS
from moekit.formats.elements import E4M3
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows, has_tensor_scale
from moekit.formats.weights import Weight
from moekit.kernels import topk
from moekit.kernels.combine import combine
from moekit.kernels.gemm.projection import Projection
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix, as_matrix, dense
from moekit.kernels.permutation import Permutation, Routes, Sizes
from moekit.kernels.permute import ROUTED_TOKENS, permute
from moekit.kernels.prologue import NO_PROLOGUE, Prologue, fits
from moekit.kernels.quantize import quantize_job, quantize_rows, quantized_rows
from moekit.kernels.shuffle import shuffle_rows
from moekit.routing import Routing, Scores
from moekit.sizes import round_up
from moekit.tuning.records import Gpu, KernelConfig

# Of a call's rows, between the GEMMs and after them. With more, too small a share fits L2 to pay
# for discarding them all.
_MOST_KEPT_BYTES = 80 << 20
_AS_USUAL, _KEPT = tl.constexpr(""), tl.constexpr("evict_last")


class PermuteStrategy(NamedTuple):
    block: int  # the routes that one program has room for, or 0 for many programs
    fuses_topk: bool


@functools.lru_cache(4096)
def permute_strategy(tokens: int, top_k: int, experts: int) -> PermuteStrategy:
    routes = tokens * top_k
    block = 128 if routes <= 128 else 512 if routes <= 512 else 1024 if routes <= 1024 else 0
    # One SM would route alone. For more, a launch of its own is faster.
    few = tokens <= ROUTED_TOKENS.value and block <= 512 and experts <= 512
    return PermuteStrategy(block, not block or few)


class SizeClass(NamedTuple):
    """What a call's number of tokens decides, besides its config."""

    strategy: PermuteStrategy
    is_single: bool
    fits_l2: bool  # whether it has few enough rows to keep them there


class _Variant(NamedTuple):
    """What calls of one kind and config share."""

    config: KernelConfig  # held, so that no other is given its id
    kernel: GemmKernel
    is_grouped: bool
    routes_itself: bool
    launcher: Launcher
    formats: ActivationFormats
    up: Projection
    down: Projection


class Pipeline:
    """One layer's operands for one `top_k`, as views that are made once."""

    def __init__(
        self, layer: Description, gpu: Gpu, top_k: int, *, compile_only: bool = False
    ) -> None:
        self.layer, self.gpu, self._compile_only = layer, gpu, compile_only
        up, down = self.matrix(layer.up, layer.up_bias), self.matrix(layer.down, layer.down_bias)
        gate = up if layer.gate is None else self.matrix(layer.gate, layer.gate_bias)
        gated, slots = tl.constexpr(layer.gate is not None), tl.constexpr(top_k)
        self.up = Projection(
            up, gate, gated, tl.constexpr(layer.activation), None, slots, _AS_USUAL
        )
        self.down = Projection(down, down, tl.constexpr(False), None, None, slots, _AS_USUAL)
        self.sizes = tl.constexpr(Sizes(top_k, layer.global_experts, layer.local_experts))
        route_bytes = 2 * (layer.hidden_size + layer.intermediate_size)
        # Keeping rows in L2 has only been timed on Hopper.
        kept_bytes = _MOST_KEPT_BYTES if gpu.architecture == 90 else 0
        self._most_kept_tokens = kept_bytes // (top_k * route_bytes)
        self._variants: dict[Hashable, _Variant] = {}

    def run(
        self, x: Rows, choice: Routing | Scores, config: KernelConfig, *, summed: bool
    ) -> torch.Tensor:
        """`[tokens, hidden]`, or if not `summed`, `[routes, hidden]`."""
        x = _dense(x)
        size, steps = self.steps_of(x, choice, summed)
        # Hashing a config's fields would take microseconds of every call.
        key = (id(config), steps)
        if (variant := self._variants.get(key)) is None:
            variant = self._variants[key] = self._variant(config, x.dtype, size)
        if variant.is_grouped:
            return self._run_grouped(variant, x, choice, size.strategy, summed)
        kernel = cast(UnpermutedKernel, variant.kernel)
        if variant.routes_itself and isinstance(choice, Scores) and size.is_single:
            routing = topk.as_logits(choice), Routes(None, None, self._expert_map(), self.sizes)
        else:
            routing = self._routes(variant.launcher, choice, fused=False)
        return kernel.launch(variant.launcher, self, cast(torch.Tensor, x), routing, config)

    def size_class(self, tokens: int) -> SizeClass:
        sizes = self.sizes.value
        strategy = permute_strategy(tokens, sizes.top_k, sizes.experts)
        return SizeClass(strategy, tokens == 1, tokens <= self._most_kept_tokens)

    def steps_of(
        self, x: Rows, choice: Routing | Scores, summed: bool
    ) -> tuple[SizeClass, Hashable]:
        """A call's size class, and all but its config that decides which kernels it starts."""
        size = self.size_class(x.shape[0])
        return size, (summed, size, _kind_of(x, choice))

    def matrix(self, values: Weight | Rows, bias: torch.Tensor | None = None) -> Matrix:
        return as_matrix(values, bias, fp8_type=self.gpu.architecture >= 89)

    def shuffling_prologue(self, x: torch.Tensor, planes: int | None = None) -> Prologue:
        width, order = tl.constexpr(x.shape[1]), planes and tl.constexpr(planes)
        return Prologue(x=x, shuffled=torch.empty_like(x), width=width, planes=order)

    def quantizing_prologue(
        self, x: torch.Tensor, format: Format, order: str = ""
    ) -> Prologue | None:
        """None where quantizing needs a launch of its own."""
        if self._spans_batch(format):
            return None
        job = quantize_job(x, format, self._input_scale(format), order)
        return Prologue(quantize=job) if fits(job) else None

    def _variant(self, config: KernelConfig, dtype: torch.dtype, size: SizeClass) -> _Variant:
        kernel, launcher = KERNELS[config.kernel], Launcher(compile_only=self._compile_only)
        call = CallKind(self.layer, self.gpu, self.sizes.value.top_k, dtype, None)
        formats = activation_formats(call, config)
        routes = isinstance(kernel, UnpermutedKernel) and kernel.routes_itself(
            call.layer, call.top_k
        )
        is_grouped = isinstance(kernel, GroupedKernel)
        keeps = isinstance(kernel, GroupedKernel) and kernel.keeps_rows(config)
        eviction = _KEPT if keeps and size.fits_l2 else _AS_USUAL
        up, down = (one._replace(eviction=eviction) for one in (self.up, self.down))
        return _Variant(config, kernel, is_grouped, routes, launcher, formats, up, down)

    def _run_grouped(
        self,
        variant: _Variant,
        x: Rows,
        choice: Routing | Scores,
        strategy: PermuteStrategy,
        summed: bool,
    ) -> torch.Tensor:
        layer, kernel = self.layer, cast(GroupedKernel, variant.kernel)
        config, *_, launcher, (token_format, hidden_format), up, down = variant
        # First, as the prologue runs beside the router, and must not be given its memory.
        prologue = kernel.prologue(self, x, token_format) if isinstance(x, torch.Tensor) else None
        prologue = NO_PROLOGUE if prologue is None else prologue
        # The order of the router's sums depends on the kernel that it is compiled into.
        fused = strategy.fuses_topk and not layer.options.batch_invariant
        logits, routes = self._routes(launcher, choice, fused=fused)
        permutation = permute(
            *(launcher, logits, routes, config.block_m, strategy.block),
            first_row=kernel.first_row,
            prologue=prologue,
            settled=isinstance(choice, Scores) and not fused,
        )
        if prologue.shuffled is not None:
            x = prologue.shuffled
        elif prologue.quantize.x is not None:
            x = quantized_rows(prologue.quantize, x.dtype)
        elif token_format is not None and isinstance(x, torch.Tensor):
            x = self._quantize_tokens(
                launcher, x, routes, token_format, kernel.column_order(self.up)
            )
        elif isinstance(x, QuantizedRows) and (order := kernel.column_order(self.up)):
            x = QuantizedRows(
                x.format, shuffle_rows(launcher, x.data, order), x.scale, dtype=x.dtype
            )

        rows = kernel.first_row + routes.ids.numel()
        allocate = functools.partial(
            torch.empty, rows, layer.hidden_size, dtype=x.dtype, device=x.device
        )
        # Where the GEMMs overlap, the outputs must not be given the tokens' memory.
        outputs = allocate() if kernel.overlaps_gemms(config) else None
        up = up._replace(input_weights=routes.weights) if layer.weight_on_input else up
        hidden = self._up(
            kernel, launcher.step("up"), x, up, permutation, rows, config, hidden_format
        )
        del x, prologue
        outputs = allocate() if outputs is None else outputs
        gemm = GemmCall(hidden, down, permutation, outputs, config.block_m, config.down)
        kernel.launch(launcher, self, gemm)
        spent = _data_of(hidden) if down.eviction is _KEPT else None
        del hidden, gemm
        weights = routes.weights if summed and not layer.weight_on_input else None
        tokens, top_k = routes.ids.shape if summed else (routes.ids.numel(), 1)
        return combine(launcher, outputs, permutation.row_of_route, weights, tokens, top_k, spent)

    def _expert_map(self) -> torch.Tensor | None:
        return None if self.layer.expert_map is None else dense(self.layer.expert_map)

    def _routes(
        self, launcher: Launcher, choice: Routing | Scores, *, fused: bool
    ) -> tuple[topk.Logits, Routes]:
        """If scores are `fused`, the routes are empty, for the next kernel to fill from logits."""
        logits, expert_map = topk.Logits(), self._expert_map()
        if isinstance(choice, Scores):
            if fused:
                logits, choice = topk.as_logits(choice), topk.empty_routing(choice)
            else:
                choice = topk.route(launcher, choice)
        return logits, Routes(dense(choice.ids), dense(choice.weights), expert_map, self.sizes)

    def _input_scale(self, format: Format) -> torch.Tensor | None:
        return self.layer.input_scale if has_tensor_scale(format) else None

    def _spans_batch(self, format: Format) -> bool:
        """Whether the tokens' scale has to be found from all of them."""
        return has_tensor_scale(format) and self.layer.input_scale is None

    def _quantize_tokens(
        self, launcher: Launcher, x: torch.Tensor, routes: Routes, format: Format, order: str
    ) -> QuantizedRows:
        if self._spans_batch(format):
            # A row with no route may hold anything, and must not steer a scale that rows share.
            x = x.masked_fill((self.layer.local_ids(routes.ids) < 0).all(1, keepdim=True), 0)
        return quantize_rows(launcher, x, format, self._input_scale(format), x.dtype, order)

    def _up(
        self,
        kernel: GroupedKernel,
        launcher: Launcher,
        x: Rows,
        up: Projection,
        permutation: Permutation,
        rows: int,
        config: KernelConfig,
        format: Format | None,
    ) -> Rows:
        """The activations between the GEMMs, in `format`."""

        def launch(up: Projection, out: Rows) -> None:
            kernel.launch(
                launcher, self, GemmCall(x, up, permutation, out, config.block_m, config.up)
            )

        width = round_up(self.layer.intermediate_size, kernel.width_multiple)
        shape, device = (rows, width), x.device
        static = self.layer.down_input_scale if format and has_tensor_scale(format) else None
        hidden: Rows
        if format is None:
            hidden = torch.empty(shape, dtype=x.dtype, device=device)
        elif kernel.quantizes_in_epilogue(self, config, format):
            scale = static
            if scale is None:
                groups = -(-shape[1] // 128)
                scale = torch.empty(rows, groups, dtype=torch.float32, device=device)
            data = torch.empty(shape, dtype=E4M3, device=device)
            hidden = QuantizedRows(format, data, scale, dtype=x.dtype)
        else:
            # Rows that holes leave unwritten must not steer a shared scale either.
            allocate = torch.zeros if has_tensor_scale(format) and static is None else torch.empty
            exact = allocate(shape, dtype=kernel.unquantized_dtype(config), device=device)
            launch(up._replace(eviction=_AS_USUAL), exact)  # which nothing discards
            order = kernel.column_order(self.down)
            return quantize_rows(launcher, exact, format, static, x.dtype, order)
        launch(up, hidden)
        return hidden


def _kind_of(x: Rows, choice: Routing | Scores) -> Hashable:
    """The types in a call, which its kernels are compiled for."""
    rows = None if isinstance(x, torch.Tensor) else (x.format, x.scale.dtype)
    if isinstance(choice, Scores):
        return x.dtype, rows, choice.kind()
    return x.dtype, rows, choice.ids.dtype, choice.weights.dtype


def _data_of(rows: Rows) -> torch.Tensor:
    return rows if isinstance(rows, torch.Tensor) else rows.data


def _dense(x: Rows) -> Rows:
    if isinstance(x, QuantizedRows):
        parts = (dense(x.data), dense(x.scale))
        overall = None if x.global_scale is None else dense(x.global_scale)
        return QuantizedRows(
            x.format, *parts, dtype=x.dtype, global_scale=overall, columns=x.columns
        )
    return dense(x)
