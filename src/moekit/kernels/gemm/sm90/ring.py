"""The ring of shared-memory stages between the producer warpgroup and the consumers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moekit.kernels.gemm.sm90.gluon_names import barrier
from moekit.kernels.triton_compat import reinterpret


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor  # [consumers * stages, 64, 128 bytes]
    weights: gl.shared_memory_descriptor  # [2 * stages, 128, 128 bytes]: a tile's two halves
    x_scales: gl.shared_memory_descriptor
    weight_scales: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor  # a tile's place, sent with its first stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def swizzled(dtype: gl.dtype, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank)


@gluon.jit
def view(
    buffer: gl.shared_memory_descriptor, shape: gl.constexpr, rank: gl.constexpr
) -> gl.shared_memory_descriptor:
    return reinterpret(buffer, shape, swizzled(buffer.dtype, rank))


@gluon.jit
def open_ring(
    dtype: gl.constexpr, stages: gl.constexpr, consumers: gl.constexpr, arrivals: gl.constexpr
) -> Ring:
    block_k: gl.constexpr = 1024 // dtype.primitive_bitwidth
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(dtype, [consumers * stages, 64, block_k], swizzled(dtype)),
        gl.allocate_shared_memory(dtype, [2 * stages, 128, block_k], swizzled(dtype)),
        gl.allocate_shared_memory(gl.float32, [stages, 128], flat),
        gl.allocate_shared_memory(gl.float32, [2 * stages, 1], flat),
        gl.allocate_shared_memory(gl.int32, [stages, 4], flat),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(stages):
        mbarrier.init(ring.full.index(stage), arrivals)
        mbarrier.init(ring.empty.index(stage), consumers)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def _stage_of(ring: Ring, step: gl.tensor) -> gl.tuple:
    """And the parity of its lap. A signed division would hold up each stage's first MMA."""
    step = step.to(gl.uint32)
    stages: gl.constexpr = ring.full.shape[0]
    return (step % stages).to(gl.int32), (step // stages & 1).to(gl.int32)


@gluon.jit
def wait_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    stage, parity = _stage_of(ring, step)
    mbarrier.wait(ring.empty.index(stage), parity ^ 1)
    return stage


@gluon.jit
def wait_full(ring: Ring, step: gl.tensor) -> gl.tensor:
    stage, parity = _stage_of(ring, step)
    mbarrier.wait(ring.full.index(stage), parity)
    return stage


@gluon.jit
def release(ring: Ring, step: gl.tensor, really: gl.tensor = True) -> None:
    # One thread arrives for the warpgroup, so all four warps must be done with the stage.
    barrier()
    mbarrier.arrive(ring.empty.index(_stage_of(ring, step)[0]), pred=really)


@gluon.jit
def announce(ring: Ring, step: gl.tensor, place: gl.tuple) -> gl.tensor:
    stage = wait_empty(ring, step)
    field = gl.arange(0, 4, gl.BlockedLayout([4], [32], [4], [0]))
    note = gl.where(
        field < 2,
        gl.where(field == 0, place[0], place[1]),
        gl.where(field == 2, place[2], place[3]),
    )
    ring.notes.index(stage).store(note)
    barrier()
    return stage


@gluon.jit
def receive(ring: Ring, step: gl.tensor) -> gl.tuple:
    field = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    note = ring.notes.index(wait_full(ring, step)).load(field.type.layout)
    place = ()
    for index in gl.static_range(4):
        place += (gl.sum(gl.where(field == index, note, 0), 0),)
    return place
