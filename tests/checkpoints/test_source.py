"""Finding a checkpoint's files: in folders, in the hub's cache, and on a mock of the hub."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, errors

import moekit
from moekit import MoEError
from moekit.checkpoints import source
from moekit.checkpoints.source import INDEX_FILE, SINGLE_FILE, Checkpoint
from tests.checkpoints import tiny

REPOSITORY = "someone/model"


def write(folder, value, **config):
    return tiny.write_checkpoint(folder, config, {"weight": torch.tensor(value)})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The repository's folder in an offline cache. `main` holds 1, and `old` 2 and, inside, 3."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "models--someone--model"
    for folder in ("refs", "snapshots"):
        (root / folder).mkdir(parents=True)
    for value, branch in enumerate(("main", "old"), 1):
        (root / "refs" / branch).write_text(str(value) * 40)
        write(root / "snapshots" / (str(value) * 40), value)
    write(root / "snapshots" / ("2" * 40) / "inner", 3)
    return root


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_revision_and_a_subfolder_are_found_in_the_cache(is_complete, cache, monkeypatch):
    if not is_complete:  # as transformers leaves it, with no licence
        refusal = mock.Mock(side_effect=errors.LocalEntryNotFoundError("LICENSE is missing"))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", refusal)
    assert Checkpoint(REPOSITORY)["weight"] == 1
    assert Checkpoint(REPOSITORY, revision="old")["weight"] == 2
    assert Checkpoint(REPOSITORY, revision="2" * 40, subfolder="inner")["weight"] == 3
    with pytest.raises(MoEError, match="the hub did not supply it"):
        Checkpoint(REPOSITORY, revision="absent")


def test_a_shard_is_fetched_from_the_commit_and_subfolder_of_its_config(cache, monkeypatch):
    path = cache / "snapshots" / ("2" * 40) / "inner" / SINGLE_FILE
    download = mock.Mock(return_value=path.rename(cache / "blob"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert Checkpoint(REPOSITORY, revision="old", subfolder="inner")["weight"] == 3
    download.assert_called_once_with(REPOSITORY, f"inner/{SINGLE_FILE}", revision="2" * 40)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (errors.GatedRepoError, "Access to this model is restricted. You must accept its terms"),
        (errors.RepositoryNotFoundError, "Repository Not Found"),
    ],
)
def test_the_hub_s_own_reason_is_given(kind, reason, cache, monkeypatch):
    error = kind(f"403 Client Error. (Request ID: 1)\n\n{reason}.", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(MoEError, match=reason) as caught:
        moekit.load_layer("someone/other", 0)
    assert "\n" not in str(caught.value)


def test_a_folder_has_subfolders_but_no_revisions(tmp_path):
    write(write(tmp_path, 1) / "inner", 2)
    assert Checkpoint(tmp_path, revision="main", subfolder="inner")["weight"] == 2
    with pytest.warns(UserWarning, match="revision='old' has no effect"):
        assert Checkpoint(tmp_path, revision="old")["weight"] == 1
    with pytest.raises(MoEError, match=r"subfolder is '\.\.'"):
        Checkpoint(tmp_path / "inner", subfolder="..")


def test_the_config_may_name_the_weights_file_or_its_index(tmp_path):
    write(tmp_path, 1).joinpath(SINGLE_FILE).rename(tmp_path / "own.safetensors")
    index = {"weight_map": {"weight": "own.safetensors"}}
    (tmp_path / "own.safetensors.index.json").write_text(json.dumps(index))
    for name in ("own.safetensors", "own.safetensors.index.json"):
        assert Checkpoint(write(tmp_path, 2, transformers_weights=name))["weight"] == 1
    for name in ("../own.safetensors", "own.bin"):
        with pytest.raises(MoEError, match="transformers_weights"):
            Checkpoint(write(tmp_path, 2, transformers_weights=name))


def test_a_single_file_beside_shards_is_read_with_a_warning(tmp_path):
    write(tmp_path, 1).joinpath(SINGLE_FILE).rename(tmp_path / "shard.safetensors")
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {"weight": "shard.safetensors"}}))
    with pytest.warns(UserWarning, match="remove it if the shards are newer"):
        assert Checkpoint(write(tmp_path, 2))["weight"] == 2


def test_gguf_is_called_by_its_name(tmp_path, cache):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    shutil.copytree(cache, tmp_path / "models--someone--model-GGUF")
    next(tmp_path.glob(f"*-GGUF/snapshots/1*/{SINGLE_FILE}")).unlink()
    for place in (file, tmp_path, "someone/model-GGUF", "someone/model-GGUF/model.gguf"):
        with pytest.raises(MoEError, match="is a GGUF file"):
            moekit.load_layer(place, 0)


def test_a_shard_s_header_is_not_parsed_again_for_each_layer(tmp_path, monkeypatch):
    tiny.saved(tiny.tiny_model("olmoe", num_hidden_layers=6), tmp_path)
    monkeypatch.setattr(source, "safe_open", opened := mock.Mock(wraps=source.safe_open))
    moekit.load_model(tmp_path)
    assert opened.call_count == 1
