"""Tile-level dependencies: the down GEMM's first tiles start while the up GEMM's last ones run.

With PDL alone they would wait for the whole up GEMM. There are two ways to wait for less:

- By rows. `permutation.finished` counts the columns that each early tile has so far, and a down
  tile waits for its own.
- By reports, where programs meet experts in order. Each consumer warpgroup reports once, when it
  is past the early experts.

No wait can be endless, as a dependent kernel starts only once every program before it has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.gemm.sm90.gluon_names import barrier
from moekit.kernels.pdl import emit_ptx, pdl_launch_dependents, pdl_wait
from moekit.kernels.permutation import REPORTS, Permutation

_POLL = gl.constexpr(
    "{ .reg .pred short; poll: ld.acquire.gpu.global.b32 $0, [$1]; "
    "setp.lt.s32 short, $0, $2; @short bra poll; }"
)


@gluon.jit
def _poll(count: gl.tensor, least: gl.tensor) -> None:
    gl.inline_asm_elementwise(_POLL, "=r,l,r", [count.to(gl.int64), least], gl.int32, False, 1)


@gluon.jit
def signal_rows(
    permutation: Permutation, early: gl.tensor | None, first: gl.tensor, columns: gl.tensor
) -> None:
    """Once a program has stored `columns` of the tile that starts at row `first`.

    Only tiles that start below row `early` are counted, and with None no tile is.
    """
    if early is not None:
        if first < early:
            barrier()
            gl.atomic_add(permutation.finished + first, columns, sem="release", scope="gpu")


@gluon.jit
def wait_for_rows(
    permutation: Permutation, early: gl.tensor | None, first: gl.tensor, columns: gl.constexpr
) -> None:
    if early is None:
        pdl_wait()
    # The last program waits in full, so that this kernel cannot end before the other.
    elif (first >= early) | (gl.program_id(0) == gl.num_programs(0) - 1):
        pdl_wait()
    else:
        pdl_launch_dependents()
        _poll(permutation.finished + first, gl.to_tensor(columns))


@gluon.jit
def report(permutation: Permutation) -> None:
    """Once a consumer has started to store its last rows of an early expert."""
    # Gluon's own wait for a TMA store ends when the source has been read.
    emit_ptx("cp.async.bulk.wait_group 0; fence.proxy.async; // $0")
    barrier()
    gl.atomic_add(permutation.counters + REPORTS, 1, sem="release", scope="gpu")


@gluon.jit
def wait_for_reports(permutation: Permutation, consumers: gl.constexpr) -> None:
    _poll(permutation.counters + REPORTS, gl.num_programs(0) * consumers)
    emit_ptx("fence.proxy.async; // $0")


@gluon.jit
def wait_for_all_rows() -> None:
    """The fences drop what L1 has of the early rows' neighbours, and order the TMA loads."""
    emit_ptx("griddepcontrol.wait; fence.acq_rel.gpu; fence.proxy.async; // $0")
