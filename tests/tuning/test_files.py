"""Which tuned file a layer gets, and what a broken one does."""

import dataclasses
import warnings

import pytest
import torch

from moekit.kernels.tile import Tile
from moekit.measuring.workloads import STANDARD, TOKENS
from moekit.tuning import files
from moekit.tuning.defaults import default_config
from moekit.tuning.records import Config
from moekit.tuning.schedule import Schedule
from tests.tuning.problems import H100, problem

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
    1: Config("token", 1, Tile(2, 2, 1, 8, 4, registers=80), Tile(4, 1, 1, 4)),
    64: Config("portable", 16, Tile(64, 64, 5, 4), Tile(128, 32, 2, 8, 2)),
}


def schedule(of=OLMOE, card=H100):
    return Schedule(of, card, batch_invariant=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens(user, encoding):
    (user / HERE).write_text(VERSION_1, encoding, newline="\r\n")
    assert files.find(OLMOE, H100) == (str(user / HERE), ENTRIES)


def test_what_is_written_is_read_back(user):
    files.write(user / files.file_name(OLMOE, H100), ENTRIES)
    assert files.read(user / HERE) == ENTRIES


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
    assert schedule().config(1, planned=True).kernel == "portable"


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
    assert len({files.file_name(one, H100) for one in problems}) == len(problems)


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
        ('"rows": 64', '"rows": 48', "rows is 48"),
        ('"rows": 64', '"rows": 64.0', "rows is 64.0"),
        ('"warps": 8, "blocks": 4', '"warps": 2, "blocks": 4', "more blocks than warps"),
        ('"depth": 64', '"depth": 512', "shared memory"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_file_gets_one_warning_and_the_defaults(user, old, new, cause):
    (user / HERE).write_text(VERSION_1.replace(old, new))
    with warnings.catch_warnings(record=True, action="always") as caught:
        chosen = [schedule().config(64) for _ in range(2)]
    assert chosen == [default_config(OLMOE, H100, 64)] * 2
    (warning,) = caught
    assert HERE in str(warning.message) and cause in str(warning.message)


def test_a_folder_that_is_missing_gets_a_warning(user):
    user.rmdir()
    with pytest.warns(UserWarning, match="MOEKIT_CONFIG_DIR names it"):
        schedule()


@pytest.mark.parametrize(("shape", "format"), STANDARD)
def test_a_sound_file_is_shipped_for_each_standard_workload(user, shape, format):
    of = problem(shape, format)
    found = files.find(of, dataclasses.replace(H100, name="NVIDIA H200"))
    assert found.source == str(files.SHIPPED / files.file_name(of, H100))
    assert set(TOKENS) <= set(found.entries)
    assert all(config.kernel in of.kernels for config in found.entries.values())


def test_a_call_that_the_tuned_kernels_cannot_take_gets_the_portable_one(user):
    of = problem("qwen3-30b", "int4", dtype=torch.float32)
    assert {schedule(of).config(tokens).kernel for tokens in TOKENS} == {"portable"}


@pytest.mark.parametrize(("stepwise", "tokens"), [(False, 192), (True, 128)])
def test_three_consumers_serve_only_layers_with_static_scales(user, stepwise, tokens):
    of = dataclasses.replace(problem("olmoe", "fp8-tensor"), stepwise=stepwise)
    tile = Tile(256, 128, 3, 4)
    files.write(user / files.file_name(of, H100), {64: Config("wide", 192, tile, tile)})
    assert schedule(of).config(512).tokens == tokens
