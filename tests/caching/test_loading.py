"""`expert_cache` in the loaders, and the memory that a model is planned to take."""

from types import SimpleNamespace

import pytest
import torch

import moekit
from moekit import MoEError
from moekit.caching import budget, pages
from moekit.caching.budget import Footprint
from moekit.caching.experts import cache_counts
from moekit.generation.prefetch import prefetching
from tests.checkpoints import tiny
from tests.checkpoints.test_updates import two_checkpoints
from tests.support import on_devices, relative_error


@pytest.mark.parametrize(
    ("device", "family", "quantize"),
    on_devices(
        ("qwen3", None), ("gpt-oss", "mxfp4"), ("deepseek-v3", "int8"), gpu=[("qwen3", "int8")]
    ),
)
def test_a_cached_model_matches_the_whole_one_and_takes_an_update(
    device, family, quantize, tmp_path
):
    old, new = two_checkpoints(family, tmp_path)
    cached = moekit.load_model(old, device=device, quantize=quantize, expert_cache=4)
    for folder in (old, new):
        whole = moekit.load_model(folder, device=device, quantize=quantize)
        assert relative_error(tiny.logits(cached), tiny.logits(whole)) < 1e-5
        prompt = torch.tensor([[5, 9, 7]], device=device)
        found, expected = (
            moekit.generate(model, prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
            for model in (cached, whole)
        )
        assert torch.equal(found, expected)
        moekit.update_weights(cached, tiny.read_checkpoint(new)[1])
    routes, hits = cache_counts(cached)
    assert 0 < hits < routes


def test_the_loader_writes_each_weight_once_into_memory_of_its_own_size(tmp_path, monkeypatch):
    folder, sizes, map_pages = tiny.saved(tiny.tiny_model("qwen3"), tmp_path), [], pages._Pages

    def noted(file, size, **keywords):
        sizes.append(size)
        return map_pages(file, size, **keywords)

    monkeypatch.setattr(pages, "_Pages", noted)
    layer = moekit.load_layer(folder, 1, quantize="int8", expert_cache=4)
    assert sorted(sizes) == sorted(tensor.nbytes for tensor in layer.experts.buffers())


def test_a_host_that_is_too_small_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    folder = tiny.saved(tiny.tiny_model("qwen3"), tmp_path)
    monkeypatch.setattr(budget.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(pages, "_Pages", None)
    with pytest.raises(MoEError, match=r"needs [\d.]+ GiB of host memory"):
        moekit.load_model(folder, expert_cache=4)
    with pytest.raises(MoEError, match=r"needs [\d.]+ GiB of host memory"):
        moekit.load_layer(folder, 1, expert_cache=4)


def test_a_budget_pays_for_the_rest_and_the_staging_before_any_slot():
    expert, gib = 3 << 20, 1 << 30
    footprint = Footprint(
        experts=128, top_k=8, layer_bytes=(128 * expert,) * 48, other_bytes=3 * gib
    )
    # Of 8 GiB, 3 are taken and 1.5 are reserved. Two groups of 16 experts leave 3488 MiB.
    assert footprint.slots_within(8 * gib) == 3488 // (48 * 3) == 24
    assert footprint.slots_within(45 * gib // 2) == 128
    assert footprint.slots_within(footprint.least_bytes()) == 8
    assert footprint.slots_within(footprint.least_bytes() - 1) is None
    assert footprint.fetched_bytes(32) == 48 * 6 * expert


def test_prefetching_changes_no_result_and_a_right_guess_always_hits(device, tmp_path):
    folder = tiny.saved(tiny.tiny_model("qwen3"), tmp_path)
    first, second = (moekit.load_layer(folder, 1, device=device, expert_cache=2) for _ in range(2))
    both, rows = torch.nn.ModuleList([first, second]), torch.randn(20, 1, 64, device=device)
    expected = [second(x) for x in rows]
    routes, hits = cache_counts(second)
    assert hits < routes
    with prefetching(both, rows.device):
        for x, output in zip(rows, expected, strict=True):
            first(x)
            assert torch.equal(second(x), output)
    assert cache_counts(second) == (2 * routes, hits + routes)
    assert not first._forward_hooks and not second._forward_pre_hooks
