"""Run the CPU kernels on any instruction set: natively if possible, or else emulated.

Only the intrinsics are replaced, by loops that follow Intel's description of each. LLVM lowers the
rest, such as wide vectors and masked loads, to what this processor has.
"""

import dataclasses

import pytest

from moekit.kernels.cpu import amx, compiler, isa, vectors
from moekit.kernels.cpu.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    concatenate,
    load,
    loop,
    size_of,
    stack,
    store,
    zeros,
)


def hold_to(name, monkeypatch):
    """Make the layers that are built from now on use the instruction set of that name."""
    [wanted] = [one for one in isa.INSTRUCTION_SETS if one.name == name]
    if wanted not in isa.supported():
        if isa.AVX2 not in isa.supported():
            pytest.skip("the emulation needs AVX2")
        # Another name, so that a process never mistakes these kernels for the real ones.
        wanted = dataclasses.replace(wanted, name=f"emulated {name}")
        target = compiler._target(isa.AVX2)
        monkeypatch.setattr(compiler, "_target", lambda _: target)
        for function in (look_up, look_up_bytes, pair_to_bf16, dot_bf16, dot_quads):
            monkeypatch.setattr(vectors, function.__name__, function)
        monkeypatch.setattr(amx, "tile_instruction", TileRegisters().run)
    monkeypatch.setattr(isa, "best", lambda: wanted)


def spilled(vector):
    address = stack(64)
    store(address, vector)
    return address


def look_up(table, indexes):
    size, entries, result = size_of(table.element), spilled(table), spilled(indexes)
    for address in loop(result, result + 64, size):
        index = load(address, I8).to(I64) & table.lanes - 1
        store(address, load(entries + index * size, table.element))
    return load(result, table.element, table.lanes)


def look_up_bytes(table, indexes):
    return look_up(concatenate([table] * 4), indexes)


def dot_quads(unsigned, signed, accumulator):
    products = unsigned.to(I32, signed=False) * signed.to(I32)
    return sum((products.shuffle(range(byte, 64, 4)) for byte in range(4)), accumulator)


def pair_to_bf16(first, second):
    return vectors.to_bf16(first).shuffle(range(32), vectors.to_bf16(second))


def dot_bf16(a, b, accumulator):
    a, b = a.view(I32), b.view(I32)
    odd = (a & ~0xFFFF).view(F32) * (b & ~0xFFFF).view(F32)
    return accumulator + odd + (a << 16).view(F32) * (b << 16).view(F32)


class TileRegisters:
    def run(self, name, *registers, address=None):
        if name == "ldtilecfg":
            self.memory = stack(8 * 1024)
        if not registers:
            return
        tile, *operands = (self.memory + 1024 * register for register in registers)
        for row in loop(0, 1024, 64):
            if name == "tilezero":
                store(tile + row, zeros(16))
            elif name.startswith("tileloadd"):
                store(tile + row, load(address + row, I16, 32))
            elif name == "tilestored64":
                store(address + row, load(tile + row, F32, 16))
            else:
                assert name == "tdpbf16ps"
                left, right = operands
                for pair in loop(0, 16):
                    a = load(left + row + 4 * pair, I32).broadcast(16)
                    b = load(right + 64 * pair, I32, 16)
                    store(tile + row, dot_bf16(a, b, load(tile + row, F32, 16)))
