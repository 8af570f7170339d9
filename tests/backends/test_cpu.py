"""The CPU backend around its native kernels: the choice, threads, forks, memory and the cache."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moekit
from moekit import MoE, MoEError, QuantizedWeight, Router, Routing
from moekit.kernels.cpu import compiler, isa
from moekit.kernels.cpu.language import constant, store
from tests.support import (
    TOLERANCE,
    WEIGHT_FORMATS,
    build,
    error_against_reference,
    peak_bytes,
    random_routing,
    random_rows,
    random_weights,
    routing_of,
)


def explained(weights):
    return moekit.explain(MoE(Router(4, 2), build("cpu", weights)))


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)
def test_every_format_has_a_native_kernel(format):
    assert f"native, for {isa.best().name}" in explained(random_weights(format=format))


@pytest.mark.parametrize("part", ["data", "scale", "bias"])
def test_rows_that_are_not_contiguous_run_on_torchs_operators(part):
    weights = random_weights(4, 256, 256, format="int4", bias=True)
    tensors = {"data": weights["down"].data, "scale": weights["down"].scale}
    tensors["bias"] = weights["down_bias"]
    tensors[part] = tensors[part].mT.contiguous().mT
    weights["down_bias"] = tensors.pop("bias")
    weights["down"] = QuantizedWeight("int4", **tensors)
    assert f"PyTorch's operators, since down has {part} whose rows" in explained(weights)
    x, routing = random_rows(5, 256), random_routing(5, 4, 2)
    assert error_against_reference(weights, x, routing) < TOLERANCE[x.dtype]
    with pytest.raises(MoEError, match="only its native kernels are batch invariant"):
        build("cpu", weights, batch_invariant=True)(x, routing)


@pytest.mark.parametrize(("capability", "name"), [("AVX2", "AVX2"), ("DEFAULT", "generic")])
def test_the_kernels_are_no_wider_than_torchs_own(capability, name, monkeypatch):
    monkeypatch.setattr(isa, "supported", lambda: isa.INSTRUCTION_SETS)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert isa.best().name == name


def test_gate_and_up_may_differ_in_their_scales_dtype():
    weights = random_weights(format="int4", dtype=torch.float32)
    weights["gate"] = QuantizedWeight("int4", weights["gate"].data, weights["gate"].scale.half())
    x = random_rows(9, dtype=torch.float32)
    assert error_against_reference(weights, x, random_routing(9, 4, 2)) < TOLERANCE[x.dtype]


def test_ids_past_32_bits_are_holes_and_an_expert_map_may_be_strided():
    weights, x = random_weights(dtype=torch.float32), random_rows(2, dtype=torch.float32)
    routing = Routing(torch.tensor([[1 << 32, 2], [3, -(1 << 32)]]), torch.ones(2, 2))
    expert_map = torch.tensor([3, 9, -1, 9, 0, 9, 1, 9])[::2]
    error = error_against_reference(weights, x, routing, expert_map=expert_map)
    assert error < TOLERANCE[x.dtype]


@pytest.mark.parametrize("input_format", ["fp8-tensor", "nvfp4"])
def test_a_dynamic_scale_spans_every_route_and_no_stale_hole(input_format):
    weights, x = random_weights(dtype=torch.float32), random_rows(300, dtype=torch.float32)
    build("cpu", weights)(100 * x, random_routing(300, 4, 2))
    routing = random_routing(300, 4, 2, holes=0.3)
    assert error_against_reference(weights, x, routing, input_format=input_format) < 3e-3


def test_the_result_is_the_same_from_any_thread_and_on_any_number_of_them():
    experts = build("cpu", random_weights(8, 256, 192, format="int4"))
    calls = [(random_rows(tokens, 256), random_routing(tokens, 8, 3)) for tokens in (4, 90, 33)]
    expected, before = [experts(*call) for call in calls], torch.get_num_threads()

    def agrees(threads):
        torch.set_num_threads(threads)
        return all(map(torch.equal, (experts(*call) for call in calls * 3), expected * 3))

    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(agrees, (1, 2, 5)))
    finally:
        torch.set_num_threads(before)


FORKING = """
import os, signal, sys
import torch
import moekit
assert "llvmlite" not in sys.modules
torch.set_num_threads(2)
experts = moekit.Experts(up=torch.randn(4, 256, 256), down=torch.randn(4, 256, 256))
x, routing = torch.randn(64, 256), moekit.Router(4, 2)(torch.randn(64, 4))
expected = experts(x, routing)
threads = len(os.listdir("/proc/self/task"))
if not os.fork():
    signal.alarm(60)
    same = torch.equal(experts(x, routing), expected)
    os._exit(0 if same and len(os.listdir("/proc/self/task")) == 2 else 1)
assert os.wait()[1] == 0
assert torch.equal(experts(x, routing), expected)
assert len(os.listdir("/proc/self/task")) <= threads
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_forked_child_gets_torchs_threads_and_no_others():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


@pytest.mark.parametrize(("format", "input_format"), [("int4", "none"), ("nvfp4", "nvfp4")])
def test_the_workspace_bound_holds_when_every_token_takes_one_expert(format, input_format):
    experts = build("cpu", random_weights(4, 256, 192, format=format), input_format=input_format)
    x, routing = random_rows(2048, 256), routing_of([[1, 1]] * 2048)
    bound = MoE(Router(4, 2), experts).workspace_bytes(2048)
    with ThreadPoolExecutor(1) as pool:  # a new thread has no workspace yet
        assert bound / 16 < pool.submit(peak_bytes, lambda: experts(x, routing)).result() <= bound


def compile_and_run():
    def write_seven(address):
        store(address, constant(7))

    [address] = compiler.compile_functions(isa.best(), write=write_seven).values()
    number = ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.addressof(number))
    return number.value


def test_compiled_code_is_cached_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    assert compile_and_run() == 7
    [file] = (tmp_path / "moekit" / "cpu").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    assert compile_and_run() == 7
    assert file.read_bytes() == whole
    monkeypatch.setattr(compiler, "object_code", lambda *_: pytest.fail("it compiled again"))
    assert compile_and_run() == 7


def test_it_runs_where_no_cache_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "file"))
    assert compile_and_run() == 7
