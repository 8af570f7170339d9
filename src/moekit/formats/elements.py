"""Element types that several formats share: E4M3 bytes and E2M1 nibbles."""

import torch
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_MAX = 6.0


def encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Finite values saturate. Infinities become NaN, so that they stay visible."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).masked_fill_(values.isinf(), torch.nan).to(E4M3)


def holds_nan(data: torch.Tensor) -> bool:
    """Whether any E4M3 code is one of the two NaNs, 0x7F and 0xFF. It syncs."""
    if not data.numel():
        return False
    return bool(data.view(torch.int8).amax() == 0x7F or data.view(torch.uint8).amax() == 0xFF)


def decode_e4m3(data: torch.Tensor) -> torch.Tensor:
    if not data.is_cpu or torch.compiler.is_compiling() or holds_nan(data):
        return data.float()
    # The CPU's cast is not vectorised. In these bits of an fp16, a code reads as 2^-8 of its value.
    bits = data.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(2.0**8)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Two uint8 codes a byte, the even column in the low nibble."""
    codes = functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(data: torch.Tensor, columns: int) -> torch.Tensor:
    # Interleaving inside 16-bit words is several times faster than stacking two planes.
    words = data.to(torch.int16, memory_format=torch.contiguous_format)
    return words.bitwise_or_(words << 4).bitwise_and_(0x0F0F).view(torch.uint8)[..., :columns]


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Packed codes for 0, 0.5, 1, 1.5, 2, 3, 4, 6 and a sign. Ties go to the even code."""
    size = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += size >= midpoint if below % 2 else size > midpoint
    return pack_nibbles(codes)


def _e2m1_values(codes: torch.Tensor) -> torch.Tensor:
    # In these bits of an fp16, a code reads as its value times 2^-14.
    bits = (codes.short() & 7) << 9 | (codes.short() & 8) << 12
    return bits.view(torch.float16).float() * 2.0**14


# Each byte's two fp32 values as one word, so that one look-up fetches both.
_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
_E2M1_PAIRS = _e2m1_values(unpack_nibbles(_BYTES, 512)).view(torch.int64)


def decode_e2m1(data: torch.Tensor, columns: int) -> torch.Tensor:
    if data.is_cpu and data.numel():
        pairs = _E2M1_PAIRS.index_select(0, data.int().flatten())
        return pairs.view(torch.float32).view(*data.shape[:-1], -1)[..., :columns]
    return _e2m1_values(unpack_nibbles(data, columns))
