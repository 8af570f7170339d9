"""Lets the down projection's first tiles start while the up projection's last ones still run.

The packed kernel's early tiles wait for their own rows: `plan.finished` counts the columns that
each has so far. The wide kernel's programs meet experts in order, so each of its consumers reports
once, when it is past the early ones. No wait can be endless, as a dependent kernel starts only
once every program before it has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moekit.kernels.hopper.compatibility import barrier
from moekit.kernels.overlap import await_previous, instruct, start_next
from moekit.kernels.plan import REPORTS, Plan

_POLL = gl.constexpr(
    "{ .reg .pred short; poll: ld.acquire.gpu.global.b32 $0, [$1]; "
    "setp.lt.s32 short, $0, $2; @short bra poll; }"
)


@gluon.jit
def _poll(count: gl.tensor, least: gl.tensor) -> None:
    gl.inline_asm_elementwise(_POLL, "=r,l,r", [count.to(gl.int64), least], gl.int32, False, 1)


def early_rows(plan: Plan, tokens: int) -> int | None:
    """Tiles that start below this row are handed over. Counting all costs what the overlap gains.

    With None there is no overlap, so the up projection's source can be freed for the outputs.
    """
    return plan.row_of_pair.numel() // 3 if tokens <= 64 else None


@gluon.jit
def hand_over(plan: Plan, early: gl.tensor | None, first: gl.tensor, columns: gl.tensor) -> None:
    """Once a program has stored `columns` of the tile that starts at row `first`."""
    if early is not None:
        if first < early:
            barrier()
            gl.atomic_add(plan.finished + first, columns, sem="release", scope="gpu")


@gluon.jit
def await_rows(
    plan: Plan, early: gl.tensor | None, first: gl.tensor, columns: gl.constexpr
) -> None:
    if early is None:
        await_previous()
    # The last program waits in full, so that this kernel cannot end before the other.
    elif (first >= early) | (gl.program_id(0) == gl.num_programs(0) - 1):
        await_previous()
    else:
        start_next()
        _poll(plan.finished + first, gl.to_tensor(columns))


@gluon.jit
def report(plan: Plan) -> None:
    """Once a consumer has started to store its last rows of an early expert."""
    # Gluon's own wait for a TMA store ends when the source has been read.
    instruct("cp.async.bulk.wait_group 0; fence.proxy.async; // $0")
    barrier()
    gl.atomic_add(plan.counters + REPORTS, 1, sem="release", scope="gpu")


@gluon.jit
def await_reports(plan: Plan, consumers: gl.constexpr) -> None:
    _poll(plan.counters + REPORTS, gl.num_programs(0) * consumers)
    instruct("fence.proxy.async; // $0")


@gluon.jit
def await_all_rows() -> None:
    """The fences drop what L1 has of the early rows' neighbours, and order the TMA loads."""
    instruct("griddepcontrol.wait; fence.acq_rel.gpu; fence.proxy.async; // $0")
