import json

import pytest

from moekit.backends.cpu import CpuBackend
from moekit.cli import bench
from moekit.measuring.timing import Ceilings


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr(bench, "measure_ceilings", lambda *_: Ceilings(1e9, 2e9, 4e9))


def test_the_table_has_a_row_for_each_count(moekit_command, device):
    # Far from the floor, since other tests slow the measuring of a CPU's limits.
    shape = "8x2x32x16" if device == "cpu" else "8x2x128x64"
    status, out, _ = moekit_command("bench", shape, "--tokens", "32, 1", "--device", device)
    _, titles, *rows = out.splitlines()
    assert status == 0 and titles.split()[:4] == ["tokens", "µs", "TFLOP/s", "GB/s"]
    assert [row.split()[0] for row in rows] == ["1", "32"]
    assert all(float(row.split()[4]) > 1 for row in rows)


def test_rates_and_the_floor_follow_from_the_shape(moekit_command, known_ceilings):
    arguments = ("8x2x128x64", "--tokens", "1,64", "--device", "cpu", "--json")
    one, many = json.loads(moekit_command("bench", *arguments)[1])["rows"]
    weights = 3 * 128 * 64
    assert one["floor_microseconds"] == pytest.approx((2 * weights + 2 * 128) * 2 / 1e3)
    assert many["floor_microseconds"] == pytest.approx(64 * 2 * 2 * weights / 2e3)
    assert many["teraflops"] * many["microseconds"] == pytest.approx(64 * 2 * 2 * weights / 1e6)


def test_a_checkpoint_gives_its_shape(folder, moekit_command, known_ceilings, tmp_path):
    config, chart = json.loads((folder / "config.json").read_text()), tmp_path / "chart.svg"
    arguments = ("--format", "int8", "--tokens", 2, "--device", "cpu", "--plot", chart)
    status, out, _ = moekit_command("bench", folder, *arguments)
    sizes = f"{config['hidden_size']} x {config['moe_intermediate_size']}"
    assert status == 0 and f"top-{config['num_experts_per_tok']}, {sizes}, int8" in out
    assert "<svg" in chart.read_text()


def test_a_wrong_output_gets_no_time(refused, known_ceilings, monkeypatch):
    run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *arguments: run(*arguments) * 1.05)
    assert "error of cpu is 0.0" in refused("bench", "8x2x128x64", "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["qwen"], "qwen3-30b"),
        (["4x8x64x64"], "TOP_K <= EXPERTS"),
        (["1000000000x8x64x64"], "expected at most 65536"),
        (["--format", "fp4"], "format is 'fp4'"),
        (["--tokens", "1,,2"], "--tokens is '1,,2'"),
        (["--tokens", "0"], "--tokens is '0'"),
        (["--plot", "chart.txt"], "--plot is chart.txt"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, refused):
    assert cause in refused("bench", *arguments)
