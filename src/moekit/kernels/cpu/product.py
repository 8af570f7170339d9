"""What the GEMV and the GEMMs have in common: their two functions, and packing activations."""

import abc
from collections.abc import Iterator

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import Encoding, WeightRow, step_columns
from moekit.kernels.cpu.language import (
    CACHE_LINE,
    F32,
    Fields,
    Value,
    ceil_div,
    instruction_set,
    load,
    loop,
    prefetch,
    store,
)

# A block of weights is read at this many places at once. The hardware's prefetcher follows each
# page by itself, and one page at a time leaves up to a fifth of a core's bandwidth unused.
STREAMS = 4


class ProductKernel(abc.ABC):
    """Multiplies the activations of a tile of routes by `BLOCK_N` rows of one expert.

    `bf16` makes both operands bf16, and otherwise they are fp32. The sums are always fp32.
    """

    def __init__(self, encoding: Encoding, *, bf16: bool = False) -> None:
        self.encoding, self.bf16 = encoding, bf16
        self.itemsize = 2 if bf16 else 4

    @abc.abstractmethod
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
        """Write `sums[routes, BLOCK_N]`. Past `rows`, they may be anything."""

    def pack(
        self, values: Value, columns: Value, route: Value, routes: Value, packed: Value
    ) -> None:
        """Add a route's activations, which are fp32 and padded with zeros to a whole step.

        It is called for each of a tile's routes in turn.
        """
        row = packed + route * self.packed_stride(columns)
        for column, vector in self.reordered(values, columns):
            store(row + column * self.itemsize, vector)

    def packed_stride(self, columns: Value) -> Value:
        step = step_columns(instruction_set())
        # The extra line keeps the routes' rows out of each other's cache sets.
        return ceil_div(columns, step) * (step * self.itemsize) + CACHE_LINE

    def reordered(self, values: Value, columns: Value) -> Iterator[tuple[Value, Value]]:
        """Each vector of activations in the decoder's order, after its position in the row."""
        step = step_columns(instruction_set())
        orders = self.encoding.bf16_columns() if self.bf16 else self.encoding.fp32_columns()
        for column in loop(0, columns, step):
            natural = load(values + 4 * column, F32, step)
            for index, order in enumerate(orders):
                vector = natural.shuffle(order)
                if self.bf16:
                    vector = vectors.pair_to_bf16(*vector.split(16))
                yield column + index * len(order), vector

    def prefetch_scales(self, matrix: Fields, expert: Value, first_row: Value, rows: int) -> None:
        if self.encoding.scale_type is not None and self.encoding.group_rows == 1:
            start = WeightRow(self.encoding, matrix, expert, first_row).scale
            size = ceil_div(matrix.columns, self.encoding.group_columns) * self.encoding.scale_size
            for offset in loop(0, rows * size, CACHE_LINE):
                prefetch(start + offset, level=2)


def prefetch_bytes(address: Value, size: int, *, level: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        prefetch(address + offset, level=level)
