"""The grouped GEMM for quantized weights that are decoded in registers: W4A16, W8A16 and W4A8.

A tile's weight rows are two halves: gate and up, or two runs of rows of one matrix. In the plain
form a program runs one tile. W4A8 also has a persistent one, in `specialized`.

The source's columns are in an order of `moekit.kernels.shuffle`. From 16-bit activations the up
projection writes that order too, by the choice of its weight rows.
"""

from dataclasses import dataclass
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moekit.kernels.gemm.projection import Projection
from moekit.kernels.gemm.sm90.tile_dependency import signal_rows
from moekit.kernels.gemm.sm90.weight_only.mainloop import Mainloop
from moekit.kernels.gemm.sm90.weight_only.specialized import specialized_weight_only_gemm
from moekit.kernels.gemm.sm90.weight_only.tiled import run_tile, run_unfolded
from moekit.kernels.gemm.sm90.weight_only.weights import ScaleLoads, padded, scale_loads_of
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import Matrix
from moekit.kernels.pdl import pdl_wait
from moekit.kernels.permutation import Permutation, locate


@gluon.jit(do_not_specialize=["early"])
def _weight_only_gemm(
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: gl.tensor,
    early: gl.tensor | None,
    plan: gl.constexpr,
    unfolded: gl.constexpr,
    column_tiles: gl.constexpr,
) -> None:
    mainloop: gl.constexpr = plan.mainloop
    up: gl.constexpr = projection.activation is not None
    if up:
        pdl_wait()
    expert, column, first, count = locate(
        permutation, gl.program_id(0), column_tiles, mainloop.block_m
    )
    if not up and count == 0:
        pdl_wait()
    outputs: gl.constexpr = mainloop.outputs * mainloop.tile.blocks_per_program
    widths: gl.constexpr = mainloop.widths
    column *= outputs
    out_of_range = False
    for index in gl.static_range(1, len(widths)):
        if (count > widths[index - 1]) & (count <= widths[index]):
            out_of_range = run_tile(
                *(source, projection, permutation, out, (expert, column, first, count, early)),
                *(widths[index], plan),
            )
    if mainloop.folded:
        if out_of_range:
            place = (expert, column, first, count)
            run_unfolded(source, projection, permutation, out, place, outputs, unfolded)
    if up and count > 0:
        done = gl.minimum(padded(projection.weights.layout.rows) - column, outputs)
        signal_rows(permutation, early, first, done)


@dataclass(frozen=True)
class _Plan:
    mainloop: Mainloop
    groups: ScaleLoads


def _constants(projection: Projection, mainloops: tuple[Mainloop, Mainloop | None]) -> Any:
    """Each mainloop's plan, and the weights' maps if TMA copies them."""
    halves = (projection.gate, projection.weights)
    plans = [
        one and _Plan(one, scale_loads_of(halves, one.tile.block_k * one.tile.stages_per_fetch))
        for one in mainloops
    ]
    if not mainloops[0].specialized:
        return plans, None
    box, layout = [1, mainloops[0].tile.block_n // 2, 32], gl.NVMMASharedLayout(128, 32, 3)
    words = [half.data.view(torch.int32) for half in halves]
    return plans, [TensorDescriptor.from_tensor(one, box, layout) for one in words]


def weight_only_gemm(
    launcher: Launcher,
    source: Matrix,
    projection: Projection,
    permutation: Permutation,
    out: torch.Tensor,
    mainloops: tuple[Mainloop, Mainloop | None],
    early: int | None,
    num_sms: int,
) -> None:
    """A gated tile takes half of its `block_n` from the gate. For `early`, see `signal_rows`.

    If the first of `mainloops` is folded, the second redoes the tiles that it cannot.
    """
    mainloop, tile = mainloops[0], mainloops[0].tile
    plans, maps = launcher.keep(lambda: _constants(projection, mainloops))
    columns = -(-out.shape[1] // (mainloop.outputs * tile.blocks_per_program))
    if maps is None:
        kernel, more = _weight_only_gemm, [early]
        programs = permutation.tiles.numel() // 4 * columns
    else:
        kernel, more, programs = specialized_weight_only_gemm, maps, num_sms
    launcher.start(
        kernel,
        programs,
        *(source, projection, permutation, out, *more, *plans, columns),
        num_warps=tile.num_warps,
        maxnreg=mainloop.max_registers,
        launch_pdl=True,
    )
