"""Compiling real launches with no GPU, and reading their machine code."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moekit.backends.triton.backend import TritonBackend
from moekit.tuning.records import Gpu

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@contextlib.contextmanager
def compiling_for(architecture):
    """Launches compile instead of running. Gives the list of kernels so far."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton's caches are by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    gpu = Gpu("offline", architecture, 132, SHARED_BYTES.get(architecture, 99 << 10))
    kernels, run = [], JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        compiled = run(function, *arguments, warmup=True, **options)
        if not warmup:
            kernels.append(compiled)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("moekit.backends.triton.backend.gpu_of", lambda device: gpu),
    ):
        yield kernels


@contextlib.contextmanager
def looking_up():
    """Launches stop short of compiling. Gives each kernel and key that they ask Triton for."""
    asked, run = set(), JITFunction.run

    def note(function, key, *rest):
        asked.add((function.__name__, key))

    def look_up(function, *arguments, warmup, **options):
        # Kernels that another test has compiled must not hide a miss.
        with mock.patch.dict(function.device_caches[90][0], clear=True):
            run(function, *arguments, warmup=True, **options)

    with (
        compiling_for(90),
        mock.patch.multiple(JITFunction, run=look_up, _do_compile=note),
        mock.patch.object(TritonBackend, "declines", return_value=None),
    ):
        yield asked


def disassemble(kernel):
    """(address, instruction) pairs, without predicates."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        sass = subprocess.check_output([tool, "-sass", cubin.name], text=True)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", sass)
    return [(int(address, 16), text) for address, text in lines]


def loops_of(code):
    """The instructions of each."""
    branches = ((end, re.match(r"BRA.*0x([0-9a-f]+)", text)) for end, text in code)
    spans = [(int(target[1], 16), end) for end, target in branches if target]
    return [[text for address, text in code if start <= address <= end] for start, end in spans]


def count_spills(code):
    return sum(text.startswith(("STL", "LDL")) for _, text in code)


def count_odd_descriptors(code):
    """A descriptor takes a pair of registers, so these are illegal instructions."""
    return sum(bool(re.search(r"\bdesc\[UR\d*[13579]\]", text)) for _, text in code)


def count_operand_hazards(code):
    """Writes, in loops, to the left operand's registers of a WGMMA that may still be pending."""
    hazards = 0
    for body in loops_of(code):
        committed, current = [], set()
        for text in body * 2:
            if mma := re.match(r"[HQI]GMMA\S+ R\d+, R(\d+)", text):
                current |= set(range(int(mma[1]), int(mma[1]) + 4))
                if "gsb0" in text:
                    committed, current = [*committed, current], set()
            elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
                committed = committed[max(0, len(committed) - int(wait[1], 16)) :]
            elif write := re.match(r"(\S+) R(\d+),", text):
                width = 4 if ".128" in write[1] else 2 if re.search(r"\.64|WIDE", write[1]) else 1
                written = range(int(write[2]), int(write[2]) + width)
                hazards += not current.union(*committed).isdisjoint(written)
    return hazards
