"""Weights from their standard layout to registers.

A kernel walks along a row a step at a time, which is eight vectors of fp32. Within a step the
columns come in whatever order is cheapest to decode, and the activations are packed to match, so
the weights need no repacking. For 4-bit codes on AVX-512, shifting the loaded words by 4j bits
gives vector j:

    a 32-bit word, high bits first    | c7 | c6 | c5 | c4 | c3 | c2 | c1 | c0 |
    vector j                          columns j, 8 + j, 16 + j, ..., 120 + j
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.isa import InstructionSet
from moekit.kernels.cpu.language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Fields,
    Type,
    Value,
    at_least,
    concatenate,
    constant,
    instruction_set,
    load,
    load_first,
    loop,
    size_of,
    when,
)

VECTORS = 8  # of fp32, in a step

_STORED_AS = {
    **{"float32": F32, "float16": F16, "bfloat16": I16},
    **dict.fromkeys(("e4m3", "ue8m0", "int8", "int4", "e2m1"), I8),
}
ELEMENTS = ("float32", "float16", "bfloat16", "e4m3", "int8", "int4", "e2m1")
SCALE_TYPES = ("float32", "float16", "bfloat16", "e4m3", "ue8m0")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def step_columns(isa: InstructionSet) -> int:
    return VECTORS * isa.lanes


@dataclass(frozen=True)
class Encoding:
    """All that a kernel is specialised on. Sizes and strides are arguments.

    A scale for a whole row or matrix is no part of it, since that multiplies the sums.
    """

    element: str
    scale_type: str | None = None
    group_rows: int = 1
    group_columns: int = 0
    zero_points: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "e2m1") else 8 * size_of(_STORED_AS[self.element])

    @property
    def scale_size(self) -> int:
        return 0 if self.scale_type is None else size_of(_STORED_AS[self.scale_type])

    @property
    def gain(self) -> int:
        """What the sums must be multiplied by, since E4M3 decodes to 1/256 of its value."""
        return 256 ** [self.element, self.scale_type].count("e4m3")

    @property
    def table(self) -> list[float]:
        """The value of each 4-bit code."""
        if self.element == "e2m1":
            return [*_E2M1, *(-value for value in _E2M1)]
        return [float(code if self.zero_points else code - 8) for code in range(16)]

    def fp32_columns(self) -> list[list[int]]:
        """The column within a step of each lane of `WeightStep.codes`."""
        lanes = instruction_set().lanes
        if self.bits == 4 and lanes == 16:
            return [[8 * lane + j for lane in range(lanes)] for j in range(VECTORS)]
        if self.bits == 4:
            return [
                [
                    32 * (lane // 4) + 16 * half + 4 * (lane % 4) + 2 * byte + nibble
                    for lane in range(8)
                ]
                for half in (0, 1)
                for nibble in (0, 1)
                for byte in (0, 1)
            ]
        if self.element == "bfloat16":
            starts = (2 * lanes * pair + odd for pair in range(VECTORS // 2) for odd in (0, 1))
            return [[start + 2 * lane for lane in range(lanes)] for start in starts]
        return [[lanes * j + lane for lane in range(lanes)] for j in range(VECTORS)]

    def bf16_columns(self) -> list[list[int]]:
        """Likewise for `WeightStep.bf16`."""
        order = list(range(32))
        if self.bits == 4:
            order = [4 * word + nibble for nibble in range(4) for word in range(8)]
        elif self.is_exact_in_bf16:
            order = [lane + 16 * half for lane in range(16) for half in (0, 1)]
        return [[32 * j + column for column in order] for j in range(VECTORS // 2)]

    @property
    def is_exact_in_bf16(self) -> bool:
        return self.bits == 8 and self.scale_type is None


def to_fp32(stored: Value, kind: str) -> Value:
    """Of a type of 8 bits or more."""
    if kind == "bfloat16":
        return vectors.from_bf16(stored)
    if kind == "e4m3":
        # In these bits of an fp16, a code reads as 1/256 of its value.
        return (stored.to(I16) << 7 & ~0x4000).view(F16).to(F32)
    if kind == "ue8m0":
        # Byte 0 is 2^-127, which is subnormal in fp32.
        return at_least(stored.to(I32, signed=False) << 23, 1 << 22).view(F32)
    return stored.to(F32)


def steps(start: Value, stop: Value) -> Iterator[tuple[Value, Value | None]]:
    """Each step's first column. A last, short step also gives its length, and has its own code."""
    step = step_columns(instruction_set())
    whole = stop & -step
    for column in loop(start, whole, step):
        yield column, None
    with when(whole < stop):
        yield whole, stop - whole


class WeightRow:
    """Where one row of one expert lies."""

    def __init__(self, encoding: Encoding, matrix: Fields, expert: Value, row: Value) -> None:
        def start(name: str, index: Value) -> Value:
            address, per_expert, per_row = (
                getattr(matrix, name + suffix) for suffix in ("", "_per_expert", "_per_row")
            )
            return address + expert * per_expert + index * per_row

        self.encoding = encoding
        self.data = start("data", row)
        self.scale = start("scale", row // encoding.group_rows)
        self.zero_point = start("zero_point", row // encoding.group_rows)


class WeightStep:
    """One step of a row. Past `length` columns nothing is read, and the values are finite."""

    def __init__(self, row: WeightRow, column: Value, length: Value | None) -> None:
        self._row, self._column, self._length = row, column, length
        self._encoding = row.encoding
        self._lanes = instruction_set().lanes
        self.address = row.data + column // 8 * row.encoding.bits
        self.size = VECTORS * self._lanes * row.encoding.bits // 8

    def codes(self) -> list[Value]:
        """fp32 vectors, before their scales."""
        encoding, lanes = self._encoding, self._lanes
        if encoding.bits == 4:
            decoded = self._nibbles_by_permutation() if lanes == 16 else self._nibbles_by_bytes()
        elif encoding.element == "bfloat16":
            pairs = (self._data(start, 2 * lanes) for start in range(0, VECTORS * lanes, 2 * lanes))
            decoded = [values for pair in pairs for values in _even_and_odd(pair)]
        else:
            # The bits of E4M3 are moved in 16-bit lanes, so two vectors' worth at a time.
            width = 2 * lanes if encoding.element == "e4m3" else lanes
            stored = (self._data(start, width) for start in range(0, VECTORS * lanes, width))
            decoded = [v for one in stored for v in to_fp32(one, encoding.element).split(lanes)]
        if encoding.zero_points:
            grouped = zip(decoded, self._groups(), strict=True)
            decoded = [
                codes - self.zero_points.shuffle(groups).to(F32) for codes, groups in grouped
            ]
        return decoded

    def scales(self) -> list[tuple[Value | None, list[int]]]:
        """Each distinct vector of scales, with the indexes of the vectors that it multiplies."""
        if self._encoding.scale_type is None:
            return [(None, list(range(VECTORS)))]
        shared: dict[tuple[int, ...], list[int]] = {}
        for index, groups in enumerate(self._groups()):
            shared.setdefault(groups, []).append(index)
        return [(self.group_scales.shuffle(groups), indexes) for groups, indexes in shared.items()]

    def fp32(self) -> list[Value]:
        """The scaled values."""
        values = self.codes()
        for scale, indexes in self.scales():
            for index in indexes:
                values[index] = values[index] if scale is None else values[index] * scale
        return values

    def bf16(self) -> list[Value]:
        """The scaled values, rounded to bf16, in vectors of 32. It needs AVX-512 BF16."""
        starts = range(0, VECTORS * self._lanes, 32)
        if self._encoding.element == "bfloat16":
            return [self._data(start, 32) for start in starts]
        if self._encoding.bits == 4:
            return [self._nibbles_to_bf16(start) for start in starts]
        values = self.fp32()
        pairs = zip(values[::2], values[1::2], strict=True)
        if self._encoding.is_exact_in_bf16:
            return [(low.view(I32) >> 16 | high.view(I32)).view(I16) for low, high in pairs]
        return [vectors.pair_to_bf16(*pair) for pair in pairs]

    def nibbles(self) -> list[Value]:
        """The 4-bit codes of the even columns and of the odd ones, a byte each."""
        packed = self._data(0, VECTORS * self._lanes)
        return [packed & 15, packed >> 4]

    def _nibbles_by_permutation(self) -> list[Value]:
        words, table = self._data(0, 128).view(I32), constant(self._encoding.table, F32)
        return [vectors.look_up(table, words >> 4 * j) for j in range(VECTORS)]

    def _nibbles_by_bytes(self) -> list[Value]:
        """Look up the two bytes of each code's bf16, which holds it exactly, and join them."""
        fp32_bytes = struct.pack("<16f", *self._encoding.table)
        tables = [constant(fp32_bytes[byte::4], I8) for byte in (2, 3)]
        looked_up = [
            [vectors.look_up_bytes(table, codes) for table in tables] for codes in self.nibbles()
        ]
        decoded = []
        for half in (0, 8):
            # x86 interleaves within each 16 bytes.
            order = [at + half + i + side for at in (0, 16) for i in range(8) for side in (0, 32)]
            for low, high in looked_up:
                decoded += _even_and_odd(low.shuffle(order, high))
        return decoded

    def _nibbles_to_bf16(self, start: int) -> Value:
        """Scale the 16 values that a code can have, and look the codes up in those."""
        tables = []
        groups = [(start + half) // self._encoding.group_columns for half in (0, 16)]
        for group in groups:
            values = constant(self._encoding.table, F32)
            if self._encoding.zero_points:
                values -= self.zero_points.to(F32)[group]
            tables.append(values * self.group_scales[group])
        words = concatenate([self._data(start, 32).view(I16)] * 4)
        codes = words >> constant([4 * (lane // 8) for lane in range(32)], I16)
        if groups[0] != groups[1]:  # or else the bit that picks the table can be anything
            codes = codes & 15 | constant([16 * (lane % 8 // 4) for lane in range(32)], I16)
        return vectors.look_up(vectors.pair_to_bf16(*tables), codes)

    def _groups(self) -> list[tuple[int, ...]]:
        size = self._encoding.group_columns
        return [tuple(column // size for column in one) for one in self._encoding.fp32_columns()]

    def _data(self, start: int, columns: int) -> Value:
        per_item = 2 if self._encoding.bits == 4 else 1
        element = _STORED_AS[self._encoding.element]
        return self._read(self.address, element, start, columns, per_item, fill=0)

    @functools.cached_property
    def group_scales(self) -> Value:
        kind = self._encoding.scale_type
        assert kind is not None
        # Padding with a subnormal scale would cost Intel's processors a microcode assist.
        fill = 127 if kind == "ue8m0" else 0
        return to_fp32(self._per_group(self._row.scale, _STORED_AS[kind], fill), kind)

    @functools.cached_property
    def zero_points(self) -> Value:
        return self._per_group(self._row.zero_point, I8, 0).to(I32, signed=False)

    def _per_group(self, row: Value, element: Type, fill: int) -> Value:
        size = self._encoding.group_columns
        address = row + self._column // size * size_of(element)
        return self._read(address, element, 0, max(size, VECTORS * self._lanes), size, fill)

    def _read(
        self, address: Value, element: Type, start: int, columns: int, per_item: int, fill: int
    ) -> Value:
        """The items for `columns` columns from `start`, where each stands for `per_item`."""
        address += start // per_item * size_of(element)
        if self._length is None:
            return load(address, element, columns // per_item)
        count = (self._length + per_item - 1) // per_item - start // per_item
        return load_first(address, count, constant([fill] * (columns // per_item), element))


def _even_and_odd(bf16: Value) -> list[Value]:
    pairs = bf16.view(I32)
    return [(pairs << 16).view(F32), (pairs & ~0xFFFF).view(F32)]
