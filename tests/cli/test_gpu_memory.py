"""`--gpu-memory`, with the CPU standing in for the GPU where there is none."""

import json
import re

import pytest

from moekit.cli import gpu_memory
from moekit.cli.gpu_memory import parse_size
from tests.cli.test_generate import transformers_answer


@pytest.fixture
def short_of_memory(device, monkeypatch):
    """The free memory lacks a quarter of the experts' bytes."""

    def with_cache(request, footprint, budget):
        free = footprint.gpu_bytes(footprint.experts) - sum(footprint.layer_bytes) // 4
        monkeypatch.setattr(gpu_memory, "free_bytes", lambda device: free)
        return gpu_memory.with_cache(request, footprint, budget)

    monkeypatch.setattr("moekit.cli.generate.is_gpu", lambda device: True)
    monkeypatch.setattr("moekit.cli.generate.with_cache", with_cache)


def test_a_model_that_does_not_fit_gets_a_cache(folder, moekit_command, device, short_of_memory):
    arguments = ("--max-new-tokens", 8, "--device", device)
    status, out, error = moekit_command("generate", folder, "Hello", *arguments)
    answer, _, figures = out.rpartition("\n\n")
    assert (status, answer) == (0, transformers_answer(folder, "Hello"))
    assert re.search(r"so the GPU caches \d of each layer's 8 experts", error)
    assert re.search(r"expert cache .*; cache hits: \d+%\n", figures)


def test_a_budget_that_nothing_fits_says_what_would(folder, refused, device, short_of_memory):
    error = refused("generate", folder, "Hi", "--device", device, "--gpu-memory", "500MB")
    assert "needs 1.5" in error and "even with an expert cache, and has 476.84 MiB" in error


def test_inspect_says_whether_it_fits_and_what_the_bus_allows(folder, moekit_command):
    def inspect(size, *flags):
        return moekit_command("inspect", folder, "--device", "cpu", "--gpu-memory", size, *flags)[1]

    assert "does not fit" in inspect("1GB") and "fits 2.00 GiB: it needs" in inspect("2GiB")
    summary = json.loads(inspect("2GiB", "--json"))
    short = f"{(summary['gpu']['needed_bytes'] - 1000) / 1e6}MB"
    entry = json.loads(inspect(short, "--json"))["gpu"]
    missed = summary["expert_bytes"] * summary["top_k"] / 8 * (1 - entry["slots"] / 8)
    assert entry["tokens_per_second"] == pytest.approx(25e9 / missed)
    assert "PCIe 4.0 x16, at 25 GB/s, allows" in inspect(short)


def test_sizes_have_decimal_and_binary_units():
    sizes = [parse_size(text) for text in ("12GB", "1.5 GiB", "900mb", "3MiB")]
    assert sizes == [12 * 10**9, 3 << 29, 9 * 10**8, 3 << 20]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(((size,), "expected a number and GB") for size in ("12", "-1GB", "1e9GB", "")),
        (("8GB", "--device", "cpu"), "--gpu-memory needs a GPU"),
        (("8GB", "--gpu-experts", 2), "were both given"),
    ],
)
def test_bad_budgets_are_refused(flags, message, folder, refused):
    assert message in refused("generate", folder, "Hi", "--gpu-memory", *flags)
