"""Rows of numbers to and from fp32, where their dtype is known only at run time."""

from collections.abc import Iterator

import torch

from moekit.errors import dtype_name
from moekit.kernels.cpu import vectors
from moekit.kernels.cpu.decoders import to_fp32
from moekit.kernels.cpu.language import (
    F16,
    F32,
    I16,
    Type,
    Value,
    instruction_set,
    load,
    load_first,
    loop,
    size_of,
    store,
    store_first,
    when,
    where,
    zeros,
)
from moekit.kernels.cpu.records import DTYPES

_ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16}


def itemsize(dtype: Value) -> Value:
    return where(dtype.equals(DTYPES.index(torch.float32)), 4, 2)


def widen(source: Value, dtype: Value, count: Value, target: Value, padded: Value) -> None:
    """Read `count` numbers and write `padded`, a whole number of vectors, with zeros last."""
    lanes = instruction_set().lanes
    for known, element in _cases(dtype):
        for index in loop(0, count & -lanes, lanes):
            stored = load(source + index * size_of(element), element, lanes)
            store(target + 4 * index, to_fp32(stored, dtype_name(known)))
        for index in loop(count & -lanes, padded, lanes):
            address = source + index * size_of(element)
            stored = load_first(address, count - index, zeros(lanes, element))
            store(target + 4 * index, to_fp32(stored, dtype_name(known)))


def narrow(source: Value, count: Value, target: Value, dtype: Value) -> None:
    """Write `count` numbers. `source` holds a whole number of vectors."""
    lanes = instruction_set().lanes
    for known, element in _cases(dtype):
        for index in loop(0, count, lanes):
            values = load(source + 4 * index, F32, lanes)
            values = vectors.to_bf16(values) if known == torch.bfloat16 else values.to(element)
            address = target + index * size_of(element)
            with when(index + lanes <= count):
                store(address, values)
            with when(index + lanes > count):
                store_first(address, count - index, values)


def _cases(dtype: Value) -> Iterator[tuple[torch.dtype, Type]]:
    for index, known in enumerate(DTYPES):
        with when(dtype.equals(index)):
            yield known, _ELEMENTS[known]
