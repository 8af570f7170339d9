"""vLLM's layer on a GPU. Each test has a process of its own, since vLLM patches PyTorch."""

import importlib.util
import json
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


def run(folder, function, dialect):
    paths = [write_moekit_metadata(folder), ROOT / "src", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-m", "tests.integrations.vllm_layers", function, dialect]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    line = next(line for line in reversed(result.stdout.splitlines()) if line.startswith("{"))
    print(dialect, line)
    return json.loads(line)


@pytest.mark.parametrize("dialect", TOLERANCE)
def test_the_plugin_matches_stock_vllm_eagerly_and_from_a_graph(dialect, tmp_path):
    figures = run(tmp_path, "compare_with_stock", dialect)
    stock, plugged = figures["methods"]
    assert plugged == f"Moekit{stock}"
    for errors in figures["errors"].values():
        assert all(errors[name] < TOLERANCE[dialect] for name in ("eager", "graph", "exact")), (
            errors
        )
        assert errors["graph"] == errors["eager"]


def test_no_batch_size_compiles_after_the_first_call(tmp_path):
    compiled = run(tmp_path, "compiles_after_the_first_call", "bf16")
    assert compiled["first"] > 0
    assert compiled["later"] == []


@ALONE
def test_an_eager_call_takes_less_host_time_than_vllms(tmp_path):
    spent = run(tmp_path, "host_times", "bf16")
    assert spent["moekit"] < spent["stock"]
