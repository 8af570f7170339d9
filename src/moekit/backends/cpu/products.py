"""One projection on the CPU: each expert's rows times its matrix, by the fastest route there is."""

import functools
import threading
from collections.abc import Iterator

import torch

from moekit.formats.tensors import QuantizedWeight, codec_of, parts_of
from moekit.formats.weights import ROWS, Weight

# Weights are widened to fp32 about this many at a time, which stays in the processor's cache.
PIECE = 1 << 19
# Up to this many rows, reading 16-bit weights once for each row beats widening them.
FEW_ROWS = 2
# From this many weights, a product is worth oneDNN's cost for each call and each new shape.
LARGE_MATRIX = 1 << 18
AMX_TILE_COLUMNS = 32

# Some experts, each with its number of rows.
Batch = dict[int, int]

_thread = threading.local()


class TorchProjection:
    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        # Up to this many rows in the weight's own dtype are multiplied without widening.
        self._direct_rows = 0.0
        if isinstance(weight, torch.Tensor) and weight.dtype != torch.float32:
            # Views, made once: at decode, making them costs a tenth as much as the products.
            self._transposed = weight.mT.unbind()
            if multiplies_natively(weight.dtype):
                # On AMX, oneDNN fills a partial tile from the next row, whose NaN would spread.
                self._direct_rows = 0 if weight.shape[2] % AMX_TILE_COLUMNS else torch.inf
            elif weight.stride(2) == 1:
                self._direct_rows = FEW_ROWS

    def __call__(self, batch: Batch, rows: torch.Tensor) -> torch.Tensor:
        """fp32 products of `rows`, which are grouped by expert in the order of `batch`."""
        direct_rows = 0 if rows.dtype == torch.float32 else self._direct_rows
        groups = rows.split_with_sizes(list(batch.values()))
        products = [
            group.mm(self._transposed[expert])
            if count <= direct_rows
            else self._widened(group.float(), expert)
            for group, (expert, count) in zip(groups, batch.items(), strict=True)
        ]
        return _concatenate(products, 0).float()

    def _widened(self, rows: torch.Tensor, expert: int) -> torch.Tensor:
        return _concatenate([_multiply(rows, piece) for piece in self._pieces(expert)], 1)

    def _pieces(self, expert: int) -> Iterator[torch.Tensor]:
        """One expert's matrix in fp32, a few whole scale blocks of rows at a time."""
        weight = self._weight
        _, height, width = weight.shape
        step = max(1, PIECE // width // 128) * 128
        if isinstance(weight, QuantizedWeight):
            codec, parts = codec_of(weight.format), parts_of(weight).select(expert)
            for start in range(0, height, step):
                piece = codec.shard(parts, ROWS, start, min(start + step, height))
                yield codec.dequantize(piece, width)
        elif weight.dtype == torch.float32:
            yield weight[expert]
        else:
            yield from map(_widen, weight[expert].split(step))


def _widen(piece: torch.Tensor) -> torch.Tensor:
    """`piece` in fp32, until this thread's next call: new memory would miss the cache each time."""
    if not piece.is_contiguous():
        return piece.float()
    if len(getattr(_thread, "room", ())) < piece.numel():
        with torch.inference_mode(False):  # so that later calls can write it in any mode
            _thread.room = piece.new_empty(piece.numel(), dtype=torch.float32)
    return _thread.room[: piece.numel()].view(piece.shape).copy_(piece)


@functools.cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether a 16-bit matmul has its own instructions. Emulated, it is far behind fp32."""
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also says yes on plain AVX-512, where it emulates.
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def _has_onednn_product() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _multiply(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    # PyTorch gives fp32 products to MKL, which on AMD processors is up to twice as slow as oneDNN.
    if matrix.numel() >= LARGE_MATRIX and matrix.is_contiguous() and _has_onednn_product():
        return torch.ops.mkldnn._linear_pointwise.default(rows, matrix, None, "none", [], "")
    return rows.mm(matrix.T)


def _concatenate(tensors: list[torch.Tensor], dimension: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)
