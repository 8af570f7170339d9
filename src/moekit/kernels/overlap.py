"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it drains.

Every program waits for the previous kernel and only then lets the next one start; the other order
was up to 30% slower at small sizes. So before its wait a program may read what was written two or
more kernels ago, past L1 (".cg"), which could be stale. It writes nothing until it has waited.
The two exceptions give their own reasons: `planner`'s cargo and `hopper.handover`.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moekit.kernels import hooks  # noqa: F401 (here, as every kernel imports this file)


@triton.jit
def instruct(instructions: tl.constexpr) -> None:
    """From Hopper on. They have to name `$0`, which is a result that nothing reads."""
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(instructions, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_previous() -> None:
    instruct("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")


@triton.jit
def start_next() -> None:
    """Without waiting. The next kernel may then rely only on what this one could at its start."""
    instruct("griddepcontrol.launch_dependents; // $0")


@functools.cache
def overlaps(device: torch.device) -> bool:
    """A launch's `launch_pdl`."""
    on_gpu = device.type != "cpu" and torch.cuda.is_available()
    return on_gpu and torch.cuda.get_device_capability(device.index)[0] >= 9
