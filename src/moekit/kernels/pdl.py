"""Programmatic dependent launch (PDL): from Hopper on, a kernel starts while the last one drains.

Every program waits for the previous kernel and only then lets the next one start; the other order
is up to 30% slower at small sizes. So before its wait a program may read what was written two or
more kernels ago, past L1 (".cg"), which could be stale. It writes nothing until it has waited.
The two exceptions give their own reasons: `permute`'s prologue and `gemm.sm90.tile_dependency`.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels.cache_key import SOURCE_DIGEST


@triton.jit
def emit_ptx(instructions: tl.constexpr) -> None:
    """PTX, from Hopper on. It has to name `$0`, which is a result that nothing reads."""
    # Every kernel that takes records comes through here, which puts the digest in its cache key.
    tl.static_assert(SOURCE_DIGEST != "")
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(instructions, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def pdl_wait() -> None:
    emit_ptx("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")


@triton.jit
def pdl_wait_and_hold() -> None:
    """The next kernel starts only when every program of this one has ended."""
    emit_ptx("griddepcontrol.wait; // $0")


@triton.jit
def pdl_launch_dependents() -> None:
    """Without waiting. The next kernel may then rely only on what this one could at its start."""
    emit_ptx("griddepcontrol.launch_dependents; // $0")


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """From Hopper on, their lines start to move into L2, for a later kernel."""
    if cuda_capability_geq(9, 0):
        instruction: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """A launch's `launch_pdl`."""
    on_gpu = device.type != "cpu" and torch.cuda.is_available()
    return on_gpu and torch.cuda.get_device_capability(device.index)[0] >= 9
