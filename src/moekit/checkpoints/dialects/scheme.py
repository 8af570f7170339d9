"""What a quantization dialect provides, and the steps that several of them share."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.stored import DATA_PARTS, INPUT_SCALES, Stored
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.format import GROUP_SIZES, Format
from moekit.formats.tensors import QuantizedWeight
from moekit.formats.weights import Weight

# How the dialects spell each tensor of a `QuantizedWeight`, for messages. The order matters.
_SPELLINGS = {
    "global_scale": ("weight_global_scale", "weight_scale_2"),
    "zero_point": ("weight_zero_point", "qzeros"),
    "scale": ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "scales"),
    "data": DATA_PARTS,
}


@dataclass(frozen=True)
class Scheme:
    """How one module is stored. As it stands, it reads a weight and its scale.

    Attributes:
        inputs: how the checkpoint's authors quantize activations: "none", "dynamic", or the format
            of the static scale that they calibrated, "fp8-tensor" or "nvfp4".
    """

    format: Format
    inputs: str = "none"

    def read(self, stored: Stored) -> Weight:
        """`[..., out, in]`: a view of the stored tensors, where their layout allows."""
        data = stored.take("weight")
        return packed(stored, self.format, data, stored.take(self.scale_part(stored)))

    def scale_part(self, stored: Stored) -> str:
        return stored.spelling("weight_scale", *_SPELLINGS["scale"])

    def input_scale(self, stored: Stored) -> tuple[str, torch.Tensor]:
        """The static multiplier's label and value."""
        part = stored.spelling(*INPUT_SCALES)
        scale = stored.take(part, FLOAT_DTYPES).float()
        return stored.label(part), scale.reciprocal() if part == "input_global_scale" else scale

    def pass_over_input_scale(self, stored: Stored) -> None:
        """Whether it is read depends on the layer's options, so having it is never an error."""
        stored.used.add(stored.spelling(*INPUT_SCALES))


class Dialect(abc.ABC):
    """One `quantization_config`. The tensors say whether a module is packed; this says how."""

    methods: ClassVar[tuple[str, ...]]  # the values of `quant_method` that it answers to

    def __init__(self, config: JsonConfig) -> None:
        self.config = config
        self.name = config.text("quant_method")

    @abc.abstractmethod
    def scheme(self, stored: Stored) -> Scheme | None:
        """None for a module that the config leaves unquantized."""


def take_null_zero_point(stored: Stored) -> None:
    """Symmetric weights may be saved with zero points, which then have to be zero."""
    if "weight_zero_point" in stored.names:
        zeros = stored.take("weight_zero_point")
        if not zeros.is_meta and zeros.float().any():
            raise MoEError(
                f"{stored.label('weight_zero_point')} is not zero; expected symmetric weights"
            )


def blame(stored: Stored, problem: object) -> MoEError:
    """A format's complaint about its "scale" or its "data", under that tensor's stored name."""
    subject = str(problem).partition(";")[0].partition(" has ")[0]
    for role, parts in _SPELLINGS.items():
        if role in subject and (part := stored.spelling(*parts)) in stored.names:
            return MoEError(f"{stored.label(part)}: {problem}")
    return MoEError(f"{stored.name}: {problem}")


def packed(
    stored: Stored,
    format: Format,
    data: torch.Tensor,
    scale: torch.Tensor,
    *,
    global_scale: torch.Tensor | None = None,
    zero_point: torch.Tensor | None = None,
) -> QuantizedWeight:
    # A lone scale may be stored as [1], even for stacked experts.
    if format.group == (None, None) and scale.numel() == 1:
        scale = scale.reshape(())
    if global_scale is not None and global_scale.numel() == 1:
        global_scale = global_scale.reshape(())
    try:
        return QuantizedWeight(
            format, data, scale, global_scale=global_scale, zero_point=zero_point
        )
    except MoEError as error:
        raise blame(stored, error) from None


def fp8_blocks(config: JsonConfig, key: str) -> Format:
    """The FP8 format whose scales cover the `[rows, columns]` that `key` gives."""
    rows, columns = (*config.sequence(key, int), 0, 0)[:2]
    if rows == columns and columns in GROUP_SIZES:
        return Format("fp8-block", group=columns)
    if rows == 1 and columns in (32, 128):
        return Format(f"fp8-group{columns}")
    raise config.refusal(key, "square blocks of 32, 64 or 128, or [1, 32] or [1, 128]")
