"""The GEMM on vector registers: a few rows are decoded into the L1 cache, and serve every route."""

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import WeightRow, WeightStep, step_columns, steps
from moekit.kernels.cpu.language import (
    F32,
    I16,
    Fields,
    Value,
    Variable,
    at_most,
    ceil_div,
    instruction_set,
    load,
    loop,
    multiply_add,
    stack,
    store,
    where,
    zeros,
)
from moekit.kernels.cpu.product import ProductKernel, prefetch_bytes
from moekit.kernels.cpu.records import BLOCK_N, MatrixRecord

# Half of the smallest L1 cache, since the activations pass through it too.
PANEL_BYTES = 16 << 10
# With half as many rows as lanes, the accumulators of these routes fill 3/4 of the registers.
ROUTES = 3


class Gemm(ProductKernel):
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
        fields, panel = Fields(MatrixRecord, matrix), stack(PANEL_BYTES)
        height, step = instruction_set().lanes // 2, step_columns(instruction_set())
        block_k = PANEL_BYTES // height // self.itemsize
        stride = self.packed_stride(fields.columns)
        self.prefetch_scales(fields, expert, first_row + BLOCK_N, BLOCK_N)
        for start in loop(0, fields.columns, block_k):
            stop = at_most(start + block_k, fields.columns)
            size = ceil_div(stop - start, step) * (step * self.itemsize)
            for row in loop(0, rows, height):
                for offset in loop(0, height):
                    index = first_row + at_most(row + offset, rows - 1)
                    weights = WeightRow(self.encoding, fields, expert, index)
                    target = panel + offset * (PANEL_BYTES // height)
                    self._decode(weights, start, stop, target, height * fields.data_per_row)
                for route in loop(0, routes, ROUTES):
                    indexes = [at_most(route + offset, routes - 1) for offset in range(ROUTES)]
                    activations = [packed + one * stride + start * self.itemsize for one in indexes]
                    targets = [sums + 4 * (one * BLOCK_N + row) for one in indexes]
                    totals = self._dot(panel, height, activations, size)
                    # All are read before any is written, since the last route may repeat.
                    earlier = [where(start > 0, load(one, F32, height), 0.0) for one in targets]
                    for target, total, before in zip(targets, totals, earlier, strict=True):
                        store(target, before + total)

    def _decode(
        self, row: WeightRow, start: Value, stop: Value, target: Value, ahead: Value
    ) -> None:
        for column, length in steps(start, stop):
            step = WeightStep(row, column, length)
            prefetch_bytes(step.address + ahead, step.size, level=2)
            for index, vector in enumerate(step.bf16() if self.bf16 else step.fp32()):
                store(target + (column - start + index * vector.lanes) * self.itemsize, vector)

    def _dot(self, panel: Value, height: int, activations: list[Value], size: Value) -> list[Value]:
        """For each route, a vector of its sums with the panel's rows."""
        lanes = instruction_set().lanes
        operand = (I16, 2 * lanes) if self.bf16 else (F32, lanes)
        accumulate = vectors.dot_bf16 if self.bf16 else multiply_add
        accumulators = [[Variable(zeros(lanes)) for _ in range(height)] for _ in activations]
        for offset in loop(0, size, 4 * lanes):
            xs = [load(address + offset, *operand) for address in activations]
            for row in range(height):
                weights = load(panel + offset + row * (PANEL_BYTES // height), *operand)
                for x, of_route in zip(xs, accumulators, strict=True):
                    of_route[row].value = accumulate(weights, x, of_route[row].value)
        return [vectors.sum_lanes([one.value for one in of_route]) for of_route in accumulators]
