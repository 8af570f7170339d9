import json
import types

import huggingface_hub
import pytest
import torch
from safetensors import safe_open

import moekit
from tests.checkpoints import tiny, writers


def summary_of(moekit_command, *arguments):
    status, out, error = moekit_command("inspect", *arguments, "--json", "--device", "cpu")
    assert (status, error) == (0, "")
    return json.loads(out)


def expert_bytes(model):
    experts = [module for module in model.modules() if isinstance(module, moekit.Experts)]
    return sum(tensor.nbytes for module in experts for tensor in module.buffers())


def test_it_reports_the_shape_without_reading_a_value(folder, moekit_command):
    config, tensors = tiny.read_checkpoint(folder)
    tiny.write_checkpoint(folder, config, {k: v * torch.nan for k, v in tensors.items()})
    expected = {
        "version": 1,
        "family": "Qwen3-MoE",
        "moe_layers": [1],
        "num_experts": 8,
        "top_k": 2,
        "hidden_size": 64,
        "intermediate_size": 32,
        "format": "int8",
        "backend": "cpu",
        "expert_bytes": 8 * (3 * 64 * 32 + 4 * (32 + 32 + 64)),
    }
    assert expected.items() <= summary_of(moekit_command, folder, "--quantize", "int8").items()
    assert "8, gated silu" in moekit_command("inspect", folder)[1]


@pytest.mark.parametrize(
    "source", ["gpt-oss", "deepseek-v4", "NVFP4", "FP8", "W4A16_ASYM", "W8A16"]
)
def test_its_memory_is_the_loaded_model_s(source, tmp_path, moekit_command):
    if source in tiny.FAMILIES:
        tiny.saved(tiny.tiny_model(source), tmp_path)
    else:
        tiny.write_checkpoint(tmp_path, *writers.compressed_qwen(tmp_path, source)[:2])
    summary, model = summary_of(moekit_command, tmp_path), moekit.load_model(tmp_path)
    assert summary["expert_bytes"] == expert_bytes(model)
    assert summary["total_bytes"] == sum(tensor.nbytes for tensor in model.state_dict().values())


def test_it_never_asks_for_a_tensor_s_values(folder, moekit_command, monkeypatch):
    def headers_alone(path, framework):
        file = safe_open(path, framework)
        return types.SimpleNamespace(keys=file.keys, get_slice=file.get_slice)

    monkeypatch.setattr("moekit.checkpoints.source.safe_open", headers_alone)
    assert summary_of(moekit_command, folder)["num_experts"] == 8


def test_a_hub_model_s_weights_are_not_downloaded(folder, tmp_path, moekit_command, monkeypatch):
    expected = summary_of(moekit_command, folder)
    remote = safe_open((folder / "model.safetensors").rename(tmp_path / "remote"), "pt")
    slices = {name: remote.get_slice(name) for name in remote.keys()}
    header = types.SimpleNamespace(
        tensors={
            name: types.SimpleNamespace(dtype=one.get_dtype(), shape=one.get_shape())
            for name, one in slices.items()
        }
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(folder))
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", lambda *_, **__: header)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert summary_of(moekit_command, "some/model") == expected | {"model": "some/model"}


def test_a_hub_failure_gets_one_line(refused, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert "some/model is not a folder, and the hub" in refused("inspect", "some/model")
