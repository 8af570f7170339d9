"""One step along K, for the GEMM and the GEMV alike."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels.decoders import address, load_tile, scale_after
from moekit.kernels.gemm.portable.dequantize import load_planes
from moekit.kernels.operands import Matrix
from moekit.kernels.planes import split_planes

_FLOATS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_FP8_RUN = 128  # columns that FP8 tensor cores sum at a time, as their accumulators are narrow
_STAGED_BITS = 1024  # of a row that `load_tile` decodes at a time, which pass through shared memory


@dataclass(frozen=True)
class Mma:
    """How two tiles are multiplied on the tensor cores."""

    dtype: tl.dtype
    precision: str
    span: int  # the columns of a chunk, which are multiplied at a time
    whole: bool  # whether the columns fill their last stage
    planes: int  # that the weights are decoded in, or 1 if they are read as they lie
    promotes: bool  # whether each chunk is summed apart, and then scaled and added
    decodes: bool  # whether an operand is decoded in registers on its way to the MMA


def mma_of(source: Matrix, weights: Matrix, dtype: torch.dtype, block_k: int, planes: int) -> Mma:
    layouts = (source.layout.value, weights.layout.value)
    after = [layout for layout in layouts if layout.scaled_after]
    spans = [layout.group_columns for layout in after if layout.group_columns]
    operand, precision = _FLOATS[dtype], "ieee"
    decodes = any(layout.element != "float" for layout in layouts)
    if len(after) == 2 and source.data.dtype == weights.data.dtype != torch.uint8:
        operand, decodes = tl.int8 if source.data.dtype == torch.int8 else tl.float8e4nv, False
        spans.append(_FP8_RUN)
    elif dtype == torch.float16 and any(layout.scale_type == "ue8m0" for layout in layouts):
        # TF32 has the range of these scales and the precision of fp16.
        operand, precision = tl.float32, "tf32"
    whole = layouts[1].columns % block_k == 0
    promotes = bool(spans)
    if decodes and planes == 1:
        spans.append(_STAGED_BITS // operand.primitive_bitwidth)
    return Mma(operand, precision, min([block_k, *spans]), whole, planes, promotes, decodes)


@triton.jit
def load_activations(
    source: Matrix,
    row: tl.tensor,
    live: tl.tensor,
    chunk: tl.tensor,
    in_planes: tl.constexpr,
    mma: tl.constexpr,
) -> tl.tuple:
    """A `[rows, columns]` tile for each plane. `in_planes` says that rows are stored so."""
    if in_planes and mma.planes > 1:
        length: tl.constexpr = source.layout.columns // mma.planes
        width: tl.constexpr = mma.span // mma.planes
        place = chunk * width + tl.arange(0, width)[None, :]
        if not mma.whole:
            live &= place < length
        planes = ()
        for plane in tl.static_range(tl.constexpr(mma.planes)):
            planes += (tl.load(address(source, "data", 0, row, place) + plane * length, live, 0.0),)
    else:
        x = load_tile(source, 0, row, live, chunk * mma.span, mma.span, mma.whole, mma.dtype)
        planes = split_planes(x, mma.planes)
    return planes


@triton.jit
def _settle(acc: tl.tensor) -> tl.tensor:
    """On Hopper, the MMAs and the arithmetic that give `acc` end before the next MMA starts.

    Otherwise ptxas may decode weights into registers that a pending WGMMA still reads, and LLVM may
    put off a chunk's scaling, which keeps two chunks' sums in registers.
    """
    if cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=False, pack=1)
    return acc


@triton.jit
def multiply(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    chunk: tl.tensor,
    x: tl.tuple,
    scale: tl.tensor,
    tokens_left: tl.constexpr,
    mma: tl.constexpr,
) -> tl.tensor:
    """`acc` plus a chunk's products, times `scale` if the `mma` promotes.

    `row` and `live` are `[rows, 1]`, and `expert` and `chunk` may be. `acc` is `[rows, tokens]`,
    or with `tokens_left` its transpose.
    """
    if mma.planes > 1:
        planes = load_planes(weights, expert, row, live, chunk, mma)
    else:
        start = chunk * mma.span
        planes = (load_tile(weights, expert, row, live, start, mma.span, mma.whole, mma.dtype),)
    part = acc
    if mma.promotes:
        part = tl.zeros(acc.shape, tl.int32 if mma.dtype == tl.int8 else tl.float32)
    for plane in tl.static_range(tl.constexpr(mma.planes)):
        left, right = (x[plane], planes[plane]) if tokens_left else (planes[plane], x[plane])
        part = tl.dot(left, right.T, part, input_precision=mma.precision, out_dtype=part.dtype)
    if mma.promotes:
        part = tl.fma(part.to(tl.float32), scale, acc)
    return _settle(part) if mma.promotes or mma.decodes else part


@triton.jit
def scale_at_end(
    acc: tl.tensor,
    weights: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    mma: tl.constexpr,
) -> tl.tensor:
    """Applies the scales that do not change along K, unless `multiply` has."""
    if weights.layout.scaled_after and not mma.promotes:
        acc *= scale_after(weights, expert, row, live, 0)
    return acc
