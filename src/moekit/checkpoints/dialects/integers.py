"""What the INT4 and INT8 dialects have in common, once their axes are in `[out, in]` order."""

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.scheme import blame, packed
from moekit.checkpoints.stored import Stored
from moekit.errors import MoEError
from moekit.formats.elements import unpack_nibbles
from moekit.formats.format import GROUP_SIZES, Format
from moekit.formats.weights import Weight

WORDS = (torch.int32,)
WHOLE_ROW = -1  # as a group size


def group_size(config: JsonConfig) -> int:
    """The columns that share a scale."""
    size = config.integer("group_size", least=WHOLE_ROW)
    if size != WHOLE_ROW and (not size or size % GROUP_SIZES[0]):
        raise config.refusal("group_size", f"a multiple of {GROUP_SIZES[0]}, or -1")
    return size


def midpoint(bits: int) -> int:
    """Codes in words are unsigned. This one means zero, unless there are zero points."""
    return 1 << bits - 1


def unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """`[..., n]` int32 as `[..., 32n / bits]` uint8 codes, the lowest bits first."""
    data = words.flatten().contiguous().view(torch.uint8)
    codes = data if bits == 8 else unpack_nibbles(data, 2 * len(data))
    return codes.view(*words.shape[:-1], 32 // bits * words.shape[-1])


def as_words(data: torch.Tensor) -> torch.Tensor:
    """`[..., 4n]` bytes as `[..., n]` int32. Flat, since a dimension of one may have any stride."""
    return data.flatten().contiguous().view(torch.int32).view(*data.shape[:-1], data.shape[-1] // 4)


def is_reordered(stored: Stored, part: str, group: int) -> bool:
    """Whether `part`, each column's group, is out of order, or is not at hand to tell."""
    order = stored.values(part).flatten()
    if order.is_meta:
        return True
    return not torch.equal(order.long(), _groups_in_order(len(order), group, order.device))


def integer_weight(
    stored: Stored,
    bits: int,
    group: int,
    words: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    order: torch.Tensor | None = None,
) -> Weight:
    """From `[out, in * bits / 32]` words, and `[out, groups]` scales and uint8 zero points.

    No format holds INT8's zero points, nor an `order` of the groups: such a weight comes unpacked.
    """
    columns = 32 // bits * words.shape[-1]
    size = columns if group == WHOLE_ROW else group
    groups = (*words.shape[:-1], -(-columns // max(size, 1)))
    for role, tensor in (("scale", scale), ("zero_point", zero_point)):
        if tensor is not None and tensor.shape != groups:
            problem = f"its {role} has shape {list(tensor.shape)}; expected {list(groups)}"
            raise blame(stored, f"{problem} as [out, groups]")
    if bits == 8 and zero_point is not None and order is None:
        order = _groups_in_order(columns, group, words.device)
    if order is not None:
        zero_point = torch.full_like(scale, midpoint(bits)) if zero_point is None else zero_point
        return _unpacked(stored, unpack_words(words, bits), scale, zero_point, order)
    if bits == 8:
        words = flip_sign(unpack_words(words, bits)).view(torch.int8)
        if group == WHOLE_ROW:
            return packed(stored, Format("int8"), words, scale)
    held = 128 if group == WHOLE_ROW else max(one for one in GROUP_SIZES if group % one == 0)

    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        """A wider group is several of the format's, with one scale."""
        if held == size:
            return tensor
        return tensor.repeat_interleave(-(-size // held), -1)[..., : -(-columns // held)]

    format = Format(f"int{bits}", group=held, zero_points=zero_point is not None)
    zero_point = None if zero_point is None else repeated(zero_point)
    return packed(stored, format, words, repeated(scale), zero_point=zero_point)


def flip_sign(codes: torch.Tensor) -> torch.Tensor:
    """Signed 8-bit codes as unsigned ones about the midpoint, or back. The result is uint8."""
    return codes.view(torch.uint8) ^ midpoint(8)


def _groups_in_order(columns: int, group: int, device: torch.device) -> torch.Tensor:
    return torch.arange(columns, device=device) // (columns if group == WHOLE_ROW else group)


def _unpacked(
    stored: Stored,
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    order: torch.Tensor,
) -> torch.Tensor:
    if not order.is_meta:
        if ((order < 0) | (order >= scale.shape[-1])).any():
            raise MoEError(f"{stored.name}: its g_idx names a group that has no scale")
        if not scale.isfinite().all() or not scale.any():
            raise blame(stored, "its scale is dead; expected finite, non-zero scales")
    return (codes.float() - zero_point[..., order.long()]) * scale[..., order.long()].float()
