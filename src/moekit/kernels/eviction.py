"""What leaves L2 first, what last, and what never reaches memory.

Weights that are read once would push out the rows that are wanted again. Triton has no such hint
for asynchronous copies, so kernels mark them, and the marked ones are rewritten in the PTX. A hint
changes no value, and PTX with no mark is left as it is.
"""

import re

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels import triton_compat

_MARKED = re.compile(r"// moekit: evict (first|last).*?(?=// moekit: evict|\Z)", re.DOTALL)
_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.cg\.shared\.global) \[ (%r\d+) \+ 0 \](.*);")
_TMA_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.bulk\.tensor\S*(?:::bytes|\.bulk_group))( .*);")
_LINE = tl.constexpr(128)  # bytes
_DISCARD = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; } // $0"
)


@triton.constexpr_function
def _mark(when: str) -> str:
    return f"// moekit: evict {when} $0"


@triton.jit
def evict(when: tl.constexpr, wanted: tl.constexpr) -> None:
    """If `wanted`, what is copied from here on leaves "first", "last" or "as usual"."""
    if wanted and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        tl.inline_asm_elementwise(_mark(when), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def discard(start: tl.tensor, stop: tl.tensor, live: tl.tensor, most: tl.constexpr) -> None:
    """Drop runs of up to `most` bytes from L2 unwritten, which leaves their values undefined.

    A line that a run shares with its neighbour stays.
    """
    if cuda_capability_geq(8, 0):
        lines: tl.constexpr = triton.next_power_of_2(triton.cdiv(most, _LINE))
        first = start.to(tl.int64) + (_LINE - 1) & -_LINE
        line = first[:, None] + _LINE * tl.arange(0, lines)[None, :]
        whole = live[:, None] & (line + _LINE <= stop.to(tl.int64)[:, None])
        tl.inline_asm_elementwise(
            _DISCARD, "=r,l,r", [line, whole.to(tl.int32)], tl.int32, False, 1
        )


def _with_hints(marked: re.Match[str]) -> str:
    start = f"{{ .reg .b64 policy; createpolicy.fractional.L2::evict_{marked[1]}.b64 policy, 1.0; "
    ptx = _TMA_COPY.sub(start + r"\1\2.L2::cache_hint\3, policy; }", marked[0])
    # The mask changes no address. Without it ptxas can add a uniform register to the address, and
    # then emits an illegal instruction.
    start += r".reg .b32 target; and.b32 target, \3, 0xffffff; "
    return _COPY.sub(start + r"\1\2.L2::cache_hint [target]\4, policy; }", ptx)


triton_compat.rewrite_ptx(lambda ptx: _MARKED.sub(_with_hints, ptx))
