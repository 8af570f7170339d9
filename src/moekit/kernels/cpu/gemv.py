"""The GEMV, for an expert with a route or two: weights go from memory to the FMAs in registers."""

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import VECTORS, WeightRow, WeightStep, steps
from moekit.kernels.cpu.language import (
    F32,
    Fields,
    Value,
    Variable,
    at_most,
    constant,
    instruction_set,
    load,
    loop,
    multiply_add,
    prefetch,
    store,
    zeros,
)
from moekit.kernels.cpu.product import ProductKernel, prefetch_bytes
from moekit.kernels.cpu.records import BLOCK_N, MatrixRecord

# Rows that are multiplied together, which share the loads of the activations.
ROWS = 2
# The hardware's prefetcher stops at each page, and alone leaves much of the bandwidth unused.
PREFETCH_BYTES = 4096
PREFETCH_LEVEL = 2


class Gemv(ProductKernel):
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
        stride = self.packed_stride(fields.columns)
        for row in loop(0, rows, ROWS):
            indexes = [first_row + at_most(row + offset, rows - 1) for offset in range(ROWS)]
            weights = [WeightRow(self.encoding, fields, expert, index) for index in indexes]
            if self.encoding.scale_type is not None:
                prefetch(weights[0].scale + 16 * fields.scale_per_row, level=2)
            # A second route finds the weights in the L1 cache.
            for route in loop(0, routes):
                totals = self._dot(weights, packed + route * stride, fields.columns)
                store(sums + 4 * (route * BLOCK_N + row), totals)

    def _dot(self, weights: list[WeightRow], activations: Value, columns: Value) -> Value:
        lanes = instruction_set().lanes
        accumulators = [Variable(zeros(lanes)) for _ in weights]
        for column, length in steps(constant(0), columns):
            for index, (row, accumulator) in enumerate(zip(weights, accumulators, strict=True)):
                step = WeightStep(row, column, length)
                # One stream of addresses in order, as if the rows were read one after another.
                ahead = weights[0].data + (step.address - row.data) * ROWS + index * step.size
                prefetch_bytes(ahead + PREFETCH_BYTES, step.size, level=PREFETCH_LEVEL)
                accumulator.value = self.add_step(step, activations + 4 * column, accumulator.value)
        return vectors.sum_lanes([accumulator.value for accumulator in accumulators])

    def add_step(self, step: WeightStep, activations: Value, total: Value) -> Value:
        codes, lanes = step.codes(), total.lanes
        x = [load(activations + 4 * lanes * j, F32, lanes) for j in range(VECTORS)]
        for scale, (first, *others) in step.scales():
            partial = codes[first] * x[first]
            for j in others:
                partial = multiply_add(codes[j], x[j], partial)
            total = total + partial if scale is None else multiply_add(partial, scale, total)
        return total
