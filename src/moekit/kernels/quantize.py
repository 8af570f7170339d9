"""`moekit.quantize_rows` as one kernel, with the same codes and scales."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.formats import codec
from moekit.formats.elements import E2M1_MAX, E4M3, E4M3_MAX
from moekit.formats.format import Format
from moekit.formats.groups import divide
from moekit.formats.int8 import INT8_MAX
from moekit.formats.tensors import QuantizedRows, has_tensor_scale
from moekit.kernels.decoders import decode_e4m3, decode_ue8m0
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import dense
from moekit.kernels.pdl import pdl_wait, supports_pdl
from moekit.kernels.shuffle import shuffle

SMALLEST_MAXIMUM = tl.constexpr(codec.SMALLEST_MAXIMUM)
LARGEST_E4M3 = tl.constexpr(E4M3_MAX)
_LARGEST_E2M1 = tl.constexpr(E2M1_MAX)
_LARGEST_INT8 = tl.constexpr(INT8_MAX)
_VALUES = 4096  # a program


@triton.jit
def largest_magnitude(values: tl.tensor) -> tl.tensor:
    """Of each row. As integers, NaNs are the largest of all, so they are not lost."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def _encode_e4m3(values: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """Bytes. Finite values saturate, and infinities become NaN."""
    values = tl.fma(values, 0.0, values)
    if native:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), LARGEST_E4M3)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # whose last bit is 2^-9
        codes = tl.where(size < 0.015625, subnormal, normal)
        codes |= values.to(tl.int32, bitcast=True) >> 24 & 0x80
        codes = tl.where(values != values, 0x7F, codes).to(tl.uint8)
    return codes


@triton.jit
def _encode_e2m1(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    codes = values.to(tl.int32, bitcast=True) >> 28 & 8
    codes = codes + (size > 0.25) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    even, odd = codes.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def _encode_int8(values: tl.tensor) -> tl.tensor:
    # The sum has no bits left for a fraction, so it rounds to even.
    bits = (tl.where(values != values, 0.0, values) + 12582912.0).to(tl.int32, bitcast=True)
    return bits.to(tl.uint8)


@triton.jit
def _divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A product and one fused correction round as a division does, in a third of its time."""
    if cuda_capability_geq(8, 0):
        inverse = tl.div_rn(1.0, scale)
        rough = values * inverse
        quotient = tl.fma(tl.fma(rough, scale, values * -1.0), inverse * -1.0, rough)
    else:
        quotient = tl.div_rn(values, scale)
    return quotient


@triton.jit
def quantize_groups(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For an epilogue, from sm_89: `quantize_block`'s E4M3 codes and scales, with a group a row."""
    largest = largest_magnitude(values)[:, None]
    scale = tl.div_rn(tl.where(largest < SMALLEST_MAXIMUM, SMALLEST_MAXIMUM, largest), LARGEST_E4M3)
    return _encode_e4m3(_divide(values, scale), True).to(tl.float8e4nv, bitcast=True), scale


class QuantizeJob(NamedTuple):
    """Rows, and where their codes and scales go."""

    x: Any
    static: Any
    data: Any
    scales: Any
    format: Any  # constexpr
    width: Any  # constexpr
    size: Any  # constexpr: the columns of a group
    order: Any  # constexpr: of the codes' columns, from `moekit.kernels.shuffle`, or ""


@triton.jit
def quantize_block(job: QuantizeJob, block: tl.tensor, rows: tl.tensor, most: tl.constexpr) -> None:
    """The `block`th run of whole groups, of up to `most` values."""
    format: tl.constexpr = job.format
    width: tl.constexpr = job.width
    size: tl.constexpr = job.size
    count: tl.constexpr = max(1, most // size)
    x, data, scales = job.x, job.data, job.scales
    per_row: tl.constexpr = triton.cdiv(width, size)
    group = block * count + tl.arange(0, count)
    live = group < rows * per_row
    row, first = (group // per_row).to(tl.int64)[:, None], (group % per_row * size)[:, None]
    column = first + tl.arange(0, size)[None, :]
    values = tl.load(x + row * width + column, live[:, None] & (column < width), 0.0).to(tl.float32)
    largest = largest_magnitude(values)

    if format.element == "e2m1":
        overall = tl.load(job.static)
        # Where a native conversion's bytes are used again, Triton 3.6's ptxas reads them too early.
        stored = _encode_e4m3(tl.div_rn(largest, _LARGEST_E2M1 * overall), False)
        tl.store(scales + group, stored, live)
        step = (decode_e4m3(stored) * overall)[:, None]
        codes = _encode_e2m1(tl.where(step > 0, tl.div_rn(values, step), 0.0))
        column = first // 2 + tl.arange(0, size // 2)[None, :]
    else:
        if job.static is not None:
            scale = tl.load(job.static)
        else:
            largest = tl.where(largest < SMALLEST_MAXIMUM, SMALLEST_MAXIMUM, largest)
            scale = tl.div_rn(largest, _LARGEST_INT8 if format.element == "int8" else LARGEST_E4M3)
            stored = scale
            if format.scale_type == "ue8m0":
                bits = scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF
                stored = tl.minimum((bits >> 23) + (bits & 0x7FFFFF != 0), 255)
                scale = decode_ue8m0(stored)
            tl.store(scales + group, stored, live)
            scale = scale[:, None]
        values = _divide(values, scale)
        if format.element == "int8":
            codes = _encode_int8(values)
        else:
            codes = _encode_e4m3(values, cuda_capability_geq(8, 9))
    if job.order != "":
        codes = shuffle(codes, job.order)
    length: tl.constexpr = (width + 1) // 2 if format.element == "e2m1" else width
    tl.store(data + row * length + column, codes, live[:, None] & (column < length))


@triton.jit(do_not_specialize=["rows"])
def _quantize(job: QuantizeJob, rows: tl.tensor, most: tl.constexpr) -> None:
    pdl_wait()
    quantize_block(job, tl.program_id(0), rows, most)


def blocks_of(job: QuantizeJob, most: int) -> int:
    """How often `quantize_block` has to run."""
    groups = job.x.shape[0] * -(-job.width.value // job.size.value)
    return -(-groups // max(1, most // job.size.value))


def quantize_rows(
    launcher: Launcher,
    x: torch.Tensor,
    format: Format,
    static: torch.Tensor | None,
    dtype: torch.dtype,
    order: str = "",
) -> QuantizedRows:
    """`x` is contiguous, `static` is an fp32 scalar, and `dtype` is the experts' output's."""
    job = quantize_job(x, format, static, order)
    warps = min(16, 4 * -(-job.size.value // _VALUES))
    arguments = (_quantize, blocks_of(job, _VALUES), job, x.shape[0], _VALUES)
    launcher.start(*arguments, num_warps=warps, launch_pdl=supports_pdl(x.device))
    return quantized_rows(job, dtype)


def quantize_job(
    x: torch.Tensor, format: Format, static: torch.Tensor | None, order: str = ""
) -> QuantizeJob:
    rows, width = x.shape
    nibbles = format.element == "e2m1"
    if static is None and has_tensor_scale(format):
        largest = codec.finite_max(x.float())
        static = divide(largest, E4M3_MAX * E2M1_MAX if nibbles else E4M3_MAX).reshape(())
    static = None if static is None else dense(static)
    size = format.group[1] or (128 if static is not None else 1 << (width - 1).bit_length())
    per_row = -(-width // size)
    data = x.new_empty(rows, (width + 1) // 2 if nibbles else width, dtype=torch.uint8)
    if static is not None and not nibbles:
        scales = static.view(1, 1)
    else:
        stored = torch.float32 if format.scale_type == "float" else torch.uint8
        scales = x.new_empty(rows, per_row, dtype=stored)
    return QuantizeJob(x, static, data, scales, *map(tl.constexpr, (format, width, size, order)))


def quantized_rows(job: QuantizeJob, dtype: torch.dtype) -> QuantizedRows:
    """Only after the job's launch, since some formats' scales are converted here."""
    format, width = job.format.value, job.width.value
    data = job.data.view({"e4m3": E4M3, "int8": torch.int8}.get(format.element, torch.uint8))
    overall = job.static if format.element == "e2m1" else None
    return QuantizedRows(format, data, job.scales, dtype=dtype, global_scale=overall, columns=width)
