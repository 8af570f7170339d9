"""Work on the tokens that rides along in the plan's launch, as planning leaves memory idle."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moekit.kernels.quantize import Rounding, blocks_of, quantize_block
from moekit.kernels.shuffle import shuffle_block

_VALUES = tl.constexpr(8192)  # a program


class Cargo(NamedTuple):
    """A rounding, a shuffle or nothing."""

    # Triton 3.6 loses the constants of a record that is the last field of another.
    rounding: Rounding = Rounding._make([None] * len(Rounding._fields))
    x: Any = None
    shuffled: Any = None
    width: Any = None  # constexpr

    def programs(self) -> int:
        if self.rounding.x is not None:
            return blocks_of(self.rounding, _VALUES.value)
        return 0 if self.x is None else -(-self.x.numel() // _VALUES.value)


NO_CARGO = Cargo()


def fits(job: Rounding) -> bool:
    return job.size.value <= _VALUES.value


@triton.jit
def carry(cargo: Cargo, program: tl.tensor, tokens: tl.tensor) -> None:
    if cargo.x is not None:
        shuffle_block(cargo.x, cargo.shuffled, program, tokens * cargo.width, _VALUES)
    elif cargo.rounding.x is not None:
        quantize_block(cargo.rounding, program, tokens, _VALUES)
