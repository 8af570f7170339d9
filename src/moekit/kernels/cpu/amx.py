"""The GEMM on AMX's tile registers, in bf16.

The weights are the left operand, which is row-major as they are, so only the activations and the
sums are transposed. 32 rows by 32 routes take all eight registers:

                   routes 0-15   routes 16-31
                   tile 6        tile 7
    rows 0-15      tile 4   0             1
    rows 16-31     tile 5   2             3
"""

import contextlib
from collections.abc import Callable, Iterator

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import WeightRow, WeightStep
from moekit.kernels.cpu.language import (
    I8,
    I32,
    VOID,
    Fields,
    Value,
    Variable,
    ceil_div,
    constant,
    either,
    intrinsic,
    load,
    loop,
    pointer,
    stack,
    store,
    when,
    where,
)
from moekit.kernels.cpu.product import STREAMS, ProductKernel, prefetch_bytes
from moekit.kernels.cpu.records import BLOCK_N, MatrixRecord

# A tile is 16 rows of 64 bytes, which is 32 columns of bf16. A step of the decoders is four tiles.
SIDE, ROW_BYTES, TILE_BYTES, DEPTH, STEP = 16, 64, 1024, 4, 128
# Palette 1, with each register's bytes a row and its rows.
_CONFIGURATION = [1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]


def tile_instruction(name: str, *registers: int, address: Value | None = None) -> None:
    operands = [constant(register, I8) for register in registers]
    if address is not None:
        operands += [pointer(address), *([constant(ROW_BYTES)] if registers else [])]
    intrinsic(f"llvm.x86.{name}", VOID, *operands)


class _NextBlock:
    """Prefetches the next rows in streams, evenly over all passes through the current ones."""

    def __init__(self, start: WeightRow, per_row: Value, passes: Value) -> None:
        self._address, self._size = Variable(start.data), STEP * start.encoding.bits // 8
        self._advance = ceil_div(constant(self._size), passes * STREAMS)
        self._span = per_row * (BLOCK_N // STREAMS)

    def prefetch_step(self, row: int) -> None:
        prefetch_bytes(self._address.value + row % STREAMS * self._span, self._size, level=2)
        self._address.value += self._advance


class _Panel:
    """A block's weights as tiles of bf16, which the first 32 routes decode and the others reuse."""

    def __init__(self, row: Callable[[Value], WeightRow], memory: Value, reused: Value) -> None:
        self._row, self._memory = row, memory
        # Without reuse, two steps take turns, and stay in the L1 cache.
        self._step_mask = where(reused, -1, 1)
        self.decoded_steps = Variable(0)

    def tiles(self, step: Value) -> Value:
        return self._memory + (step & self._step_mask) * (BLOCK_N * STEP * 2)

    def decode(self, step: Value, row: Value, length: Value | None = None) -> None:
        decoder = WeightStep(self._row(row), step * STEP, length)
        for index, vector in enumerate(decoder.bf16()):
            store(self.tiles(step) + (index * BLOCK_N + row) * ROW_BYTES, vector)


class AmxGemm(ProductKernel):
    def pack(
        self, values: Value, columns: Value, route: Value, routes: Value, packed: Value
    ) -> None:
        """Each 16 routes become a run of tiles, whose rows hold a pair of columns of each route."""
        size = self._run_bytes(columns)
        run = packed + route // SIDE * size
        for column, vector in self.reordered(values, columns):
            store(run + column // 32 * TILE_BYTES + route % SIDE * ROW_BYTES, vector)
        with when((route % SIDE).equals(SIDE - 1) | route.equals(routes - 1)):
            for tile in loop(run, run + size, TILE_BYTES):
                _transpose(tile, tile, ROW_BYTES)

    def multiply(
        self,
        matrix: Value,
        expert: Value,
        first_row: Value,
        rows: Value,
        packed: Value,
        routes: Value,
        sums: Value,
    ) -> None:
        fields = Fields(MatrixRecord, matrix)
        configuration, results = stack(len(_CONFIGURATION)), stack(4 * TILE_BYTES)
        store(configuration, constant(_CONFIGURATION, I8))
        tile_instruction("ldtilecfg", address=configuration)
        self.prefetch_scales(fields, expert, first_row + BLOCK_N, BLOCK_N)
        ahead = _NextBlock(
            WeightRow(self.encoding, fields, expert, first_row + BLOCK_N),
            fields.data_per_row,
            passes=ceil_div(routes, 2 * SIDE),
        )
        run_bytes = self._run_bytes(fields.columns)
        panel = _Panel(
            lambda row: WeightRow(self.encoding, fields, expert, first_row + row),
            memory=packed + ceil_div(routes, SIDE) * run_bytes,
            reused=routes > 2 * SIDE,
        )
        for route in loop(0, routes, 2 * SIDE):
            run = packed + route // SIDE * run_bytes
            self._accumulate(panel, rows, fields.columns, run, routes - route > SIDE, ahead)
            for tile in range(4):
                tile_instruction("tilestored64", tile, address=results + tile * TILE_BYTES)
            for tile in loop(0, 4):
                first_route = route + tile % 2 * SIDE
                with when(first_route < routes):
                    target = sums + 4 * (first_route * BLOCK_N + tile // 2 * SIDE)
                    _transpose(results + tile * TILE_BYTES, target, 4 * BLOCK_N)
        tile_instruction("tilerelease")

    def _accumulate(
        self, panel: _Panel, rows: Value, columns: Value, run: Value, both: Value, ahead: _NextBlock
    ) -> None:
        """Multiply one step while the next is decoded, so that AMX and the vector units overlap."""
        for tile in range(4):
            tile_instruction("tilezero", tile)
        for step in loop(0, ceil_div(columns, STEP)):
            left = columns - step * STEP
            with when(panel.decoded_steps.value.equals(step)):
                panel.decoded_steps.value += 1
                for whole in either(left >= STEP):
                    for row in loop(0, rows):
                        panel.decode(step, row, None if whole else left)
            next_is_whole = (left >= 2 * STEP) & rows.equals(BLOCK_N)
            for overlap in either(next_is_whole & panel.decoded_steps.value.equals(step + 1)):
                panel.decoded_steps.value += int(overlap)
                for part in loop(0, DEPTH):
                    weights = panel.tiles(step) + part * 2 * TILE_BYTES
                    first = run + (step * DEPTH + part) * TILE_BYTES
                    second = first + self._run_bytes(columns)
                    for gap, _ in enumerate(_multiply_tiles(weights, first, second, both)):
                        ahead.prefetch_step(gap)
                        if overlap:
                            panel.decode(step + 1, part * (BLOCK_N // DEPTH) + gap)

    @staticmethod
    def _run_bytes(columns: Value) -> Value:
        return ceil_div(columns, STEP) * (DEPTH * TILE_BYTES)


def _multiply_tiles(weights: Value, first: Value, second: Value, both: Value) -> Iterator[None]:
    """It yields after each of its eight instructions, for vector work to go between them."""
    for name, registers, address in (
        ("tileloadd64", (4,), weights),
        ("tileloaddt164", (6,), first),
        ("tdpbf16ps", (0, 4, 6), None),
        ("tileloaddt164", (7,), second),
        ("tileloadd64", (5,), weights + TILE_BYTES),
        ("tdpbf16ps", (1, 4, 7), None),
        ("tdpbf16ps", (2, 5, 6), None),
        ("tdpbf16ps", (3, 5, 7), None),
    ):
        with when(both) if 7 in registers else contextlib.nullcontext():
            tile_instruction(name, *registers, address=address)
        yield


def _transpose(tile: Value, target: Value, stride: int) -> None:
    rows = [load(tile + row * ROW_BYTES, I32, SIDE) for row in range(SIDE)]
    for index, row in enumerate(vectors.transpose(rows)):
        store(target + index * stride, row)
