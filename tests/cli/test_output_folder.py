"""`moekit quantize` loses no file, of its input or of what was at OUT."""

import json
import signal
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import moekit
from moekit.checkpoints import hub
from tests.checkpoints import tiny
from tests.cli import signalled
from tests.parallel.world import CONTEXT

INT8 = ("--format", "int8")
KEPT = ("README.md", "USE_POLICY.md", "LICENSE", "additional_chat_templates/tool_use.jinja")
COPIES = ("pytorch_model.bin", "original/model.safetensors", "original/config.json")


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_other_files_are_copied_and_never_run(folder, moekit_command):
    put(folder, KEPT)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config, tensors = tiny.read_checkpoint(folder)
    tiny.write_checkpoint(folder, config | {"auto_map": {"AutoConfig": "own.Config"}}, tensors)
    save_file({"mtp.fc.weight": torch.ones(2)}, folder / "mtp.safetensors")
    expected = listing(folder)
    put(folder, (*COPIES, ".git/HEAD"))
    said = moekit_command("quantize", folder, out := folder / "int8", *INT8)[1]
    assert listing(out) == expected and not (folder / "ran").exists()
    for name in (*KEPT, "own.py", "mtp.safetensors"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    assert "weights: original, pytorch_model.bin" in said


def test_a_repository_s_other_files_are_fetched_but_not_its_other_weights(
    folder, tmp_path, moekit_command, monkeypatch
):
    put(remote := tmp_path, KEPT)
    cached = listing(folder)
    monkeypatch.setattr(hub, "_snapshot", mock.Mock(return_value=folder))
    files = [*cached, *KEPT, *COPIES, ".gitattributes"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", mock.Mock(return_value=files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: remote / file)
    assert moekit_command("quantize", "someone/model", tmp_path / "out", *INT8)[0] == 0
    assert listing(tmp_path / "out") == {*cached, *KEPT}


def test_the_output_does_not_name_the_input_s_weights_file(folder, moekit_command):
    config, tensors = tiny.read_checkpoint(folder)
    tiny.write_checkpoint(folder, config | {"transformers_weights": "own.safetensors"}, tensors)
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    moekit_command("quantize", folder, out := folder.parent / "out", *INT8)
    assert "own.safetensors" not in listing(out)
    assert moekit.load_layer(out, 1).experts.up_weight.dtype == torch.int8


@pytest.mark.parametrize("hops", [1, 2])
def test_overwrite_spares_an_input_that_links_into_it(hops, folder, tmp_path, refused):
    views = [folder]
    for hop in range(hops):
        views.append(tmp_path / f"view{hop}")
        views[-1].mkdir()
        for path in views[-2].iterdir():
            (views[-1] / path.name).symlink_to(path)
    assert "being read" in refused("quantize", views[-1], views[-2], *INT8, "--overwrite")


def test_a_folder_that_exists_is_filled_and_not_replaced(folder, tmp_path, moekit_command):
    """A mount point cannot be renamed, and its parent may be on another file system."""
    (out := tmp_path / "volume").mkdir(0o750)
    (out / "lost+found").mkdir()
    before, beside = out.stat(), tmp_path.stat()
    for flags in (INT8, ("--format", "int4", "--overwrite")):
        assert moekit_command("quantize", folder, out, *flags)[0] == 0
        assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert {path.name for path in out.iterdir()} == {*listing(folder), "lost+found"}
    assert tmp_path.stat().st_mtime_ns == beside.st_mtime_ns


@pytest.mark.parametrize("last_move", [2, 8])
def test_a_stop_while_the_files_are_exchanged_brings_the_old_ones_back(
    last_move, folder, moekit_command, monkeypatch
):
    moekit_command("quantize", folder, out := folder.parent / "out", *INT8)
    before = {name: (out / name).read_bytes() for name in listing(out)}
    rename, moves = Path.rename, iter(range(100))

    def interrupted(path, target):
        rename(path, target)
        if next(moves) == last_move:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    assert moekit_command("quantize", folder, out, "--format", "int4", "--overwrite")[0] == 130
    assert {name: (out / name).read_bytes() for name in listing(out)} == before


def test_nothing_is_overwritten_unasked(folder, tmp_path, moekit_command, refused):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "already exists" in refused("quantize", folder, out, "--format", "int8")
    assert "not a checkpoint" in refused("quantize", folder, out, "--format", "int8", "--overwrite")
    for target in (folder, tmp_path):
        assert "being read" in refused(
            "quantize", folder, target, "--format", "int8", "--overwrite"
        )
    (out / "notes.txt").unlink()
    assert moekit_command("quantize", folder, out, "--format", "int8")[0] == 0
    assert "already exists" in refused("quantize", folder, out, "--format", "nvfp4")
    assert moekit_command("quantize", folder, out, "--format", "nvfp4", "--overwrite")[0] == 0
    assert "nvfp4" in json.loads((out / "config.json").read_text())["quantization_config"]["format"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


def test_a_failed_run_keeps_the_checkpoint_it_was_to_replace(folder, moekit_command, refused):
    out = folder.parent / "out"
    moekit_command("quantize", folder, out, "--format", "int8")
    before = (out / "model.safetensors").read_bytes()
    config, tensors = tiny.read_checkpoint(folder)
    tensors["model.layers.1.mlp.experts.7.down_proj.weight"][0, 0] = torch.nan
    tiny.write_checkpoint(folder, config, tensors)
    message = refused("quantize", folder, out, "--format", "nvfp4", "--overwrite")
    assert "experts.7.down_proj" in message and "NaN" in message
    assert (out / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(
    number, folder, tmp_path, tmp_path_factory
):
    arguments = ["quantize", folder, tmp_path / "out", "--format", "int8"]
    errors = tmp_path_factory.mktemp("run") / "stderr"
    run = CONTEXT.Process(
        target=signalled.before_the_config_is_written, args=(number, arguments, errors)
    )
    run.start()
    run.join()
    assert run.exitcode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in errors.read_text()
    assert list(tmp_path.rglob("config.json")) == [folder / "config.json"]
    left = [path.name for path in tmp_path.iterdir() if path != folder]
    assert not left or (number == signal.SIGKILL and left[0].startswith(".out.partial-"))
