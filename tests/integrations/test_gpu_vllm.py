"""vLLM's layer on a GPU. Each test has a process of its own, since vLLM patches PyTorch."""

import importlib.util
import json
import operator
import os
import subprocess
import sys

import pytest

from tests.backends.gpu import ALONE
from tests.integrations.dialects import FORMATS
from tests.integrations.installed import ROOT, write_moekit_metadata
from tests.integrations.test_vllm_routing import RULES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

# By default vLLM rounds its activations' scales to powers of two. Its quantization errors are then
# independent of moekit's, and the distance between the two is that of both together.
EXACT_SCALES = {"VLLM_USE_DEEP_GEMM_E8M0": "0"}


def tolerance(dialect):
    """Stock vLLM quantizes the activations for these, and keeps 16 bits for the rest on Hopper."""
    format = str(FORMATS[dialect])
    return 6e-2 if format.startswith("fp8") or format == "int8" else 1e-2


def distance(dialect):
    """Two quantizations with different scales have independent errors, which add in squares."""
    has_other_scales = str(FORMATS[dialect]) in ("fp8-tensor", "int8")
    return tolerance(dialect) * (2**0.5 if has_other_scales else 1)


def run(folder, *arguments, **variables):
    """The output goes to a file in `folder` as it comes, so it outlives a run that is killed."""
    paths = [write_moekit_metadata(folder), ROOT / "src", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment["VLLM_HOST_IP"] = "127.0.0.1"
    del environment["PYTEST_CURRENT_TEST"]  # under which Humming chooses other kernels
    command = [sys.executable, "-um", "tests.integrations.vllm_on_gpu", *arguments]
    log = folder / f"{'-'.join(arguments)}.log"
    with log.open("w") as file:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    output = log.read_text()
    print(output[-4000:])
    assert done.returncode == 0
    return json.loads(next(line for line in output.splitlines()[::-1] if line.startswith("{")))


def errors_of(folder, dialect, **variables):
    """Once each side is known to be right, and the plug-in's graph to equal its eager call."""
    errors = run(folder, "compare_formats", dialect, **variables)
    assert errors["graph to eager"] == [0, 0]
    for error in errors["plug-in to fp32"] + errors["stock to fp32"]:
        assert error < tolerance(dialect)
    assert errors["plug-in to fp32"][1] < 1e-2  # for one token it keeps 16-bit activations
    return errors


@pytest.mark.parametrize("dialect", FORMATS)
def test_the_plugin_matches_stock_vllm_eagerly_and_from_a_graph(dialect, tmp_path):
    errors = errors_of(tmp_path, dialect, **EXACT_SCALES)
    assert all(error < distance(dialect) for error in errors["plug-in to stock"])


@pytest.mark.parametrize("dialect", ["bf16", "fp8", "compressed-int4"])
def test_both_modular_formats_match_stock_vllm_with_padding_rows(dialect, tmp_path):
    errors = run(tmp_path, "compare_modular", dialect, **EXACT_SCALES)
    assert all(error < tolerance(dialect) for error in errors["standard"] + errors["batched"])
    assert errors["standard padding"] == errors["batched padding"] == 0


@pytest.mark.parametrize("rules", [list(RULES)[:3], list(RULES)[3:]], ids="+".join)
def test_fused_routing_matches_vllms_routers(rules, tmp_path):
    errors = run(tmp_path, "compare_rules", *rules)
    assert all(error < 1e-2 for rule in rules for error in errors[rule])


def test_the_routers_projection_matches_vllms(tmp_path):
    assert all(error < 1e-2 for error in run(tmp_path, "compare_projections").values())


def test_a_shared_expert_runs_beside_the_fused_routing(tmp_path):
    errors = run(tmp_path, "compare_shared_expert")
    assert all(error < 1e-2 for error in errors["eager"] + errors["graph"])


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
