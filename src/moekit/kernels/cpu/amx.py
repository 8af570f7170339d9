"""The GEMM on AMX's tile registers, in bf16.

The weights are the left operand, which is row-major as they are, so only the activations and the
sums are transposed. 32 rows by 32 routes take all eight registers:

                   routes 0-15   routes 16-31
                   tile 6        tile 7
    rows 0-15      tile 4   0             1
    rows 16-31     tile 5   2             3
"""

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import WeightRow, WeightStep
from moekit.kernels.cpu.language import (
    I8,
    I32,
    VOID,
    Fields,
    Value,
    Variable,
    at_most,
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
)
from moekit.kernels.cpu.product import STREAMS, ProductKernel, prefetch_bytes
from moekit.kernels.cpu.records import BLOCK_N, MatrixRecord

# A tile is 16 rows of 64 bytes, which is 32 columns of bf16. A step of the decoders is four tiles.
SIDE, ROW_BYTES, TILE_BYTES, DEPTH, STEP = 16, 64, 1024, 4, 128
_DECODED_BYTES = BLOCK_N * STEP * 2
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

    def prefetch_step(self, row: Value) -> None:
        prefetch_bytes(self._address.value + row % STREAMS * self._span, self._size, level=2)
        self._address.value += self._advance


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
        for route in loop(0, routes, 2 * SIDE):
            two_runs = routes - route > SIDE
            run = packed + route // SIDE * self._run_bytes(fields.columns)
            self._accumulate(fields, expert, first_row, rows, run, two_runs, ahead)
            for tile in range(4):
                tile_instruction("tilestored64", tile, address=results + tile * TILE_BYTES)
            for tile in loop(0, 4):
                first_route = route + tile % 2 * SIDE
                with when(first_route < routes):
                    target = sums + 4 * (first_route * BLOCK_N + tile // 2 * SIDE)
                    _transpose(results + tile * TILE_BYTES, target, 4 * BLOCK_N)
        tile_instruction("tilerelease")

    def _accumulate(
        self,
        matrix: Fields,
        expert: Value,
        first_row: Value,
        rows: Value,
        run: Value,
        both: Value,
        ahead: _NextBlock,
    ) -> None:
        """Multiply one step while the next is decoded, so that AMX and the vector units overlap."""
        buffers, count = stack(2 * _DECODED_BYTES), ceil_div(matrix.columns, STEP)
        second_run = self._run_bytes(matrix.columns)
        for tile in range(4):
            tile_instruction("tilezero", tile)
        for step in loop(0, count + 1):
            filling, filled = (buffers + (step + lag) % 2 * _DECODED_BYTES for lag in (0, 1))
            column, share = step * STEP, BLOCK_N // DEPTH
            for part in loop(0, DEPTH):
                with when(step > 0):
                    activations = run + ((step - 1) * DEPTH + part) * TILE_BYTES
                    weights = filled + part * 2 * TILE_BYTES
                    _multiply_tiles(weights, activations, activations + second_run, both)
                with when(step < count):
                    for whole in either(column + STEP <= matrix.columns):
                        for row in loop(part * share, at_most((part + 1) * share, rows)):
                            source = WeightRow(self.encoding, matrix, expert, first_row + row)
                            length = None if whole else matrix.columns - column
                            decoder = WeightStep(source, column, length)
                            ahead.prefetch_step(row)
                            for index, vector in enumerate(decoder.bf16()):
                                store(filling + (index * BLOCK_N + row) * ROW_BYTES, vector)

    @staticmethod
    def _run_bytes(columns: Value) -> Value:
        return ceil_div(columns, STEP) * (DEPTH * TILE_BYTES)


def _multiply_tiles(weights: Value, first_run: Value, second_run: Value, both: Value) -> None:
    tile_instruction("tileloadd64", 4, address=weights)
    tile_instruction("tileloaddt164", 6, address=first_run)
    tile_instruction("tdpbf16ps", 0, 4, 6)
    tile_instruction("tileloadd64", 5, address=weights + TILE_BYTES)
    tile_instruction("tdpbf16ps", 2, 5, 6)
    with when(both):
        tile_instruction("tileloaddt164", 7, address=second_run)
        tile_instruction("tdpbf16ps", 1, 4, 7)
        tile_instruction("tdpbf16ps", 3, 5, 7)


def _transpose(tile: Value, target: Value, stride: int) -> None:
    rows = [load(tile + row * ROW_BYTES, I32, SIDE) for row in range(SIDE)]
    for index, row in enumerate(vectors.transpose(rows)):
        store(target + index * stride, row)
