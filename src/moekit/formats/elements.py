"""Element types that several formats share: E4M3 bytes and E2M1 nibbles."""

import torch
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_MAX = 6.0

_BYTES = torch.arange(256, device="cpu")
_E4M3_TABLE = _BYTES.to(torch.uint8).view(E4M3).float()


def encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Finite values saturate. Infinities become NaN, so that they stay visible."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).masked_fill_(values.isinf(), torch.nan).to(E4M3)


def decode_e4m3(data: torch.Tensor) -> torch.Tensor:
    # The CPU's cast is not vectorised.
    return _look_up(_E4M3_TABLE, data.view(torch.uint8)) if data.is_cpu else data.float()


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Two uint8 codes a byte, the even column in the low nibble."""
    codes = functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(data: torch.Tensor, columns: int) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)[..., :columns]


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


_E2M1_PAIRS = _e2m1_values(unpack_nibbles(_BYTES, 512)).view(torch.int64)


def decode_e2m1(data: torch.Tensor, columns: int) -> torch.Tensor:
    if data.is_cpu and data.numel():
        return _look_up(_E2M1_PAIRS, data).view(torch.float32)[..., :columns]
    return _e2m1_values(unpack_nibbles(data, columns))


def _look_up(table: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, data.int().flatten()).view(data.shape)
