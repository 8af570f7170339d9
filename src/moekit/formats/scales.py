"""Scale encodings and layouts that other libraries' kernels expect."""

import torch
from torch.nn import functional

from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor

__all__ = [
    "decode_ue8m0",
    "encode_ue8m0",
    "pack_ue8m0",
    "swizzle",
    "unpack_ue8m0",
    "unswizzle",
]

UE8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
UE8M0_NAN = 255


def encode_ue8m0(scale: torch.Tensor) -> torch.Tensor:
    """Round positive scales up to a power of two, as bytes: `e` means `2 ** (e - 127)`.

    Finite scales land in [1, 254]. Infinity and NaN become 255, which means NaN.
    """
    require_tensor("scale", scale, FLOAT_DTYPES)
    bits = scale.float().view(torch.int32)
    exponent = ((bits >> 23 & 0xFF) + ((bits & 0x7FFFFF) != 0)).clamp(1, 254)
    return exponent.masked_fill(~scale.isfinite(), UE8M0_NAN).to(torch.uint8)


def decode_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    """UE8M0 bytes as fp32, exactly."""
    exponents = _as_bytes(exponents)
    # Byte 0 is 2^-127, a subnormal, whose bit lies in the mantissa.
    bits = (exponents.int() << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).masked_fill(exponents == UE8M0_NAN, torch.nan)


def pack_ue8m0(exponents: torch.Tensor) -> torch.Tensor:
    """`[..., n]` bytes to `[..., ceil(n / 4)]` int32, the first of four in the low byte."""
    exponents = _as_bytes(exponents)
    if not exponents.dim():
        raise MoEError("exponents has shape []; expected [..., groups]")
    padded = functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*padded.shape[:-1], padded.shape[-1] // 4)


def unpack_ue8m0(words: torch.Tensor, count: int) -> torch.Tensor:
    """The inverse of `pack_ue8m0`, for `count` bytes a row. `words` may be column-major."""
    require_tensor("words", words, (torch.int32,))
    require_integer("count", count, least=0)
    if words.shape[-1:] != (width := -(-count // 4),):
        raise MoEError(f"words has shape {list(words.shape)}; expected [..., {width}]")
    shifts = torch.arange(0, 32, 8, device=words.device)
    return (words[..., None] >> shifts & 0xFF).to(torch.uint8).flatten(-2)[..., :count]


def swizzle(scale: torch.Tensor) -> torch.Tensor:
    """`[..., rows, columns]` scales in Blackwell's 128x4 tile order, zero-padded to whole tiles."""
    require_instance("scale", scale, torch.Tensor)
    if scale.dim() < 2:
        raise MoEError(f"scale has shape {list(scale.shape)}; expected [..., rows, columns]")
    *batch, rows, columns = scale.shape
    padded = scale.new_zeros(*batch, rows + -rows % 128, columns + -columns % 4)
    padded[..., :rows, :columns] = scale
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))
    return tiles.transpose(-4, -2).reshape(padded.shape)


def unswizzle(swizzled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The inverse of `swizzle`, for scales that were `[..., rows, columns]`."""
    require_instance("swizzled", swizzled, torch.Tensor)
    padded = (rows + -rows % 128, columns + -columns % 4)
    if swizzled.shape[-2:] != padded:
        raise MoEError(f"swizzled has shape {list(swizzled.shape)}; expected it to end in {padded}")
    tiles = swizzled.reshape(*swizzled.shape[:-2], padded[0] // 128, padded[1] // 4, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(swizzled.shape)[..., :rows, :columns]


def _as_bytes(exponents: torch.Tensor) -> torch.Tensor:
    require_tensor("exponents", exponents, UE8M0_DTYPES)
    return exponents.view(torch.uint8)
