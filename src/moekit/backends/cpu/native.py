"""Chooses a layer's native kernels, compiles them on first use, and calls them."""

import ctypes
import functools
from collections.abc import Callable

import torch

from moekit.activation import Activation
from moekit.backends.cpu import matrices, side_jobs, threads, workspace
from moekit.backends.cpu.workspace import BufferSizes
from moekit.backends.interface import Description, Rows
from moekit.backends.quantized_inputs import hidden_values, input_values
from moekit.formats.weights import Weight
from moekit.kernels.cpu import isa, pipeline
from moekit.kernels.cpu.activation import activation_kernel
from moekit.kernels.cpu.amx import AmxGemm
from moekit.kernels.cpu.compiler import compile_functions
from moekit.kernels.cpu.decoders import Encoding, step_columns
from moekit.kernels.cpu.gemm import Gemm
from moekit.kernels.cpu.gemv import Gemv
from moekit.kernels.cpu.integer_gemv import IntegerGemv
from moekit.kernels.cpu.isa import InstructionSet
from moekit.kernels.cpu.language import CACHE_LINE
from moekit.kernels.cpu.pipeline import FIRST_HALF, SECOND_HALF
from moekit.kernels.cpu.product import ProductKernel
from moekit.kernels.cpu.records import BLOCK_N, DTYPES, CallRecord, LayerRecord
from moekit.routing import Routing
from moekit.sizes import round_up

# With fewer multiplications than this, waking the other threads takes longer than the work.
PARALLEL_FROM = 1 << 19
_CPU = torch.device("cpu")


def obstacle(layer: Description) -> str | None:
    """Why the native kernels cannot run this layer, if they cannot."""
    if isa.best() is None:
        return "this processor has no kernels"
    for name, (weight, bias) in _projections(layer).items():
        if reason := matrices.unreadable(weight, bias):
            return f"{name} {reason}"
    return None


class NativeExperts:
    def __init__(self, layer: Description) -> None:
        best = isa.best()
        assert best is not None
        self._layer, self._isa = layer, best
        self._input_format = layer.named_input_format
        self._sizes = layer.local_experts, layer.hidden_size, layer.intermediate_size
        self._compiled: dict[torch.dtype, _CompiledLayer] = {}

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._call(x, routing, torch.empty(*x.shape, dtype=x.dtype, device=_CPU))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        y = torch.empty(*routing.ids.shape, x.shape[1], dtype=x.dtype, device=_CPU)
        return self._call(x, routing, y)

    def bytes_per_token(self, top_k: int) -> int:
        _, hidden, intermediate = self._sizes
        per_route = 4 * (hidden + intermediate + 2 * BLOCK_N) + 64
        # Quantizing activations in PyTorch, or decoding quantized rows, takes several copies.
        copies = 6 * hidden + (10 * top_k * intermediate if self._input_format else 0)
        return top_k * per_route + 4 * copies

    def fixed_bytes(self) -> int:
        # bf16 buffers go with the larger tiles.
        scratch = _buffer_sizes(self._layer, self._isa, 2).scratch_bytes(pipeline.MAX_BLOCK_M)
        return torch.get_num_threads() * scratch + 8 * self._sizes[0] + 8 * CACHE_LINE

    def describe(self) -> str:
        return f"native, for {self._isa.name}"

    def _call(self, x: Rows, routing: Routing, y: torch.Tensor) -> torch.Tensor:
        """The last call's weights have evicted Python from the caches, so every line costs."""
        compiled = self._compiled.get(x.dtype) or self._compile(x.dtype)
        ids, weights = routing.ids.contiguous(), routing.weights.contiguous()
        if weights.dtype != torch.float32:
            weights = weights.float()
        if self._input_format or not isinstance(x, torch.Tensor):
            x = input_values(self._layer, x, self._layer.local_ids(ids))
        x = x if x.stride(1) == 1 else x.contiguous()
        (_, hidden, intermediate), (tokens, top_k) = self._sizes, ids.shape
        routes = tokens * top_k
        # All or one, since OpenMP ends the threads that a smaller team leaves out.
        is_large = routes * hidden * intermediate >= PARALLEL_FROM
        team = torch.get_num_threads() if is_large and compiled.record.start_team else 1
        memory = workspace.acquire(compiled.sizes, routes, team)
        call = memory.record
        call.layer, call.side_job = ctypes.addressof(compiled.record), side_jobs.callback_address()
        call.tokens, call.top_k = tokens, top_k
        call.x, call.x_dtype = x.data_ptr(), DTYPES.index(x.dtype)
        call.x_stride = x.stride(0) * x.itemsize
        call.ids, call.ids_itemsize, call.weights = ids.data_ptr(), ids.itemsize, weights.data_ptr()
        call.y, call.y_dtype, call.summed = y.data_ptr(), DTYPES.index(y.dtype), y.dim() == 2
        if self._input_format is None:
            compiled.run(call, FIRST_HALF | SECOND_HALF)
        else:
            # Holes stay zero, so that they do not steer a scale that all routes share.
            values = memory.hidden()[:, :intermediate].zero_()
            compiled.run(call, FIRST_HALF)
            values.copy_(hidden_values(self._layer, values))
            compiled.run(call, SECOND_HALF)
        memory.release()
        return y

    def _compile(self, dtype: torch.dtype) -> "_CompiledLayer":
        # Values that were quantized by name are multiplied exactly, which bf16 could not do.
        bf16 = dtype == torch.bfloat16 and not self._input_format and self._isa.has("avx512bf16")
        return self._compiled.setdefault(dtype, _CompiledLayer(self._layer, self._isa, bf16=bf16))


class _CompiledLayer:
    """A layer's records, which hold the addresses of its tensors and kernels."""

    def __init__(self, layer: Description, target: InstructionSet, *, bf16: bool) -> None:
        on_amx = bf16 and target.has("amx-bf16")
        gemm = AmxGemm if on_amx else Gemm
        # A route's sums do not depend on its tile within one kernel, but do between the two.
        if layer.options.batch_invariant:
            gemv_routes = 0 if on_amx else pipeline.MAX_BLOCK_M
        else:
            gemv_routes = 1 if on_amx else 2
        self._matrices = {}
        for name, (weight, bias) in _projections(layer).items():
            matrix = self._matrices[name] = matrices.record_of(weight, bias)
            encoding = matrices.encoding_of(weight)
            gemv = _gemv(target, encoding)
            matrix.gemv_pack, matrix.gemv = _product(target, gemv, encoding, False)
            matrix.gemm_pack, matrix.gemm = _product(target, gemm, encoding, bf16)
        buffer_dtype = torch.bfloat16 if bf16 else torch.float32
        self.sizes = _buffer_sizes(layer, target, buffer_dtype.itemsize)
        self.run = _pipeline(target)
        self.record = LayerRecord(
            **{name: ctypes.addressof(matrix) for name, matrix in self._matrices.items()},
            activate=_activation(target, layer.activation, layer.gate is not None),
            experts=layer.local_experts,
            global_experts=layer.global_experts,
            weight_on_input=layer.weight_on_input,
            gemv_routes=gemv_routes,
            block_m=self.sizes.block_m,
            buffer_dtype=DTYPES.index(buffer_dtype),
            hidden_stride=self.sizes.hidden_stride,
            outputs_stride=self.sizes.outputs_stride,
            **threads.team_functions(),
        )
        if (mapped := layer.expert_map) is not None:
            self.record.expert_map = mapped.data_ptr()
            self.record.expert_map_stride = mapped.stride(0) * mapped.itemsize
            self.record.expert_map_itemsize = mapped.itemsize


def _buffer_sizes(layer: Description, target: InstructionSet, itemsize: int) -> BufferSizes:
    columns = max(layer.hidden_size, layer.intermediate_size)
    return BufferSizes(
        experts=layer.local_experts,
        # A tile's packed activations should stay in the L2 cache.
        block_m=pipeline.MAX_BLOCK_M if itemsize == 2 else 96,
        hidden_stride=round_up(layer.intermediate_size, BLOCK_N) * itemsize,
        outputs_stride=round_up(layer.hidden_size, BLOCK_N) * itemsize,
        scratch_row=4 * round_up(columns, step_columns(target)) + CACHE_LINE,
    )


def _projections(layer: Description) -> dict[str, tuple[Weight, torch.Tensor | None]]:
    names = ("up", "down") if layer.gate is None else ("gate", "up", "down")
    return {name: (getattr(layer, name), getattr(layer, f"{name}_bias")) for name in names}


def _gemv(target: InstructionSet, encoding: Encoding) -> type[Gemv]:
    has_byte_products = target is isa.AVX2 or target.has("avx512vnni")
    return IntegerGemv if has_byte_products and encoding.bits == 4 else Gemv


@functools.cache
def _product(
    target: InstructionSet, kind: type[ProductKernel], encoding: Encoding, bf16: bool
) -> tuple[int, int]:
    kernel = kind(encoding, bf16=bf16)
    addresses = compile_functions(target, pack=kernel.pack, multiply=kernel.multiply)
    return addresses["pack"], addresses["multiply"]


@functools.cache
def _activation(target: InstructionSet, rule: Activation, gated: bool) -> int:
    return compile_functions(target, activate=activation_kernel(rule, gated=gated))["activate"]


@functools.cache
def _pipeline(target: InstructionSet) -> Callable[[CallRecord, int], None]:
    """ctypes releases the GIL during the call."""
    signature = ctypes.CFUNCTYPE(None, ctypes.POINTER(CallRecord), ctypes.c_int64)
    return signature(compile_functions(target, run=pipeline.run)["run"])
