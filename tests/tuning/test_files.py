"""Which tuned file a layer gets, and what a broken one does."""

import dataclasses
import json
import warnings
from pathlib import Path

import pytest
import torch

from moekit.backends.triton.schedule import Schedule
from moekit.backends.triton.variants import KERNELS
from moekit.kernels.gemm.tile import GemvTile, Tile
from moekit.measuring.workloads import STANDARD, TOKENS
from moekit.tuning import files
from moekit.tuning.records import KernelConfig
from tests.tuning.problems import H100, call, problem

pytestmark = pytest.mark.filterwarnings("error:ignoring the tuned file")
OLMOE = problem("olmoe", "bf16")
STEM = "E=64,k=8,H=2048,I=1024,gated,format=16-bit"
HERE = f"{STEM},sm=90,device=NVIDIA_H100_80GB_HBM3,triton=3.6.json"
VERSION_1 = """{
  "version": 1,
  "entries": {
    "1": {"kernel": "token", "tokens": 1,
          "up": {"rows": 2, "depth": 2, "stages": 1, "warps": 8, "blocks": 4, "registers": 80},
          "down": {"rows": 4, "depth": 1, "stages": 1, "warps": 4, "blocks": 1, "reach": 1}},
    "64": {"kernel": "portable", "tokens": 16,
           "up": {"rows": 64, "depth": 64, "stages": 5, "warps": 4, "blocks": 1, "reach": 1},
           "down": {"rows": 128, "depth": 32, "stages": 2, "warps": 8, "blocks": 2, "reach": 1}}
  }
}"""
ENTRIES = {
    1: KernelConfig("gemv", 1, GemvTile(2, 2, 1, 8, 4, max_registers=80), GemvTile(4, 1, 1, 4)),
    64: KernelConfig("portable", 16, Tile(64, 64, 5, 4), Tile(128, 32, 2, 8, 2)),
}


def schedule(shape="olmoe", format="bf16", **keywords):
    return Schedule(call(shape, format, **keywords))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens(user, encoding):
    (user / HERE).write_text(VERSION_1, encoding, newline="\r\n")
    assert files.find(OLMOE, KERNELS) == (str(user / HERE), ENTRIES)


def test_what_is_written_is_read_back(user):
    files.write(user / files.file_name(OLMOE), ENTRIES)
    assert files.read(user / HERE, KERNELS) == ENTRIES


def test_a_failed_write_leaves_the_old_file(user, monkeypatch):
    (user / HERE).write_text(VERSION_1)

    def full_disk(path, text):
        path.write_bytes(text[:20].encode())
        raise OSError("no space left")

    monkeypatch.setattr(type(user), "write_text", full_disk)
    with pytest.raises(OSError, match="no space"):
        files.write(user / HERE, {1: ENTRIES[1]})
    assert [path.read_text() for path in user.iterdir()] == [VERSION_1]


def test_the_nearest_count_wins(user):
    files.write(user / HERE, ENTRIES)
    chosen = [schedule().config(tokens) for tokens in (1, 6, 12, 64, 9000)]
    assert chosen == [ENTRIES[1]] * 2 + [ENTRIES[64]] * 3
    assert schedule().config(1, permuted=True).kernel == "portable"


def test_the_order_of_fallback(user, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHIPPED", tmp_path / "shipped")
    order = [
        user / HERE,
        user / HERE.replace("3.6", "3.10"),
        user / HERE.replace("3.6", "3.9"),
        user / HERE.replace("H100_80GB_HBM3", "H200"),
        files.SHIPPED / HERE,
    ]
    others = [HERE.replace(*change) for change in (("sm=90", "sm=80"), ("k=8", "k=4"))]
    for path in [*order, *(user / name for name in others)]:
        files.write(path, ENTRIES)
    for path in order:
        assert schedule().tuned.source == str(path)
        path.unlink()
    assert schedule().tuned.source == "the defaults"


def test_each_format_has_its_own_file():
    formats = ("bf16", "fp32", "fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "int4")
    problems = [problem("olmoe", format) for format in formats]
    problems.append(problem("olmoe", "fp8-block", input_format="none"))
    assert len({files.file_name(one) for one in problems}) == len(problems)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (VERSION_1, "", "Expecting value"),
        (VERSION_1, "[]", "expected a JSON object"),
        (VERSION_1, "[" * 100_000, "nested"),
        ('"version": 1', '"version": 2', "version is 2"),
        ('"entries"', '"rows"', "not configs"),
        ('"64"', '"0"', "all positive"),
        ('"64"', '"many"', "many"),
        ('"portable"', '"fast"', "kernel is 'fast'"),
        ('"rows": 64', '"rows": 48', "block_n is 48 ('rows' in a file)"),
        ('"rows": 64', '"rows": 64.0', "block_n is 64.0"),
        ('"warps": 8, "blocks": 4', '"warps": 2, "blocks": 4', "more blocks than warps"),
        ('"depth": 64', '"depth": 512', "shared memory"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_file_gets_one_warning_and_the_defaults(user, old, new, cause):
    (user / HERE).write_text(VERSION_1.replace(old, new))
    with warnings.catch_warnings(record=True, action="always") as caught:
        chosen = [schedule().config(64) for _ in range(2)]
    assert chosen == [KERNELS["portable"].default(OLMOE, 64)] * 2
    (warning,) = caught
    assert HERE in str(warning.message) and cause in str(warning.message)


def test_a_folder_that_is_missing_gets_a_warning(user):
    user.rmdir()
    with pytest.warns(UserWarning, match="MOEKIT_CONFIG_DIR names it"):
        schedule()


@pytest.mark.parametrize(("shape", "format"), STANDARD)
def test_a_sound_file_is_shipped_for_each_standard_workload(user, shape, format):
    of = problem(shape, format)
    found = files.find(
        problem(shape, format, dataclasses.replace(H100, name="NVIDIA H200")), KERNELS
    )
    assert found.source == str(files.SHIPPED / files.file_name(of))
    assert set(TOKENS) <= set(found.entries)
    assert all(config.kernel in of.kernels for config in found.entries.values())


def test_a_call_that_the_tuned_kernels_cannot_take_gets_the_portable_one(user):
    of = schedule("qwen3-30b", "int4", dtype=torch.float32)
    assert {of.config(tokens).kernel for tokens in TOKENS} == {"portable"}


@pytest.mark.parametrize(("format", "block_m"), [("fp8-tensor", 192), ("fp8-channel", 128)])
def test_three_consumers_serve_only_layers_with_static_scales(user, format, block_m):
    tile, path = Tile(256, 128, 3, 4), user / files.file_name(problem("olmoe", format))
    files.write(path, {64: KernelConfig("persistent", 192, tile, tile)})
    assert schedule("olmoe", format).config(512).block_m == block_m


def test_a_file_that_the_first_release_tuned_keeps_its_meaning_and_its_keys(user):
    stored = Path(__file__).parent.parent / "data" / "tuned_version_1.json"
    entries = files.read(stored, KERNELS)
    assert entries == {
        1: KernelConfig("gemv", 1, GemvTile(4, 2, 2, 8, 4, 1, 96), GemvTile(8, 1, 2, 4, 1, 2)),
        32: KernelConfig(
            "weight_only", 8, Tile(64, 128, 3, 4, 1, 2), Tile(128, 128, 2, 4, 4, 1, 80)
        ),
        128: KernelConfig("portable", 16, Tile(64, 64, 5, 4), Tile(128, 32, 2, 8, 2)),
        2048: KernelConfig(
            "persistent", 128, Tile(256, 128, 4, 4, 1, 2, 0, 2), Tile(256, 128, 3, 4)
        ),
    }
    files.write(user / "again.json", entries)
    again, before = (json.loads(path.read_bytes()) for path in (user / "again.json", stored))
    for gemm in ("up", "down"):
        assert before["entries"]["1"][gemm].pop("hints") == 0
    assert again == before
