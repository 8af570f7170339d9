"""Vector operations that several kernels share, with the instructions that x86 has for them."""

from collections.abc import Sequence

from llvmlite import ir

from moekit.kernels.cpu.language import (
    F32,
    I16,
    I32,
    Value,
    concatenate,
    instruction_set,
    intrinsic,
    vector_of,
    where,
)


class _BFloat16(ir.Type):  # type: ignore[misc]
    """Only the intrinsics' signatures need it. Elsewhere bf16 values are 16-bit integers."""

    width = 16

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat16()


def look_up(table: Value, indexes: Value) -> Value:
    """`table[index % table.lanes]` for each lane, in 512 bits of fp32 or bf16."""
    name = "sf" if table.element == F32 else "hi"
    return intrinsic(f"llvm.x86.avx512.permvar.{name}.512", table.ir.type, table, indexes)


def look_up_bytes(table: Value, indexes: Value) -> Value:
    """`table[index]` for each byte of a vector, in a table of 16."""
    if instruction_set().has("avx2"):
        name = "llvm.x86.avx2.pshuf.b" if indexes.lanes == 32 else "llvm.x86.avx512.pshuf.b.512"
        tables = concatenate([table] * (indexes.lanes // 16))
        return intrinsic(name, indexes.ir.type, tables, indexes)
    # LLVM knows this pattern as one instruction, such as NEON's TBL.
    halves = indexes.split(16)
    return concatenate([vector_of([table[half[lane]] for lane in range(16)]) for half in halves])


def to_integer(values: Value) -> Value:
    """Rounded to nearest, for sizes below 2^22. Adding 1.5 * 2^23 leaves that in the low bits."""
    return (values + 1.5 * 2**23).view(I32) - 0x4B400000


def from_bf16(words: Value) -> Value:
    return (words.to(I32, signed=False) << 16).view(F32)


def to_bf16(values: Value) -> Value:
    """Rounded to nearest even."""
    bits = values.view(I32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(values.equals(values), rounded, 0x7FC0).to(I16)


def pair_to_bf16(first: Value, second: Value) -> Value:
    """`to_bf16` of two vectors in one AVX-512 BF16 instruction, which flushes subnormals."""
    returns = ir.VectorType(_BF16, 32)
    return intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", returns, second, first).view(I16)


def dot_bf16(a: Value, b: Value, accumulator: Value) -> Value:
    """Add the products of two neighbouring bf16 lanes to each fp32 lane."""
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return intrinsic(name, accumulator.ir.type, accumulator, a.view(_BF16), b.view(_BF16))


def dot_bytes(unsigned: Value, signed: Value) -> Value:
    """Each 16-bit lane is the sum of two neighbouring bytes' products. It needs AVX2."""
    return intrinsic("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), unsigned, signed)


def dot_words(a: Value, b: Value) -> Value:
    """Likewise from 16-bit lanes to 32-bit ones."""
    return intrinsic("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), a, b)


def dot_quads(unsigned: Value, signed: Value, accumulator: Value) -> Value:
    """Add the products of four neighbouring bytes to each 32-bit lane. It needs VNNI."""
    operands = accumulator, unsigned.view(I32), signed.view(I32)
    return intrinsic("llvm.x86.avx512.vpdpbusd.512", accumulator.ir.type, *operands)


def sum_lanes(vectors: Sequence[Value]) -> Value:
    """A vector of each vector's sum, for a power of two of them."""
    # Each round adds neighbouring lanes, of two vectors at a time while there are two.
    count, sums = len(vectors), list(vectors)
    while len(sums) > 1:
        even, odd = (range(start, 2 * sums[0].lanes, 2) for start in (0, 1))
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    [total] = sums
    while total.lanes > count:
        total = total.shuffle(range(0, total.lanes, 2)) + total.shuffle(range(1, total.lanes, 2))
    return total


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square matrix."""
    size, half = len(rows), len(rows) // 2
    zipped = [lane + size * side for lane in range(size) for side in (0, 1)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle(lanes, b) for a, b in pairs for lanes in (zipped[:size], zipped[size:])]
    return list(rows)
