"""The tuner's search and its files. On the CPU, a stand-in takes the place of the kernels."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moekit import MoEError
from moekit.backends.triton.variants import KERNELS
from moekit.measuring import tuner
from moekit.measuring.workloads import Shape, Workload
from moekit.tuning import files

WORKLOAD, CPU = Workload.named(Shape(4, 2, 640, 576), "bf16"), torch.device("cpu")


def cost(config):
    """Least for the largest block_k, which are not the default."""
    return 100 - config.up.block_k / 64 - config.down.block_k / 64


@pytest.fixture
def kernels(monkeypatch):
    """Gives the tests of which configs are to be wrong, and the counts that were run."""
    faults, counts = [], []

    def run(trials, config, x, scores):
        counts.append(trials.tokens)
        return trials.exact * (1.1 if any(fault(config) for fault in faults) else 1)

    monkeypatch.setattr(tuner.Trials, "_run", run)
    monkeypatch.setattr(tuner.Trials, "_measure", lambda trials, config, budget: cost(config))
    monkeypatch.setattr(tuner, "compile_config", lambda *arguments: None)
    monkeypatch.setattr(tuner, "compilers", lambda: ThreadPoolExecutor(1))
    return faults, counts


def test_it_writes_the_fastest_config(kernels, tmp_path):
    (step,) = tuner.tune([WORKLOAD], [8], tmp_path, CPU)
    assert (step.config.up.block_k, step.config.down.block_k) == (512, 512)
    assert files.read(step.path, KERNELS) == {8: step.config}
    assert list(tmp_path.iterdir()) == [step.path]


@pytest.mark.parametrize("gemm", ["up", "down"])
def test_a_faster_config_that_is_wrong_is_rejected(kernels, tmp_path, gemm):
    kernels[0].append(lambda config: getattr(config, gemm).block_k == 512)
    (step,) = tuner.tune([WORKLOAD], [8], tmp_path, CPU)
    assert getattr(step.config, gemm).block_k < 512
    assert {round(error, 3) for error in step.wrong.values()} == {0.1}


def test_nothing_is_written_if_every_config_is_wrong(kernels, tmp_path):
    kernels[0].append(lambda config: True)
    with pytest.raises(MoEError, match=r"no config .* at 8 tokens"):
        list(tuner.tune([WORKLOAD], [8], tmp_path, CPU))
    assert not list(tmp_path.iterdir())


def test_a_stopped_run_goes_on_where_it_was(kernels, tmp_path):
    with contextlib.closing(tuner.tune([WORKLOAD], [1, 8], tmp_path, CPU)) as steps:
        path = next(steps).path
    assert list(files.read(path, KERNELS)) == [1]
    kernels[1].clear()
    steps = list(tuner.tune([WORKLOAD], [1, 8], tmp_path, CPU))
    assert [step.microseconds is None for step in steps] == [True, False]
    assert set(kernels[1]) == {8}
    list(tuner.tune([WORKLOAD], [1], tmp_path, CPU, again=True))
    assert set(kernels[1]) == {1, 8}
    assert list(files.read(path, KERNELS)) == [1, 8]


def test_a_broken_file_is_not_overwritten(kernels, tmp_path):
    (step,) = tuner.tune([WORKLOAD], [8], tmp_path, CPU)
    step.path.write_text('{"version": 2}')
    with pytest.raises(MoEError, match=r"cannot add to .* version is 2"):
        list(tuner.tune([WORKLOAD], [1], tmp_path, CPU))
    assert step.path.read_text() == '{"version": 2}'
