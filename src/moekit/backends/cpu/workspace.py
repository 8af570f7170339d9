"""A call's temporary memory, which each thread keeps for its next call."""

import threading
from typing import NamedTuple

import torch

from moekit.kernels.cpu.language import CACHE_LINE
from moekit.kernels.cpu.pipeline import TILE_RECORD_BYTES
from moekit.kernels.cpu.records import CallRecord
from moekit.sizes import round_up

# Fresh pages cost more than a small batch does, but a large batch's are not worth holding.
KEPT_BYTES = 128 << 20

_thread = threading.local()


class BufferSizes(NamedTuple):
    """What a layer contributes to the size of a workspace. Strides count bytes."""

    experts: int
    block_m: int
    hidden_stride: int
    outputs_stride: int
    scratch_row: int

    def scratch_bytes(self, routes: int) -> int:
        """A row in its own order, and a tile's packed rows, which AMX takes 16 at a time.

        Rows are sized for fp32, and AMX's panel of 32 rows of bf16 takes as much as 16 of them.
        """
        return self.scratch_row * (1 + round_up(min(routes, self.block_m), 16) + 16)


class CallWorkspace:
    """`record` holds the address of each part of `memory`. The caller fills in its other fields."""

    def __init__(
        self, sizes: BufferSizes, routes: int, threads: int, memory: torch.Tensor | None
    ) -> None:
        self.key = sizes, routes, threads
        scratch = sizes.scratch_bytes(routes)
        parts = {
            "ends": 8 * sizes.experts,
            "slots": 8 * routes,
            "local_ids": 8 * routes,
            "tiles": TILE_RECORD_BYTES * routes,
            "hidden": sizes.hidden_stride * routes,
            "outputs": sizes.outputs_stride * routes,
            "scratch": scratch * threads,
        }
        self._offsets, self._bytes = {}, 0
        for name, size in parts.items():
            self._offsets[name] = self._bytes
            self._bytes += round_up(size, CACHE_LINE)
        if memory is None or len(memory) < self._bytes:
            with torch.inference_mode(False):  # so that later calls can write it in any mode
                memory = torch.empty(self._bytes, dtype=torch.uint8, device="cpu")
        self.memory, start = memory, memory.data_ptr()
        addresses = {name: start + offset for name, offset in self._offsets.items()}
        self.record = CallRecord(threads=threads, scratch_stride=scratch, **addresses)

    def hidden(self) -> torch.Tensor:
        """`[routes, padded columns]`, for a layer whose buffers are fp32."""
        (sizes, routes, _), start = self.key, self._offsets["hidden"]
        rows = self.memory[start : start + sizes.hidden_stride * routes]
        return rows.view(torch.float32).view(routes, -1)

    def release(self) -> None:
        if self._bytes <= KEPT_BYTES:
            _thread.workspace = self


def acquire(sizes: BufferSizes, routes: int, threads: int) -> CallWorkspace:
    """It is taken from the thread until its `release`, since a side job may run another layer."""
    kept = vars(_thread).pop("workspace", None)
    if kept is not None and kept.key == (sizes, routes, threads):
        return kept
    return CallWorkspace(sizes, routes, threads, kept and kept.memory)
