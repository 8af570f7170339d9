"""The launcher's own path, and what happens where Triton changes under it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.experimental.gluon import language as gl
from triton.runtime.jit import JITFunction

import moekit
from moekit import MoE, Router, explain
from moekit.backends.triton.variants import sm90
from moekit.kernels import BuildError, launcher, triton_compat
from tests.kernels import stub_driver
from tests.support import build, random_weights

ROOT = Path(__file__).parent.parent.parent


def make_call(tokens=1, format=None, hidden=64):
    layer = MoE(Router(8, 2), build("triton", random_weights(8, hidden, 64, format=format)))
    x, logits = torch.zeros(tokens, hidden, dtype=torch.bfloat16), torch.zeros(tokens, 8)
    return layer, lambda: layer(x, logits=logits)


def twice(call, launches):
    """The launches of the first call, which are Triton's, must be those of the second."""
    launches.clear()
    call()
    first = list(launches)
    call()
    assert first and launches == 2 * first
    assert {stream for _, _, stream, _ in launches} == {stub_driver.STREAM}
    return [name for name, *_ in first]


@pytest.fixture
def launches():
    with stub_driver.recording() as recorded:
        yield recorded


@pytest.fixture
def lookups(monkeypatch):
    seen, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: seen.append(a[0]) or run(*a, **k))
    return seen


@pytest.mark.parametrize(
    ("tokens", "format", "gemm"),
    [
        (1, None, "_gemv_down"),
        (9, None, "_portable_gemm"),
        (9, "mxfp8", "_weight_only_gemm"),
        (128, None, "_persistent_gemm"),
    ],
)
def test_a_repeated_call_launches_the_same_with_no_look_up(launches, lookups, tokens, format, gemm):
    _, call = make_call(tokens, format)
    assert gemm in twice(call, launches)
    lookups.clear()
    call()
    assert not lookups


def test_a_profilers_hook_sees_repeated_launches(launches):
    (_, call), seen = make_call(), []
    call()
    hook = triton.knobs.runtime.launch_enter_hook
    hook.add(note := lambda description: seen.append(description.get()["name"]))
    try:
        call()
    finally:
        hook.remove(note)
    assert seen == ["_gemv_up", "_gemv_down"]


class Changed:
    """A compiled kernel of a Triton that has removed or changed one of its attributes."""

    def __init__(self, compiled, name, value):
        self.compiled, self.name, self.value = compiled, name, value

    def __getattr__(self, name):
        if name == self.name and self.value is None:
            raise AttributeError(name)
        return self.value if name == self.name else getattr(self.compiled, name)


@pytest.mark.parametrize(
    ("name", "value"),
    [("run", None), ("function", None), ("packed_metadata", None), ("run", lambda grid: None)],
)
def test_without_the_raw_launcher_triton_launches(launches, lookups, monkeypatch, name, value):
    monkeypatch.setattr(
        launcher,
        "direct_launch",
        lambda compiled, plain: triton_compat.direct_launch(Changed(compiled, name, value), plain),
    )
    _, call = make_call()
    assert twice(call, launches) == ["_gemv_up", "_gemv_down"]
    lookups.clear()
    call()
    assert len(lookups) == 2


@pytest.mark.parametrize("name", ["_keep_alive", "_reinterpret"])
def test_without_a_private_name_of_gluon_the_next_kernel_runs(
    launches, monkeypatch, tmp_path, name
):
    if name == "_reinterpret" and hasattr(gl.shared_memory_descriptor, "reinterpret"):
        name = "reinterpret"
    monkeypatch.delattr(gl.shared_memory_descriptor, name)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # A size of its own, which no other test has compiled.
    layer, call = make_call(*((9, "mxfp8") if name == "_keep_alive" else (1, None)), hidden=192)
    with pytest.warns(UserWarning, match="this Triton cannot build .*has no attribute"):
        call()
    fallback = "_portable_gemm" if name == "_keep_alive" else "_portable_gemv_up"
    assert fallback in twice(call, launches)
    assert "does not build" in explain(layer)


def test_a_kernel_that_does_not_build_is_given_up_for_that_variant_alone(launches, monkeypatch):
    (_, broken), (_, other) = make_call(), make_call()

    def fail(*arguments, **keywords):
        raise RuntimeError("PassManager::run failed, or any other words")

    with monkeypatch.context() as patches, pytest.warns(UserWarning, match="any other words"):
        patches.setattr(sm90.device_code("gemv")._gemv_up, "warmup", fail)
        broken()
    assert "_portable_gemv_up" in twice(broken, launches)
    assert twice(other, launches) == ["_gemv_up", "_gemv_down"]


def test_if_no_kernel_builds_the_call_raises(launches, monkeypatch):
    monkeypatch.setattr(JITFunction, "warmup", lambda *a, **k: 1 / 0)
    with pytest.warns(UserWarning), pytest.raises(BuildError, match="division by zero"):
        make_call()[1]()


def run_python(script, *paths, **variables):
    variables["PYTHONPATH"] = os.pathsep.join([*map(str, paths), *sys.path])
    done = subprocess.run(
        [sys.executable, "-B", "-c", script],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


WITHOUT_A_WRAPPED_FUNCTION = """
import importlib, triton.runtime.jit, triton.backends.nvidia.compiler as nvidia
from tests.kernels.interpreter import mend
from tests.kernels.support import error_of
from tests.support import random_routing, random_rows, random_weights

mend()
for owner, name in [
    (triton.runtime.jit, "serialize_specialization_data"),
    (nvidia.CUDABackend, "make_ptx"),
    (nvidia, "CUDABackend"),
]:
    kept = getattr(owner, name)
    delattr(owner, name)
    for module in ("triton_compat", "eviction"):  # which wrap them when they are imported
        importlib.reload(importlib.import_module(f"moekit.kernels.{module}"))
    print(error_of(random_weights(2, 32, 32), random_rows(3, 32), random_routing(3, 2, 1)))
    setattr(owner, name, kept)
"""


def test_without_a_function_that_is_wrapped_a_layer_still_runs():
    errors = run_python(WITHOUT_A_WRAPPED_FUNCTION, TRITON_INTERPRET="1").split()
    assert len(errors) == 3 and max(map(float, errors)) < 1e-2


PRINT_THE_PERMUTATIONS_PTX = """
import torch, triton.language as tl
from moekit.kernels.launcher import Launcher
from moekit.kernels.permutation import Routes, Sizes
from moekit.kernels.permute import permute
from moekit.kernels.topk import Logits
from tests.kernels import offline

routes = Routes(torch.zeros(4, 2, dtype=torch.int32), None, None, tl.constexpr(Sizes(2, 8, 8)))
with offline.compiling_for(90) as kernels:
    permute(Launcher(), Logits(), routes, 8, 128)
print(kernels[0].asm["ptx"])
"""


def test_editing_a_records_logic_recompiles_the_kernel(tmp_path):
    package = shutil.copytree(Path(moekit.__file__).parent, tmp_path / "moekit")

    def ptx():
        cache = str(tmp_path / "cache")
        return run_python(PRINT_THE_PERMUTATIONS_PTX, tmp_path, TRITON_CACHE_DIR=cache)

    before, file = ptx(), package / "kernels" / "permutation.py"
    file.write_text(file.read_text().replace("return max(32, 1 <<", "return max(64, 1 <<"))
    assert ptx() != before
