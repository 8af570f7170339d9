"""The choices that change a layer's kernels or its activation quantization."""

from dataclasses import dataclass

from moekit.errors import require_choice, require_instance
from moekit.formats.format import Format

ROW_FORMATS = (
    "fp8-tensor",
    "fp8-token",
    "fp8-group128",
    "fp8-group32",
    "mxfp8",
    "nvfp4",
    "int8-token",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How experts run.

    Attributes:
        backend: "auto", "triton", "cpu", "reference" or a registered name.
        input_format: how both projections' inputs are quantized: a `Format` or its name, which is
            what it reads back as. "none" leaves them alone. "auto" may quantize them to FP8 where
            the weights are FP8 and that is faster; `explain` says when.
        batch_invariant: make a token's output bit-identical whatever shares its batch.
        check_ids: refuse ids below -1 or above the number of experts. It costs a host sync.
    """

    backend: str = "auto"
    input_format: Format | str = "auto"
    batch_invariant: bool = False
    check_ids: bool = False

    def __post_init__(self) -> None:
        require_instance("backend", self.backend, str)
        if isinstance(self.input_format, Format):
            # A variation of a preset is written with its keywords, and so is refused below.
            object.__setattr__(self, "input_format", str(self.input_format))
        require_choice("input_format", self.input_format, ("auto", "none", *ROW_FORMATS))
        require_instance("batch_invariant", self.batch_invariant, bool)
        require_instance("check_ids", self.check_ids, bool)
