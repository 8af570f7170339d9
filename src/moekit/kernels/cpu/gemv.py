"""The GEMV, for an expert with a route or two: weights go from memory to the FMAs in registers."""

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import VECTORS, WeightRow, WeightStep, steps
from moekit.kernels.cpu.language import (
    F32,
    Fields,
    Value,
    Variable,
    at_most,
    ceil_div,
    constant,
    instruction_set,
    load,
    loop,
    multiply_add,
    store,
    where,
    zeros,
)
from moekit.kernels.cpu.product import STREAMS, ProductKernel, prefetch_bytes
from moekit.kernels.cpu.records import BLOCK_N, MatrixRecord

# The rows of a block that each stream reads, in order. It prefetches this many bytes ahead.
SPAN = BLOCK_N // STREAMS
PREFETCH_BYTES = 1024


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
        lead = at_most(
            ceil_div(constant(8 * PREFETCH_BYTES // self.encoding.bits), fields.columns), SPAN
        )
        for row in loop(0, at_most(rows, SPAN)):
            # One row of each stream, which share the loads of the activations.
            indexes = [row + stream * SPAN for stream in range(STREAMS)]
            weights = [
                WeightRow(self.encoding, fields, expert, first_row + at_most(index, rows - 1))
                for index in indexes
            ]
            # At the end of its span, a stream goes on in the next block.
            ahead = where(row + lead < SPAN, lead, lead + BLOCK_N - SPAN) * fields.data_per_row
            self.prefetch_scales(fields, expert, first_row + BLOCK_N + row * STREAMS, STREAMS)
            # A second route finds the weights in the L1 cache.
            for route in loop(0, routes):
                totals = self._dot(weights, packed + route * stride, fields.columns, ahead)
                for stream, index in enumerate(indexes):
                    store(sums + 4 * (route * BLOCK_N + index), totals[stream])

    def _dot(
        self, weights: list[WeightRow], activations: Value, columns: Value, ahead: Value
    ) -> Value:
        lanes = instruction_set().lanes
        accumulators = [Variable(zeros(lanes)) for _ in weights]
        for column, length in steps(constant(0), columns):
            for row, accumulator in zip(weights, accumulators, strict=True):
                step = WeightStep(row, column, length)
                prefetch_bytes(step.address + ahead, step.size, level=2)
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
