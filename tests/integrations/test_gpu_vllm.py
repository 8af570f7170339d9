"""vLLM's layer on a GPU, with and without the plug-in. `-s` shows each figure as it comes."""

import contextlib
import importlib.util
import operator

import pytest

from tests.backends.gpu import ALONE
from tests.integrations.dialects import FORMATS
from tests.integrations.test_vllm_routing import RULES
from tests.integrations.vllm_process import VllmProcess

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


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with contextlib.closing(
        VllmProcess(tmp_path_factory.mktemp("site"), **EXACT_SCALES)
    ) as process:
        yield process


@pytest.fixture
def run_afresh(tmp_path):
    """With vLLM's defaults, and no kernel loaded."""
    with contextlib.closing(VllmProcess(tmp_path)) as process:
        yield process


def errors_of(run, dialect):
    """Once each side is known to be right, and the plug-in's graph to equal its eager call."""
    errors = run("compare_formats", dialect)
    assert errors["graph to eager"] == [0, 0]
    for error in errors["plug-in to fp32"] + errors["stock to fp32"]:
        assert error < tolerance(dialect)
    assert errors["plug-in to fp32"][1] < 1e-2  # for one token it keeps 16-bit activations
    return errors


@pytest.mark.parametrize("dialect", FORMATS)
def test_the_plugin_matches_stock_vllm_eagerly_and_from_a_graph(dialect, run):
    errors = errors_of(run, dialect)
    assert all(error < distance(dialect) for error in errors["plug-in to stock"])


@pytest.mark.parametrize("dialect", ["bf16", "fp8", "compressed-int4"])
def test_both_modular_formats_match_stock_vllm_with_padding_rows(dialect, run):
    errors = run("compare_modular", dialect)
    assert all(error < tolerance(dialect) for error in errors["standard"] + errors["batched"])
    assert errors["standard padding"] == errors["batched padding"] == 0


@pytest.mark.parametrize("rule", RULES)
def test_fused_routing_matches_vllms_routers(rule, run):
    assert all(error < 1e-2 for error in run("compare_rule", rule)[rule])


def test_the_routers_projection_matches_vllms(run):
    assert all(error < 1e-2 for error in run("compare_projections").values())


def test_a_shared_expert_runs_beside_the_fused_routing(run):
    errors = run("compare_shared_expert")
    assert all(error < 1e-2 for error in errors["eager"] + errors["graph"])


def test_in_fp8_the_plugin_is_no_further_from_fp32_than_vllms_default(run_afresh):
    errors = errors_of(run_afresh, "fp8")
    assert all(map(operator.le, errors["plug-in to fp32"], errors["stock to fp32"]))


def test_no_batch_size_compiles_after_the_first_call(run_afresh):
    compiled = run_afresh("compiles_after_the_first_call", "bf16")
    assert compiled["first"] > 0
    assert compiled["later"] == []


@ALONE
def test_an_eager_call_takes_less_host_time_than_vllms(run_afresh):
    spent = run_afresh("host_times", "bf16")
    assert spent["moekit"] < spent["stock"]
