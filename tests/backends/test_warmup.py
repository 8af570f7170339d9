"""Warm-up on an H100's configs, with no GPU: launches go as far as Triton's look-up of a kernel."""

import collections
import itertools
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton

from moekit import MoE, Router, Routing, quantize_rows
from moekit.backends.triton.backend import TritonBackend
from moekit.kernels.launcher import Launcher
from tests.kernels import offline
from tests.support import build, random_weights

EXPERTS, SIDE, MOST = 32, 128, 2100
COUNTS = [*range(1, 140), *range(140, MOST, 37), 256, 512, 1024, 2048, MOST]


@pytest.fixture
def variants(monkeypatch):
    # So that calls on both sides of this limit are among the counts.
    monkeypatch.setattr("moekit.backends.triton.pipeline._MOST_KEPT_BYTES", 1_500_000)
    with offline.looking_up() as asked:
        yield asked


@pytest.mark.parametrize(
    ("format", "top_k", "arguments"),
    [
        (None, 8, {}),
        ("fp8-block", 6, {}),
        ("nvfp4", 2, {}),
        ("int4", 4, {"expert_map": (torch.arange(4 * EXPERTS) - 3 * EXPERTS).clamp(min=-1)}),
        ("fp8-block", 4, {"input_format": "fp8-group128", "batch_invariant": True}),
    ],
    ids=["bf16", "fp8-block", "nvfp4", "expert-map", "batch-invariant"],
)
def test_no_token_count_needs_a_kernel_that_warmup_missed(variants, format, top_k, arguments):
    weights = random_weights(EXPERTS, SIDE, SIDE, format=format)
    experts = build("triton", weights, **{"input_format": "auto"} | arguments)
    layer = MoE(Router(experts.num_experts, top_k), experts)
    layer.warmup(MOST)
    warm = set(variants)
    assert warm
    for tokens in COUNTS:
        x = torch.zeros(tokens, SIDE, dtype=torch.bfloat16)
        logits = torch.zeros(tokens, experts.num_experts)
        layer(x, logits=logits)
        layer(x, logits=logits.bfloat16(), return_routing=True)
        best = logits.bfloat16().topk(top_k)
        layer(x, routing=Routing(best.indices, best.values))
        assert [name for name, _ in variants - warm] == [], f"at {tokens} tokens"


def test_experts_alone_warm_up_for_every_routing(variants):
    experts = build("triton", random_weights(EXPERTS, SIDE, SIDE, format="int4"))
    experts.warmup(300, 4)
    warm = set(variants)
    for tokens in range(1, 301):
        best = torch.zeros(tokens, EXPERTS).topk(4)
        x = torch.zeros(tokens, SIDE, dtype=torch.bfloat16)
        experts(x, Routing(best.indices, best.values.bfloat16()))
        experts(x, Routing(best.indices.int(), best.values))
    assert warm and variants == warm


@pytest.mark.parametrize("format", [None, "fp8-block", "nvfp4"])
def test_calls_that_share_a_launcher_need_the_same_kernels(variants, format):
    """A launcher trusts its first look-up, so a call of another kind would run the wrong code."""
    needed, start = collections.defaultdict(set), Launcher.start

    def note(launcher, kernel, *arguments, **options):
        variants.clear()
        start(launcher, kernel, *arguments, **options)
        needed[launcher, kernel] |= variants

    experts = build(
        "triton", random_weights(EXPERTS, SIDE, SIDE, format=format), input_format="auto"
    )
    routers = [Router(EXPERTS, 4), Router(EXPERTS, 4, selection_bias=torch.zeros(EXPERTS))]
    routers += [Router(EXPERTS, 4, scoring="sigmoid")]
    with mock.patch.object(Launcher, "start", note):
        for tokens in (1, 2, 3, 8, 9, 11, 32, 33, 128, 129, 191, 256, 257, 2048, 2049):
            x = torch.zeros(tokens * SIDE + 1, dtype=torch.bfloat16)[tokens % 2 :]
            x = x[: tokens * SIDE].view(tokens, SIDE)
            for router, dtype in itertools.product(routers, (torch.float32, torch.bfloat16)):
                MoE(router, experts)(x, logits=torch.zeros(tokens, EXPERTS, dtype=dtype))
            inputs = [
                x,
                *(quantize_rows(x, name) for name in ("fp8-token", "fp8-group128", "nvfp4")),
            ]
            kinds = itertools.product(
                inputs, (torch.int32, torch.int64), (torch.float32, torch.bfloat16)
            )
            for rows, id_dtype, dtype in kinds:
                ids = torch.zeros(tokens, 4, dtype=id_dtype)
                experts(rows, Routing(ids, ids.to(dtype)))
                experts.routes(rows, Routing(ids, ids.to(dtype)))
    assert len(needed) > 100
    assert {len(keys) for keys in needed.values()} == {1}


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "_gemv_up"), (8, "_weight_only_gemm")])
@pytest.mark.parametrize("told_by", ["expert_map", "expected_rows"])
def test_a_batch_of_mostly_holes_is_permuted_unless_it_is_tiny(variants, told_by, tokens, kernel):
    expert_map = (torch.arange(8 * EXPERTS) - 7 * EXPERTS).clamp(min=-1)
    experts = build(
        "triton",
        random_weights(EXPERTS, SIDE, SIDE, format="fp8-block"),
        expert_map=expert_map if told_by == "expert_map" else None,
    )
    ids = torch.zeros(tokens, 8, dtype=torch.int32)
    routing = Routing(
        ids, ids.float(), expected_rows=tokens if told_by == "expected_rows" else None
    )
    experts(torch.zeros(tokens, SIDE, dtype=torch.bfloat16), routing)
    assert kernel in {name for name, _ in variants}


@pytest.fixture
def cold_warmup(monkeypatch, tmp_path):
    """It gives whether each kernel that this process asked Triton for was in the cache."""
    hits = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda *, cache_hit, **_: hits.append(cache_hit)
    )

    def warm_up(architecture):
        with (
            offline.compiling_for(architecture),
            mock.patch.object(TritonBackend, "declines", return_value=None),
        ):
            build("triton", random_weights(3, 48, 48)).warmup(1, 1)
        return hits

    return warm_up


# Each of these has an architecture for which no other test has compiled.
def test_other_processes_compile_each_kernel_once(cold_warmup, caplog):
    with caplog.at_level("INFO", "moekit"):
        hits = cold_warmup(86)
    assert len(hits) > 3 and all(hits)
    assert f"compiling {len(hits)} kernels" in caplog.text


def test_kernels_still_compile_when_the_workers_die(cold_warmup, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    hits = cold_warmup(87)
    assert len(hits) > 3 and not any(hits)


def test_a_kernels_cache_key_does_not_depend_on_the_kernels_before_it():
    script = """
import os
from moekit.kernels import permute
if child := os.fork():
    os.waitpid(child, 0)
    permute._rank.cache_key
print(permute._permute_in_one_program.cache_key, flush=True)
"""
    first, later = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert first == later
