"""Chooses a layer's native kernels, compiles them on first use, and calls them."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable

import torch

from moekit.activation import Activation
from moekit.backends.cpu import matrices, side_jobs, threads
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

# With fewer multiplications than this, waking the other threads takes longer than the work.
PARALLEL_FROM = 1 << 19
# A thread keeps a workspace up to this size, since fresh pages cost more than a small batch does.
KEPT_WORKSPACE = 128 << 20

_thread = threading.local()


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
        self._compiled: dict[bool, _CompiledLayer] = {}

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._call(x, routing, torch.empty(x.shape, dtype=x.dtype, device="cpu"))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        y = torch.empty(*routing.ids.shape, x.shape[1], dtype=x.dtype, device="cpu")
        return self._call(x, routing, y)

    def bytes_per_token(self, top_k: int) -> int:
        _, hidden, intermediate = self._sizes
        per_route = 4 * (hidden + intermediate + 2 * BLOCK_N) + 64
        # Quantizing activations in PyTorch, or decoding quantized rows, takes several copies.
        copies = 6 * hidden + (10 * top_k * intermediate if self._input_format else 0)
        return top_k * per_route + 4 * copies

    def fixed_bytes(self) -> int:
        scratch = self._scratch_bytes(pipeline.MAX_BLOCK_M)
        return torch.get_num_threads() * scratch + 8 * self._sizes[0] + 8 * CACHE_LINE

    def describe(self) -> str:
        return f"native, for {self._isa.name}"

    def _call(self, x: Rows, routing: Routing, y: torch.Tensor) -> torch.Tensor:
        # Values that were quantized by name are multiplied exactly, which bf16 could not do.
        bf16 = x.dtype == torch.bfloat16 and not self._input_format and self._isa.has("avx512bf16")
        if bf16 not in self._compiled:
            self._compiled.setdefault(bf16, _CompiledLayer(self._layer, self._isa, bf16=bf16))
        compiled = self._compiled[bf16]
        layer = compiled.record

        ids, weights = routing.ids.contiguous(), routing.weights.float().contiguous()
        if self._input_format or not isinstance(x, torch.Tensor):
            x = input_values(self._layer, x, self._layer.local_ids(ids))
        x = x if x.stride(1) == 1 else x.contiguous()
        (experts, hidden, intermediate), (tokens, top_k) = self._sizes, ids.shape
        routes = tokens * top_k
        # All or one, since OpenMP ends the threads that a smaller team leaves out.
        is_large = routes * hidden * intermediate >= PARALLEL_FROM
        team = torch.get_num_threads() if is_large and layer.start_team else 1
        scratch = self._scratch_bytes(min(routes, layer.block_m))
        workspace, addresses = _carve(
            ends=8 * experts,
            slots=8 * routes,
            local_ids=8 * routes,
            tiles=pipeline.TILE_RECORD_BYTES * routes,
            hidden=layer.hidden_stride * routes,
            outputs=layer.outputs_stride * routes,
            scratch=scratch * team,
        )
        call = CallRecord(
            layer=ctypes.addressof(layer),
            tokens=tokens,
            top_k=top_k,
            x=x.data_ptr(),
            x_stride=x.stride(0) * x.itemsize,
            x_dtype=DTYPES.index(x.dtype),
            ids=ids.data_ptr(),
            ids_itemsize=ids.itemsize,
            weights=weights.data_ptr(),
            y=y.data_ptr(),
            y_dtype=DTYPES.index(y.dtype),
            summed=y.dim() == 2,
            threads=team,
            side_job=side_jobs.callback_address(),
            scratch_stride=scratch,
            **addresses,
        )
        if self._input_format is None:
            compiled.run(call, FIRST_HALF | SECOND_HALF)
        else:
            start = call.hidden - workspace.data_ptr()
            rows = workspace[start : start + layer.hidden_stride * routes].view(torch.float32)
            # Holes stay zero, so that they do not steer a scale that all routes share.
            values = rows.view(routes, -1)[:, :intermediate].zero_()
            compiled.run(call, FIRST_HALF)
            values.copy_(hidden_values(self._layer, values))
            compiled.run(call, SECOND_HALF)
        if workspace.numel() <= KEPT_WORKSPACE:
            _thread.workspace = workspace
        return y

    def _scratch_bytes(self, routes: int) -> int:
        """A row in its own order, and a tile's packed rows, which AMX takes 16 at a time."""
        row = 4 * _round_up(max(self._sizes[1:]), step_columns(self._isa)) + CACHE_LINE
        return row * (1 + _round_up(routes, 16))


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
        self.run = _pipeline(target)
        self.record = LayerRecord(
            **{name: ctypes.addressof(matrix) for name, matrix in self._matrices.items()},
            activate=_activation(target, layer.activation, layer.gate is not None),
            experts=layer.local_experts,
            global_experts=layer.global_experts,
            weight_on_input=layer.weight_on_input,
            gemv_routes=gemv_routes,
            # A tile's packed activations should stay in the L2 cache.
            block_m=pipeline.MAX_BLOCK_M if bf16 else 96,
            buffer_dtype=DTYPES.index(buffer_dtype),
            hidden_stride=_round_up(layer.intermediate_size, BLOCK_N) * buffer_dtype.itemsize,
            outputs_stride=_round_up(layer.hidden_size, BLOCK_N) * buffer_dtype.itemsize,
            **threads.team_functions(),
        )
        if (mapped := layer.expert_map) is not None:
            self.record.expert_map = mapped.data_ptr()
            self.record.expert_map_stride = mapped.stride(0) * mapped.itemsize
            self.record.expert_map_itemsize = mapped.itemsize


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


def _carve(**sizes: int) -> tuple[torch.Tensor, dict[str, int]]:
    """A workspace, and the address of each part."""
    offsets, total = _offsets(tuple(sizes.values()))
    # It is taken from the thread until the call ends, since a side job may run another layer.
    workspace = vars(_thread).pop("workspace", None)
    if workspace is None or workspace.numel() < total:
        with torch.inference_mode(False):  # so that later calls can write it in any mode
            workspace = torch.empty(total, dtype=torch.uint8, device="cpu")
    start = workspace.data_ptr()
    return workspace, {name: start + offset for name, offset in zip(sizes, offsets, strict=True)}


@functools.lru_cache(256)
def _offsets(sizes: tuple[int, ...]) -> tuple[list[int], int]:
    *offsets, total = itertools.accumulate((_round_up(one, CACHE_LINE) for one in sizes), initial=0)
    return offsets, total


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
