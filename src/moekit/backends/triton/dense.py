"""Tiles for the dense projections of a few tokens. Importing this needs Triton."""

import warnings

import torch
import triton.language as tl

from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.first_use.probes import compare_dense
from moekit.backends.first_use.verdicts import Subject, first_use_fault
from moekit.backends.triton.availability import HOPPER, INTERPRETER, on_device, platform_of
from moekit.backends.triton.kernel import power_above
from moekit.formats.weights import select_experts
from moekit.kernels import BuildError, operands
from moekit.kernels.gemm.dense import ABSENT, DenseLaunches, DenseMatrices, DenseTile, SharedHidden
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix, as_matrix
from moekit.tuning.records import Gpu

_HAS_RUN_ON = (None, *HOPPER, INTERPRETER)
# A program holds whole rows in its registers.
_MOST_COLUMNS = 16384
_PER_PROGRAM, _PER_WARP = 4096, 1024  # weights


class _OnItsDevice:
    def __init__(self, launches: DenseLaunches) -> None:
        self._launches = launches

    def before(self, x: torch.Tensor) -> tuple[torch.Tensor | None, SharedHidden | None]:
        with on_device(x.device):
            return self._launches.before(operands.dense(x))

    def after(self, shared: SharedHidden, routed: torch.Tensor) -> None:
        with on_device(routed.device):
            self._launches.after(shared, routed)


def fused_dense(
    router: DenseProjection | None, shared: SharedWeights | None, dtype: torch.dtype, gpu: Gpu
) -> FusedDense | None:
    """None if the rows are too long, or the kernels do not build or are wrong."""

    def matrix(projection: DenseProjection | None) -> Matrix:
        if projection is None:
            return ABSENT
        weight, bias = projection
        weight = select_experts(
            weight.detach() if isinstance(weight, torch.Tensor) else weight, None
        )
        bias = None if bias is None else bias.detach()[None]
        return as_matrix(weight, bias, fp8_type=gpu.architecture >= 89)

    if shared is None:
        assert router is not None
        dense = DenseMatrices(matrix(router), ABSENT, ABSENT, ABSENT, ABSENT, None)
        sizes = [router.weight.shape[1]]
    else:
        parts = (router, shared.output_gate, shared.gate, shared.up, shared.down)
        dense = DenseMatrices._make([*map(matrix, parts), tl.constexpr(shared.activation)])
        sizes = [shared.up.weight.shape[1], shared.down.weight.shape[1]]
    if max(sizes) > _MOST_COLUMNS:
        return None
    before = _tile(sizes[0], 1 if dense.gate.data is None else 2)
    after = None if shared is None else _tile(sizes[1], 1)
    # Both are built first, as there is no way back from half of a call.
    trial = _OnItsDevice(DenseLaunches(Launcher(compile_only=True), dense, before, after))
    x = (dense.router if shared is None else dense.up).data.new_empty(1, sizes[0], dtype=dtype)
    try:
        if (started := trial.before(x)[1]) is not None:
            trial.after(started, x)
    except BuildError as error:
        warnings.warn(f"this Triton cannot build the dense projections ({error})", stacklevel=2)
        return None
    fused = _OnItsDevice(DenseLaunches(Launcher(), dense, before, after))
    if platform_of(x.device) in _HAS_RUN_ON:
        return fused
    # Each layer is checked, since that costs only its dense weights.
    subject = Subject(DenseLaunches, x.device, "the kernel for dense projections")
    fault = first_use_fault(subject, object(), lambda: compare_dense(fused, router, shared, x))
    return None if fault else fused


def _tile(size_k: int, least_rows: int) -> DenseTile:
    block_k = max(32, power_above(size_k))
    block_n = max(least_rows, _PER_PROGRAM // block_k)
    return DenseTile(block_n, block_k, min(16, block_n * block_k // _PER_WARP))
