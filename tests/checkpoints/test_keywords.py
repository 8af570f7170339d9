"""`load_model` takes `from_pretrained`'s keywords, and says what it leaves out."""

import time

import pytest
import torch

import moekit
from moekit import MoEError, cli
from moekit.checkpoints import device_maps
from tests.checkpoints import shrunk, tiny
from tests.checkpoints.test_refusals import change_config, folder  # noqa: F401
from tests.support import relative_error

# ruff: noqa: F811


def test_dtype_may_be_a_name_or_auto(folder):
    assert moekit.load_model(folder, dtype="bfloat16").dtype == torch.bfloat16
    change_config(folder, dtype="float16")
    assert moekit.load_model(folder, dtype="auto").dtype == torch.float16
    assert moekit.load_layer(folder, 1, dtype="half").experts.up.dtype == torch.float16
    with pytest.raises(MoEError, match="did you mean 'bfloat16'"):
        moekit.load_model(folder, dtype="bflaot16")


def test_the_config_s_dtype_has_torch_s_spellings_and_another_is_mentioned(folder):
    for name in ("half", "torch.float16"):
        change_config(folder, dtype=name)
        assert moekit.load_layer(folder, 1, dtype="auto").experts.up.dtype == torch.float16
    change_config(folder, dtype="fp16")
    with pytest.warns(UserWarning, match="dtype is 'fp16'.*float32 is used"):
        moekit.load_layer(folder, 1, dtype="auto")


def test_subfolder_and_attention_are_passed_on(folder):
    model = moekit.load_model(folder.parent, subfolder=folder.name, attn_implementation="eager")
    assert model.config._attn_implementation == "eager"
    with pytest.raises(MoEError, match="flush"):
        moekit.load_model(folder, attn_implementation="flush")


@pytest.mark.parametrize(
    "device_map", ["cpu", "auto", {"": "cpu"}, {"model": "cpu", "lm_head": "cpu"}]
)
def test_a_device_map_is_followed(device_map, folder):
    expected = tiny.logits(moekit.load_model(folder))
    found = tiny.logits(moekit.load_model(folder, device_map=device_map))
    assert relative_error(found.cpu(), expected) < 1e-4


def test_a_device_map_that_offloads_or_has_gaps_is_refused(folder):
    for device_map, cause in (
        ({"model": "cpu", "lm_head": "disk"}, "offloads"),
        ({"model": "cpu"}, "lm_head"),
    ):
        with pytest.raises(MoEError, match=cause):
            moekit.load_model(folder, device_map=device_map)


def test_an_automatic_map_makes_room_for_layers_that_are_not_loaded_yet(monkeypatch):
    import accelerate

    model, size = tiny.tiny_model("olmoe", num_hidden_layers=4), 2**30
    monkeypatch.setattr(
        accelerate.utils, "get_balanced_memory", lambda *_, **__: {0: 3.5 * size, 1: 3.5 * size}
    )
    monkeypatch.setattr(accelerate.utils.modeling, "get_max_memory", lambda memory: memory)
    monkeypatch.setattr(device_maps, "as_device", lambda index: index)
    sizes = {f"model.layers.{index}.mlp": size for index in range(4)}
    devices = device_maps.plan_devices(model, "auto", sizes)
    assert {device_maps.device_of(devices, path) for path in sizes} == {0, 1}


@torch.no_grad()
def test_a_vision_tower_can_be_kept(tmp_path):
    text = tiny.tiny_config("qwen3.5").to_dict()
    model = shrunk.multimodal_model("qwen3_5_moe", text, {"depth": 1, "out_hidden_size": 64})
    loaded = moekit.load_model(tiny.saved(model, tmp_path), vision=True)
    pixels, grid = torch.randn(4, 3 * 2 * 16 * 16), torch.tensor([[1, 2, 2]])
    features = (one.model.visual(pixels, grid).pooler_output for one in (loaded, model))
    assert type(loaded) is type(model) and relative_error(*features) < 1e-5
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < 1e-4
    config, tensors = tiny.read_checkpoint(tmp_path)
    misplaced = {
        name.replace("model.visual", "model.language_model.visual"): one
        for name, one in tensors.items()
    }
    text_only = moekit.load_model(tiny.write_checkpoint(tmp_path, config, misplaced))
    assert relative_error(tiny.logits(text_only), tiny.logits(model)) < 1e-4


def test_layers_beyond_the_config_s_count_are_mentioned(tmp_path):
    change_config(tiny.saved(tiny.tiny_model("olmoe"), tmp_path), num_hidden_layers=1)
    with pytest.warns(UserWarning, match="layer 1, which are left out"):
        moekit.load_model(tmp_path)
    with pytest.warns(UserWarning, match="layer 1, which are left out"):
        assert cli.run(["inspect", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "key", ["num_experts", "num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads"]
)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe"])
def test_an_absurd_size_is_refused_at_once(model_type, key, tmp_path):
    tiny.write_checkpoint(tmp_path, {"model_type": model_type, "num_experts": 8, key: 10**9}, {})
    with pytest.raises(MoEError, match=f"{key} is 1000000000; expected at most"):
        moekit.load_model(tmp_path)


def test_sizes_that_the_tensors_contradict_are_never_allocated(folder):
    change_config(folder, vocab_size=2**27)
    with pytest.raises(MoEError, match="weights outside the experts"):
        moekit.load_model(folder)


def test_loading_is_linear_in_the_layers(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_experts": 16}
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("olmoe", **sizes), tmp_path))
    moekit.load_model(tmp_path)
    seconds = []
    for count in (8, 80):
        layers = {
            name.replace("layers.0.", f"layers.{index}."): tensor
            for name, tensor in tensors.items()
            for index in range(count)
        }
        tiny.write_checkpoint(tmp_path, config | {"num_hidden_layers": count}, layers)
        start = time.process_time()
        moekit.load_model(tmp_path)
        seconds.append(time.process_time() - start)
    assert seconds[1] < 18 * seconds[0]
