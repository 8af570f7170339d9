"""The GEMM's prologue, fused into the permutation's launch, which leaves memory idle."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moekit.kernels.planes import store_planes
from moekit.kernels.quantize import QuantizeJob, blocks_of, quantize_block
from moekit.kernels.shuffle import PAIRS, shuffle_block

_VALUES = tl.constexpr(8192)  # a program


class Prologue(NamedTuple):
    """What happens to the tokens before the up GEMM: quantization, a shuffle or nothing."""

    # Triton 3.6 loses the constants of a record that is the last field of another.
    quantize: QuantizeJob = QuantizeJob._make([None] * len(QuantizeJob._fields))
    x: Any = None
    shuffled: Any = None
    width: Any = None  # constexpr
    planes: Any = None  # constexpr: the shuffle is into this many, and not into Hopper's order

    def programs(self) -> int:
        if self.quantize.x is not None:
            return blocks_of(self.quantize, _VALUES.value)
        return 0 if self.x is None else -(-self.x.numel() // _VALUES.value)


NO_PROLOGUE = Prologue()


def fits(job: QuantizeJob) -> bool:
    return job.size.value <= _VALUES.value


@triton.jit
def run_prologue(prologue: Prologue, program: tl.tensor, tokens: tl.tensor) -> None:
    if prologue.planes is not None:
        values = tokens * prologue.width
        store_planes(
            prologue.x, prologue.shuffled, program, values, _VALUES, prologue.width, prologue.planes
        )
    elif prologue.x is not None:
        values = tokens * prologue.width
        shuffle_block(prologue.x, prologue.shuffled, program, values, _VALUES, PAIRS)
    elif prologue.quantize.x is not None:
        quantize_block(prologue.quantize, program, tokens, _VALUES)
