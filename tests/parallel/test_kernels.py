"""The exchange kernels compile for real cards, with the memory ordering that they rely on."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moekit.parallel.sums import sum_rows


def assembly(arch):
    """PTX of each launch. It replaces Triton's driver, so it needs a process of its own."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moekit.kernels import exchange

    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **keywords):
        built = run(kernel, *arguments, warmup=True, **keywords)
        for value, kind in zip(arguments, built.src.signature.values(), strict=True):
            assert kind != "i32" or value < 2**31, "the launch would overflow an argument"
        compiled.append(built.asm["ptx"])

    numbers, lost = torch.zeros(2, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    rows, wanted = torch.zeros(2, 8, 7168, dtype=torch.bfloat16), torch.ones(2, 8, dtype=torch.bool)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        exchange.push_rows(rows, wanted, numbers, lost, 2**33)
        exchange.push_rows(torch.zeros(8, 3600, dtype=torch.int32), wanted, numbers, lost, 512)
        exchange.signal(numbers, numbers, lost, torch.zeros(2, dtype=torch.int32), 16, 3)
        exchange.wait(numbers, numbers, lost, 60.0)
        exchange.wait(numbers, numbers, lost, 0.5)
        exchange.sum_rows(rows[0], numbers[None], None)
        exchange.sum_rows(rows[0], numbers[None], torch.ones(1, 2))
    return compiled


def check_assembly():
    for arch in (80, 90, 100):
        outputs, packets, signal, *waits, _, _ = assembly(arch)
        assert "st.global.v4" in outputs and "st.global.v4" in packets
        # Its one atomic counts the epoch, in local memory: PCIe usually has none for a peer's.
        assert "st.release.sys.global.b64" in signal and signal.count("atom.") == 1
        for wait in waits:
            assert wait.count("ld.global.sys.acquire") == 2 and wait.count("%globaltimer") >= 2


def test_rows_move_16_bytes_at_a_time_and_flags_order_them_system_wide():
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", f"import {__name__} as tests; tests.check_assembly()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=True,
        timeout=300,
    )


def weighted_sum():
    from moekit.kernels import exchange

    rows, places = torch.randn(6, 1100), torch.tensor([[0, 4, -1], [-1, -1, -1], [2, 2, 3]])
    rows[5] = torch.nan
    weights = torch.rand(3, 3).masked_fill(places < 0, torch.nan)
    expected = torch.einsum("tk,tkh->th", weights.nan_to_num(), rows[places.clamp(min=0)])
    torch.testing.assert_close(exchange.sum_rows(rows, places, weights), expected)
    torch.testing.assert_close(sum_rows(rows, places, weights), expected)


def test_the_sum_kernel_and_its_twin_skip_holes(worlds):
    worlds[1].run(weighted_sum)
