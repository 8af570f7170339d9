"""The choices that change a layer's kernels or its rounding."""

from dataclasses import dataclass

from moekit.errors import require_choice, require_instance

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
        input_format: how both projections' inputs are rounded. "none" leaves them alone. "auto"
            may round to FP8 where the weights are FP8 and that is faster; `explain` says when.
        batch_invariant: make a token's output bit-identical whatever shares its batch.
        check_ids: refuse ids below -1 or above the number of experts. It costs a host sync.
    """

    backend: str = "auto"
    input_format: str = "auto"
    batch_invariant: bool = False
    check_ids: bool = False

    def __post_init__(self) -> None:
        require_instance("backend", self.backend, str)
        require_choice("input_format", self.input_format, ("auto", "none", *ROW_FORMATS))
        require_instance("batch_invariant", self.batch_invariant, bool)
        require_instance("check_ids", self.check_ids, bool)
