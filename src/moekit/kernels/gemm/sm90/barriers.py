"""Control over barriers that Gluon does not give."""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels import triton_compat

# It ends with its basic block too, as LLVM may lay out any other behind that.
_MARKED = re.compile(r"// moekit: no barriers.*?(?=// moekit: barriers|\$L__BB|\Z)", re.DOTALL)
_BARRIER = re.compile(r"\bbar(rier)?\.sync\s[^;]*;")


@gluon.jit
def automatic_barriers(wanted: gl.constexpr) -> None:
    """Whether Triton's own barriers stay, from here on. If they all do, a kernel is only slower.

    Some keep warpgroups in step for no need: Triton takes any two uses of one array of mbarriers
    for a race. It may count on a dropped barrier for other hazards, so add those by hand.
    """
    mark: gl.constexpr = "// moekit: barriers $0" if wanted else "// moekit: no barriers $0"
    gl.inline_asm_elementwise(mark, "=r", [], gl.int32, False, 1)


def drop_marked_barriers(ptx: str) -> str:
    return _MARKED.sub(lambda marked: _BARRIER.sub("", marked[0]), ptx)


triton_compat.rewrite_ptx(drop_marked_barriers)


@gluon.jit
def _warpgroup() -> gl.tensor:
    return gl.inline_asm_elementwise(
        "mov.u32 $0, %tid.x; shr.u32 $0, $0, 7;", "=r", [], gl.int32, True, 1
    )


# Ping-pong, as in CUTLASS: a program's first two warpgroups take turns on the tensor cores. Left
# alone they would share them, finish together, and leave them idle together. Each waits at a named
# barrier of its own, 14 or 15, which are far above those that Triton gives out.


@gluon.jit
def await_turn() -> None:
    gl.inline_asm_elementwise(
        "bar.sync $1, 256; // $0", "=r,r", [14 + _warpgroup()], gl.int32, False, 1
    )
    automatic_barriers(False)  # the other warpgroup could not reach one during this turn


@gluon.jit
def pass_turn() -> None:
    automatic_barriers(True)
    gl.inline_asm_elementwise(
        "bar.arrive $1, 256; // $0", "=r,r", [15 - _warpgroup()], gl.int32, False, 1
    )


@gluon.jit
def start_turns() -> None:
    if _warpgroup() == 1:
        pass_turn()


@gluon.jit
def end_turns() -> None:
    if _warpgroup() == 0:
        await_turn()
