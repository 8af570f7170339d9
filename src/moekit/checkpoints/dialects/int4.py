"""What the INT4 dialects have in common, once their axes are in `[out, in]` order."""

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.scheme import blame, packed
from moekit.checkpoints.stored import Stored
from moekit.errors import MoEError
from moekit.formats.elements import unpack_nibbles
from moekit.formats.format import GROUP_SIZES, Format
from moekit.formats.int4 import SYMMETRIC_ZERO
from moekit.formats.weights import Weight

WORDS = (torch.int32,)


def group_size(config: JsonConfig) -> int:
    """The columns that share a scale; -1 is a whole row."""
    size = config.integer("group_size", least=-1)
    if size != -1 and (not size or size % GROUP_SIZES[0]):
        raise config.refusal("group_size", f"a multiple of {GROUP_SIZES[0]}, or -1")
    return size


def int4_weight(
    stored: Stored,
    group: int,
    words: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    order: torch.Tensor | None = None,
) -> Weight:
    """From `[out, in / 8]` words, and `[out, groups]` scales and uint8 zero points.

    With `order`, each column's group, no format can hold the weight, and it comes unpacked.
    """
    columns = 8 * words.shape[-1]
    size = columns if group == -1 else group
    groups = (*words.shape[:-1], -(-columns // size))
    for role, tensor in (("scale", scale), ("zero_point", zero_point)):
        if tensor is not None and tensor.shape != groups:
            problem = f"its {role} has shape {list(tensor.shape)}; expected {list(groups)}"
            raise blame(stored, f"{problem} as [out, groups]")
    if order is not None:
        return _reordered(stored, words, scale, zero_point, order)
    held = 128 if group == -1 else max(one for one in GROUP_SIZES if group % one == 0)

    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        """A wider group is several of the format's, with one scale."""
        if held == size:
            return tensor
        return tensor.repeat_interleave(-(-size // held), -1)[..., : -(-columns // held)]

    format = Format("int4", group=held, zero_points=zero_point is not None)
    zero_point = None if zero_point is None else repeated(zero_point)
    return packed(stored, format, words, repeated(scale), zero_point=zero_point)


def _reordered(
    stored: Stored,
    words: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    order: torch.Tensor,
) -> torch.Tensor:
    if not order.is_meta:
        if ((order < 0) | (order >= scale.shape[-1])).any():
            raise MoEError(f"{stored.name}: its g_idx names a group that has no scale")
        if not scale.isfinite().all() or not scale.any():
            raise blame(stored, "its scale is dead; expected finite, non-zero scales")
    zero = SYMMETRIC_ZERO if zero_point is None else zero_point[..., order.long()]
    return (nibbles(words).float() - zero) * scale[..., order.long()].float()


def nibbles(words: torch.Tensor) -> torch.Tensor:
    """`[..., n]` int32 as `[..., 8n]` uint8, the lowest four bits first."""
    data = words.flatten().contiguous().view(torch.uint8)
    return unpack_nibbles(data, 2 * len(data)).view(*words.shape[:-1], 8 * words.shape[-1])
