"""Which asynchronous copies leave L2 first, and which last.

Weights that are read once would push out the rows that are wanted again. Triton has no such hint
for these copies, so kernels mark them, and the marked ones are rewritten in the PTX. A hint changes
no value, and PTX with no mark is left as it is.
"""

import re

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels import triton_compat

_MARKED = re.compile(r"// moekit: evict (first|last).*?(?=// moekit: evict|\Z)", re.DOTALL)
_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.cg\.shared\.global) \[ (%r\d+) \+ 0 \](.*);")
_TMA_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.bulk\.tensor\S*::bytes)( .*);")


@triton.constexpr_function
def _mark(when: str) -> str:
    return f"// moekit: evict {when} $0"


@triton.jit
def evict(when: tl.constexpr, wanted: tl.constexpr) -> None:
    """If `wanted`, what is copied from here on leaves "first", "last" or "as usual"."""
    if wanted and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        tl.inline_asm_elementwise(_mark(when), "=r", [], tl.int32, is_pure=False, pack=1)


def _with_hints(marked: re.Match[str]) -> str:
    start = f"{{ .reg .b64 policy; createpolicy.fractional.L2::evict_{marked[1]}.b64 policy, 1.0; "
    ptx = _TMA_COPY.sub(start + r"\1\2.L2::cache_hint\3, policy; }", marked[0])
    # The mask changes no address. Without it ptxas can add a uniform register to the address, and
    # then emits an illegal instruction.
    start += r".reg .b32 target; and.b32 target, \3, 0xffffff; "
    return _COPY.sub(start + r"\1\2.L2::cache_hint [target]\4, policy; }", ptx)


triton_compat.rewrite_ptx(lambda ptx: _MARKED.sub(_with_hints, ptx))
