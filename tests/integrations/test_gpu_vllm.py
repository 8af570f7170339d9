"""vLLM's layer on a GPU. Each test has a process of its own, since vLLM patches PyTorch."""

import importlib.util
import json
import operator
import os
import subprocess
import sys

import pytest

from tests.backends.gpu import ALONE
from tests.integrations.installed import ROOT, write_moekit_metadata

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

# Stock vLLM rounds activations to FP8 for FP8 weights, and keeps 16 bits for NVFP4 on Hopper.
TOLERANCE = {"bf16": 1e-2, "fp8": 6e-2, "modelopt-nvfp4": 1e-2, "compressed-nvfp4": 1e-2}


def run(folder, function, dialect, **variables):
    """The output goes to a file in `folder` as it comes, so it outlives a run that is killed."""
    paths = [write_moekit_metadata(folder), ROOT / "src", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    del environment["PYTEST_CURRENT_TEST"]  # under which Humming chooses other kernels
    command = [sys.executable, "-um", "tests.integrations.vllm_layers", function, dialect]
    log = folder / f"{function}-{dialect}.log"
    with log.open("w") as file:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    output = log.read_text()
    print(output[-4000:])
    assert done.returncode == 0
    return json.loads(next(line for line in output.splitlines()[::-1] if line.startswith("{")))


def errors_of(folder, dialect, **variables):
    """Once each side is known to be right, and the plug-in's graph to equal its eager call."""
    figures = run(folder, "compare_with_stock", dialect, **variables)
    stock, plugged = figures["methods"]
    assert plugged == f"Moekit{stock}"
    errors = {label: list(each.values()) for label, each in figures["errors"].items()}
    assert errors["graph to eager"] == [0, 0]
    for error in errors["plug-in to fp32"] + errors["stock to fp32"]:
        assert error < TOLERANCE[dialect]
    return errors


@pytest.mark.parametrize("dialect", TOLERANCE)
def test_the_plugin_matches_stock_vllm_eagerly_and_from_a_graph(dialect, tmp_path):
    # By default vLLM rounds its activations' scales to powers of two. Its rounding errors are then
    # independent of moekit's, and the distance between the two is that of both together.
    variables = {"VLLM_USE_DEEP_GEMM_E8M0": "0"} if dialect == "fp8" else {}
    errors = errors_of(tmp_path, dialect, **variables)
    assert all(error < TOLERANCE[dialect] for error in errors["plug-in to stock"])


def test_in_fp8_the_plugin_is_no_further_from_fp32_than_vllms_default(tmp_path):
    errors = errors_of(tmp_path, "fp8")
    assert all(map(operator.le, errors["plug-in to fp32"], errors["stock to fp32"]))


def test_no_batch_size_compiles_after_the_first_call(tmp_path):
    compiled = run(tmp_path, "compiles_after_the_first_call", "bf16")
    assert compiled["first"] > 0
    assert compiled["later"] == []


@ALONE
def test_an_eager_call_takes_less_host_time_than_vllms(tmp_path):
    spent = run(tmp_path, "host_times", "bf16")
    assert spent["moekit"] < spent["stock"]
