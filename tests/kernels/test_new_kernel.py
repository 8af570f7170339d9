"""A kernel that is added here, with no edit elsewhere, is chosen, tuned and explained."""

from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from moekit import MoE, Router, explain
from moekit.backends.triton.kernel import GroupedKernel
from moekit.backends.triton.variants import KERNELS
from moekit.kernels.activation import curve
from moekit.kernels.gemm.projection import source_rows
from moekit.kernels.gemm.tile import Tile
from moekit.kernels.pdl import pdl_wait
from moekit.kernels.permutation import locate
from moekit.measuring import tuner
from moekit.measuring.workloads import Shape, Workload
from moekit.tuning.records import Candidates
from tests.support import build, random_rows, random_weights, relative_error

SIZE = 32


@triton.jit
def _whole_k(source, projection, permutation, out, block_m: tl.constexpr, block_n: tl.constexpr):
    size: tl.constexpr = projection.weights.layout.rows
    pdl_wait()
    expert, column, first, count = locate(permutation, tl.program_id(0), size // block_n, block_m)
    row, live = first + tl.arange(0, block_m)[:, None], tl.arange(0, block_m)[:, None] < count
    n, k = column * block_n + tl.arange(0, block_n)[None, :], tl.arange(0, size)
    x = tl.load(source + source_rows(projection, permutation, row, live) * size + k[None, :], live)
    acc = tl.dot(x, tl.load(projection.weights.data + (expert * size + n) * size + k[:, None]))
    if projection.activation is not None:
        acc = curve(acc, projection.activation)
    tl.store(out + row * size + n, acc, live)


class WholeK(GroupedKernel):
    name = "whole_k"
    choices: ClassVar = {
        "block_m": (16,),
        "block_n": (16, SIZE),
        "block_k": (SIZE,),
        "num_stages": (1,),
        "num_warps": (4,),
    }
    launched: ClassVar = []

    def declines(self, call):
        return "it has no gate" if call.layer.gate is not None else None

    def default(self, problem, tokens):
        return self.first_config(problem, 16)

    def candidates(self, problem, tokens):
        return Candidates([16], decisive=True)

    def tiles(self, problem, block_m, *, up):
        yield from (Tile(block_n, SIZE, 1, 4) for block_n in self.choices["block_n"])

    def launch(self, launcher, pipeline, gemm):
        self.launched.append(gemm.tile.block_n)
        programs = gemm.permutation.tiles.numel() // 4 * (SIZE // gemm.tile.block_n)
        launcher.start(_whole_k, programs, *gemm[:5], gemm.tile.block_n)


@pytest.fixture(autouse=True)
def launched():
    WholeK.launched.clear()
    with mock.patch.dict(KERNELS, {"whole_k": WholeK(), **KERNELS}, clear=True):
        yield WholeK.launched


def run_layer(device, gated=False):
    weights = random_weights(4, SIZE, SIZE, gated=gated, device=device)
    layer, reference = (
        MoE(Router(4, 2), build(backend, weights, activation="relu2", input_format="auto"))
        for backend in ("triton", "reference")
    )
    x, logits = random_rows(9, SIZE, device=device), torch.randn(9, 4, device=device)
    assert relative_error(layer(x, logits=logits), reference(x, logits=logits)) < 1e-2
    return explain(layer)


def test_it_is_chosen_and_explained(device, launched):
    assert "from 1 token: whole_k kernel" in run_layer(device)
    assert launched == [16, 16] * 2  # its first use is checked


def test_its_reason_to_decline_is_explained(device, launched):
    assert "no whole_k kernel: it has no gate" in run_layer(device, gated=True)
    assert not launched


def test_it_is_tuned_and_its_file_is_used(device, launched, tmp_path, monkeypatch):
    # Workers would not know this kernel, and the interpreter's times mean nothing.
    monkeypatch.setattr(tuner, "compile_config", lambda *arguments: None)
    monkeypatch.setattr(tuner, "compilers", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(
        tuner.Trials, "_measure", lambda _, config, budget: 99 - config.down.block_n / 16
    )
    workload = Workload.named(Shape(4, 2, SIZE, SIZE, "relu2", gated=False), "bf16")
    (step,) = tuner.tune([workload], [8], tmp_path, torch.device(device))
    assert (step.config.kernel, step.wrong) == ("whole_k", {})
    monkeypatch.setenv("MOEKIT_CONFIG_DIR", str(tmp_path))
    launched.clear()
    assert str(step.path) in run_layer(device)
    assert launched == [16, SIZE] * 2
