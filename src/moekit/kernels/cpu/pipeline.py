"""A whole call of the experts, which is the same for every format.

    plan      sort the routes by expert, and cut each expert's into tiles
    up        for each tile and block of rows: gate, up and the activation, into `hidden`
    down      likewise from `hidden`, into `outputs`
    combine   weight and sum each token's routes

The threads share out the tasks of the last three. One thread computes each number, in a fixed
order, so the result does not depend on how many threads there are.
"""

from collections.abc import Callable, Iterator

import torch

from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import step_columns
from moekit.kernels.cpu.language import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    Fields,
    Value,
    Variable,
    at_least,
    at_most,
    atomic_add,
    call,
    ceil_div,
    constant,
    either,
    function,
    instruction_set,
    load,
    loop,
    multiply_add,
    prefetch,
    repeat_while,
    stack,
    store,
    when,
    where,
    zeros,
)
from moekit.kernels.cpu.records import BLOCK_N, DTYPES, CallRecord, LayerRecord, MatrixRecord
from moekit.kernels.cpu.rows import itemsize, narrow, widen

# The bits of `run`'s second argument. Python quantizes `hidden` between them if it is asked to.
FIRST_HALF, SECOND_HALF = 1, 2
MAX_BLOCK_M = 128
TILE_RECORD_BYTES = 3 * 8
_COMBINED_COLUMNS = 1024


def run(record: Value, halves: Value) -> None:
    with when((halves & FIRST_HALF) > 0):
        _plan(record)
        _on_every_thread(record, _up)
    with when((halves & SECOND_HALF) > 0):
        _on_every_thread(record, _down)
        _on_every_thread(record, _combine)


def _records(record: Value) -> tuple[Fields, Fields]:
    this = Fields(CallRecord, record)
    return this, Fields(LayerRecord, this.layer)


def _on_every_thread(record: Value, stage: Callable[[Value], None]) -> None:
    this, layer = _records(record)
    for counter in ("next_thread", "next_task"):
        store(this.address_of(counter), constant(0))
    with when(this.threads > 1):
        call(layer.start_team, function(stage), record, this.threads)
    if stage is not _combine:
        with when(this.side_job > 0):
            call(this.side_job)
    call(function(stage), record)
    with when(this.threads > 1):
        call(layer.join_team)


def _tasks(this: Fields, count: Value) -> Iterator[Value]:
    """This thread's tasks. It claims long runs first, to stream memory, and short ones last."""
    counter, start = this.address_of("next_task"), Variable(0)
    for _ in repeat_while(lambda: start.value < count):
        left = at_least(count - atomic_add(counter, 0), 0)
        length = left // (2 * this.threads) + 1
        start.value = atomic_add(counter, length)
        yield from loop(start.value, at_most(start.value + length, count))


def _plan(record: Value) -> None:
    """A counting sort."""
    this, layer = _records(record)
    routes = this.tokens * this.top_k

    def advance(expert: Value) -> Value:
        before = load(this.ends + 8 * expert, I64)
        store(this.ends + 8 * expert, before + 1)
        return before

    for expert in loop(0, layer.experts):
        store(this.ends + 8 * expert, constant(0))
    for slot in loop(0, routes):
        expert = _local_id(layer, _integer(this.ids + slot * this.ids_itemsize, this.ids_itemsize))
        store(this.local_ids + 8 * slot, expert)
        with when(expert >= 0):
            advance(expert)

    start, tile = Variable(0), Variable(this.tiles)
    for expert in loop(0, layer.experts):
        count = load(this.ends + 8 * expert, I64)
        store(this.ends + 8 * expert, start.value)
        for done in loop(0, count, layer.block_m):
            fields = (expert, start.value + done, at_most(count - done, layer.block_m))
            for index, field in enumerate(fields):
                store(tile.value + 8 * index, field)
            tile.value += TILE_RECORD_BYTES
        start.value += count
    store(this.address_of("tile_count"), (tile.value - this.tiles) // TILE_RECORD_BYTES)

    for slot in loop(0, routes):
        expert = load(this.local_ids + 8 * slot, I64)
        with when(expert >= 0):
            store(this.slots + 8 * advance(expert), slot)


def _local_id(layer: Fields, routed: Value) -> Value:
    local = Variable(where((routed >= 0) & (routed < layer.global_experts), routed, -1))
    with when((local.value >= 0) & (layer.expert_map > 0)):
        address = layer.expert_map + routed * layer.expert_map_stride
        local.value = _integer(address, layer.expert_map_itemsize)
    return where(local.value < layer.experts, local.value, -1)


def _integer(address: Value, size: Value) -> Value:
    number = Variable(0)
    for wide in either(size.equals(8)):
        number.value = load(address, I64 if wide else I32).to(I64)
    return number.value


class _Task:
    """A tile of one expert's routes, and a block of its matrix's rows."""

    def __init__(self, this: Fields, layer: Fields, matrix: Fields, index: Value) -> None:
        blocks = ceil_div(matrix.rows, BLOCK_N)
        self.tile = this.tiles + index // blocks * TILE_RECORD_BYTES
        self.expert, first, self.routes = (load(self.tile + 8 * field, I64) for field in range(3))
        self.first_row = index % blocks * BLOCK_N
        self.rows = at_most(matrix.rows - self.first_row, BLOCK_N)
        self.takes_gemv = self.routes <= layer.gemv_routes
        self._slots = this.slots + 8 * first

    def slot(self, route: Value) -> Value:
        return load(self._slots + 8 * route, I64)


def _packed_tasks(
    record: Value, matrix: Fields, row_of: Callable[[Value], Value], dtype: Value
) -> Iterator[tuple[_Task, Value]]:
    """This thread's tasks, each with its tile's activations, packed in the thread's own memory."""
    this, layer = _records(record)
    step = step_columns(instruction_set())
    padded = ceil_div(matrix.columns, step) * step
    values = this.scratch + atomic_add(this.address_of("next_thread"), 1) * this.scratch_stride
    packed, packed_source = values + 4 * padded, Variable(0)
    for index in _tasks(this, this.tile_count * ceil_div(matrix.rows, BLOCK_N)):
        task = _Task(this, layer, matrix, index)
        # Tiles of one route share their packing if they share a row, as a token's experts do.
        source = where(task.routes > 1, task.tile, row_of(task.slot(constant(0))))
        with when(source.differs(packed_source.value)):
            packed_source.value = source
            pack = where(task.takes_gemv, matrix.gemv_pack, matrix.gemm_pack)
            for route in loop(0, task.routes):
                call(
                    function(widen), row_of(task.slot(route)), dtype, matrix.columns, values, padded
                )
                call(pack, values, matrix.columns, route, task.routes, packed)
        yield task, packed


def _project(
    matrix: Value, task: _Task, packed: Value, sums: Value, input_weights: Value | None = None
) -> None:
    """The task's `[routes, BLOCK_N]` products, with their scales and biases."""
    fields, lanes = Fields(MatrixRecord, matrix), instruction_set().lanes
    multiply = where(task.takes_gemv, fields.gemv, fields.gemm)
    scale_at = fields.row_scale + task.expert * fields.row_scale_per_expert
    scale_at += task.first_row * fields.row_scale_per_row
    for line in range(2):
        prefetch(scale_at + line * CACHE_LINE, level=2)
    call(multiply, matrix, task.expert, task.first_row, task.rows, packed, task.routes, sums)

    scales, biases = stack(4 * BLOCK_N), stack(4 * BLOCK_N)
    store(scales, zeros(BLOCK_N) + 1.0)
    with when(fields.row_scale > 0):
        for row in loop(0, task.rows):
            store(scales + 4 * row, load(scale_at + row * fields.row_scale_per_row, F32))
    store(biases, zeros(BLOCK_N))
    with when(fields.bias > 0):
        bias_at = fields.bias + task.expert * fields.bias_per_expert
        bias_at += task.first_row * fields.bias_per_row
        call(function(widen), bias_at, fields.bias_dtype, task.rows, biases, BLOCK_N)
    for route in loop(0, task.routes):
        factor = Variable(fields.gain.to(F32))
        if input_weights is not None:
            with when(input_weights > 0):
                factor.value *= load(input_weights + 4 * task.slot(route), F32)
        for offset in range(0, 4 * BLOCK_N, 4 * lanes):
            address = sums + route * (4 * BLOCK_N) + offset
            scaled = load(address, F32, lanes) * load(scales + offset, F32, lanes)
            store(address, multiply_add(scaled, factor.value, load(biases + offset, F32, lanes)))


def _targets(
    task: _Task, buffer: Value, stride: Value, dtype: Value
) -> Iterator[tuple[Value, Value]]:
    """Each route, and where its results go in a buffer whose rows are padded to whole blocks."""
    start = buffer + task.first_row * itemsize(dtype)
    for route in loop(0, task.routes):
        yield route, start + task.slot(route) * stride


def _scatter(task: _Task, sums: Value, buffer: Value, stride: Value, dtype: Value) -> None:
    for route, target in _targets(task, buffer, stride, dtype):
        values = load(sums + route * (4 * BLOCK_N), F32, BLOCK_N)
        with when(dtype.equals(DTYPES.index(torch.float32))):
            store(target, values)
        if instruction_set().has("avx512bf16"):
            with when(dtype.equals(DTYPES.index(torch.bfloat16))):
                store(target, vectors.pair_to_bf16(*values.split(16)))
        # The next task writes there.
        prefetch(target + BLOCK_N * itemsize(dtype), level=2)


def _up(record: Value) -> None:
    this, layer = _records(record)
    gate, up = stack(4 * MAX_BLOCK_M * BLOCK_N), stack(4 * MAX_BLOCK_M * BLOCK_N)
    input_weights = where(layer.weight_on_input > 0, this.weights, 0)
    for task, packed in _packed_tasks(
        record,
        Fields(MatrixRecord, layer.up),
        lambda slot: this.x + slot // this.top_k * this.x_stride,
        this.x_dtype,
    ):
        with when(layer.gate > 0):
            _project(layer.gate, task, packed, gate, input_weights)
        _project(layer.up, task, packed, up, input_weights)
        call(layer.activate, gate, up, task.routes * BLOCK_N)
        _scatter(task, up, this.hidden, layer.hidden_stride, layer.buffer_dtype)


def _down(record: Value) -> None:
    this, layer = _records(record)
    sums = stack(4 * MAX_BLOCK_M * BLOCK_N)
    for task, packed in _packed_tasks(
        record,
        Fields(MatrixRecord, layer.down),
        lambda slot: this.hidden + slot * layer.hidden_stride,
        layer.buffer_dtype,
    ):
        _project(layer.down, task, packed, sums)
        _scatter(task, sums, this.outputs, layer.outputs_stride, layer.buffer_dtype)


def _combine(record: Value) -> None:
    """Unsummed outputs are the case of one slot a row and no weights."""
    this, layer = _records(record)
    lanes, columns = instruction_set().lanes, Fields(MatrixRecord, layer.down).rows
    slots_per_row = where(this.summed > 0, this.top_k, 1)
    weighted = (this.summed > 0) & layer.weight_on_input.equals(0)
    pieces = ceil_div(columns, _COMBINED_COLUMNS)
    totals, values = stack(4 * _COMBINED_COLUMNS), stack(4 * _COMBINED_COLUMNS)
    for task in _tasks(this, this.tokens * this.top_k // slots_per_row * pieces):
        row, start = task // pieces, task % pieces * _COMBINED_COLUMNS
        count = at_most(columns - start, _COMBINED_COLUMNS)
        padded = ceil_div(count, lanes) * lanes
        for offset in loop(0, 4 * padded, 4 * lanes):
            store(totals + offset, zeros(lanes))
        for slot in loop(row * slots_per_row, (row + 1) * slots_per_row):
            with when(load(this.local_ids + 8 * slot, I64) >= 0):
                source = this.outputs + slot * layer.outputs_stride
                source += start * itemsize(layer.buffer_dtype)
                call(function(widen), source, layer.buffer_dtype, count, values, padded)
                weight = where(weighted, load(this.weights + 4 * slot, F32), 1.0)
                for offset in loop(0, 4 * padded, 4 * lanes):
                    value, total = (load(at + offset, F32, lanes) for at in (values, totals))
                    store(totals + offset, multiply_add(value, weight, total))
        target = this.y + (row * columns + start) * itemsize(this.y_dtype)
        narrow(totals, count, target, this.y_dtype)
