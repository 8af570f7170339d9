"""Bad checkpoints get one line that names the file or tensor, and the cause."""

import codecs
import json
import subprocess
import sys

import pytest
import torch

import moekit
from moekit import MoEError
from tests.checkpoints import tiny, writers

BLOCK = "model.layers.1.mlp"
INDEX = "model.safetensors.index.json"


def refusal(load, *arguments, **keywords):
    with pytest.raises(MoEError) as caught:
        load(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tmp_path):
    return tiny.saved(tiny.tiny_model("qwen3"), tmp_path)


@pytest.fixture
def sharded(tmp_path):
    return tiny.saved(tiny.tiny_model("qwen3"), tmp_path / "model", max_shard_size="40KB")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def block_names(tensors):
    return [
        name
        for name in tensors
        if "layers.1." in name
        and name.split("layers.1.")[1].startswith(("mlp.", "ffn.", "block_", "feed_", "mixer."))
        and not any(f"experts.{expert}." in name for expert in (1, 2, 4, 5, 6, 7))
    ]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_missing_or_misshapen_tensor_is_named(family, tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model(family), tmp_path))
    names = block_names(tensors)
    assert len(names) >= 3
    for name in names:
        tiny.write_checkpoint(tmp_path, config, {k: v for k, v in tensors.items() if k != name})
        assert f"{name} is missing" in refusal(moekit.load_layer, tmp_path, 1)
        tiny.write_checkpoint(tmp_path, config, tensors | {name: tensors[name][..., 1:]})
        assert f"{name} has shape" in refusal(moekit.load_layer, tmp_path, 1)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4A16", "W4A16_ASYM"])
def test_every_missing_or_misshapen_part_of_a_packed_weight_is_named(preset, tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, preset)
    for name in [name for name in stored if "experts.3.down_proj" in name]:
        if not name.endswith("weight_shape"):  # which is redundant
            tiny.write_checkpoint(tmp_path, config, {k: v for k, v in stored.items() if k != name})
            assert f"{name} is missing" in refusal(moekit.load_layer, tmp_path, 1)
        if not name.endswith("input_scale"):
            doubled = torch.cat([stored[name].flatten()] * 2).view(*stored[name].shape[:-1], -1)
            tiny.write_checkpoint(tmp_path, config, stored | {name: doubled})
            message = refusal(moekit.load_layer, tmp_path, 1)
            assert "experts.3.down_proj.weight" in message and "expected" in message


@pytest.mark.parametrize(
    "name",
    [
        "experts.8.up_proj.weight",
        "experts.3.up_proj.bias",
        "experts.3.up_proj.weight_scale",
        "gate.e_score_correction_bias",
        "shared_expert.up_proj.weight",
    ],
)
def test_an_extra_tensor_is_not_dropped(name, folder):
    config, tensors = tiny.read_checkpoint(folder)
    tiny.write_checkpoint(folder, config, tensors | {f"{BLOCK}.{name}": torch.ones(32)})
    for load in (lambda: moekit.load_layer(folder, 1), lambda: moekit.load_model(folder)):
        assert f"{BLOCK}.{name} is unexpected" in refusal(load)


def test_experts_stored_both_ways_are_refused(folder, tmp_path):
    config, separate = tiny.read_checkpoint(folder)
    model = tiny.tiny_model("qwen3")
    tiny.write_checkpoint(folder, config, separate | model.state_dict())
    assert "experts.0." in refusal(moekit.load_layer, folder, 1)


@pytest.mark.parametrize("value", [0, 1e-40, torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("preset", "part"), [("FP8_BLOCK", "weight_scale"), ("NVFP4A16", "weight_global_scale")]
)
@pytest.mark.parametrize("module", [f"{BLOCK}.experts.3.up_proj", "model.layers.0.mlp.up_proj"])
def test_a_dead_scale_is_named(module, preset, part, value, tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, preset)
    stored[f"{module}.{part}"].fill_(value)
    message = refusal(moekit.load_model, tiny.write_checkpoint(tmp_path, config, stored))
    assert f"{module}.{part}:" in message
    assert "expert 3" in message or "experts" not in module


@pytest.mark.parametrize("damage", ["missing", "misshapen", "extra"])
def test_a_damaged_dense_tensor_is_never_replaced_by_random_values(damage, folder):
    config, tensors = tiny.read_checkpoint(folder)
    name = "model.layers.0.self_attn.q_proj." + ("bias" if damage == "extra" else "weight")
    tensors[name] = torch.ones(3, 3)
    if damage == "missing":
        del tensors[name]
    assert name in refusal(moekit.load_model, tiny.write_checkpoint(folder, config, tensors))


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_truncated_file_is_named(keep, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    assert f"{path} is truncated" in refusal(moekit.load_layer, folder, 1)


def test_a_clone_without_git_lfs_is_told_what_it_lacks(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "model.safetensors is a Git LFS pointer" in refusal(moekit.load_layer, folder, 1)


def test_a_missing_shard_is_named(sharded):
    shard = json.loads((sharded / INDEX).read_text())["weight_map"][f"{BLOCK}.gate.weight"]
    (sharded / shard).unlink()
    assert f"{shard} is missing" in refusal(moekit.load_layer, sharded, 1)
    assert f"{shard} is missing" in refusal(moekit.load_model, sharded)


def test_a_layer_needs_only_its_own_shards(sharded):
    shards = json.loads((sharded / INDEX).read_text())["weight_map"]
    needed = {shard for name, shard in shards.items() if name.startswith(BLOCK)}
    others = set(shards.values()) - needed
    assert others
    for shard in others:
        (sharded / shard).unlink()
    assert moekit.load_layer(sharded, 1).experts.num_experts == 8


@pytest.mark.parametrize("path", ["../{}", "a/../../{}", "..\\{}", "absolute", "{}.bin", None])
def test_an_index_cannot_name_a_file_outside_its_folder(path, sharded):
    index = json.loads((sharded / INDEX).read_text())
    shard = index["weight_map"][f"{BLOCK}.gate.weight"]
    outside = (sharded / shard).rename(sharded.parent / shard)
    listed = str(outside) if path == "absolute" else path and path.format(shard)
    index["weight_map"] = {k: listed if v == shard else v for k, v in index["weight_map"].items()}
    (sharded / INDEX).write_text(json.dumps(index))
    assert "expected a .safetensors file in its folder" in refusal(moekit.load_layer, sharded, 1)


def test_an_index_that_disagrees_with_its_shards_is_refused(sharded):
    index = json.loads((sharded / INDEX).read_text())
    shard = index["weight_map"].pop(name := f"{BLOCK}.experts.3.up_proj.weight")
    (sharded / INDEX).write_text(json.dumps(index))
    assert f"holds tensor {name}" in refusal(moekit.load_model, sharded)
    index["weight_map"] |= {name: shard, "phantom": shard}
    (sharded / INDEX).write_text(json.dumps(index))
    assert "phantom is missing" in refusal(moekit.load_model, sharded)


def test_only_safetensors_is_read(folder):
    torch.save(tiny.read_checkpoint(folder)[1], folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "only safetensors is read" in refusal(moekit.load_model, folder)


def test_a_checkpoint_s_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
    names = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    change_config(folder, auto_map=names)
    assert type(moekit.load_model(folder)).__name__ == "Qwen3MoeForCausalLM"
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "dbrx"}, "model_type is 'dbrx'; expected a family"),
        ({"model_type": None}, "has no model_type"),
        ({"mlp_only_layers": [0, 1]}, "dense"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_experts_per_tok": "two"}, "num_experts_per_tok is 'two'"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob is 'false'"),
        ({"hidden_act": "mish"}, "hidden_act: activation is 'mish'"),
        ({"n_routed_experts": 4}, "expected them to agree"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "'W4A8_AWQ'"),
        ({"quantization_config": "fp8"}, "expected an object"),
    ],
)
def test_a_bad_config_is_explained(changes, cause, folder):
    change_config(folder, **changes)
    message = refusal(moekit.load_layer, folder, 1)
    assert cause in message and "config.json" in message


def test_a_dense_model_is_called_dense(folder):
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_size": 64}')
    assert "dense llama model" in refusal(moekit.load_model, folder)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"top": 1, "top": 2}'])
def test_a_config_that_is_not_a_json_object_is_named(text, folder):
    (folder / "config.json").write_text(text)
    assert "config.json" in refusal(moekit.load_layer, folder, 1)


def test_bad_arguments_are_named(folder):
    assert "a dense layer" in refusal(moekit.load_layer, folder, 0)
    for index in (2, -1, "1", True):
        assert f"index is {index!r}" in refusal(moekit.load_layer, folder, index)
    for keyword, value in (("dtype", torch.int8), ("quantize", "fp4"), ("device", "gpu")):
        assert keyword in refusal(moekit.load_layer, folder, 1, **{keyword: value})
    assert "does not exist" in refusal(moekit.load_layer, folder / "absent", 1)
    assert "is a file" in refusal(moekit.load_layer, folder / "config.json", 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark_crlf_and_aliases_reads_like_a_clean_one(encoding, sharded):
    expected = tiny.logits(moekit.load_model(sharded))
    for path in sharded.glob("*.json"):
        text = path.read_text().replace("\n", "\r\n")
        for usual in ('"num_experts"', '"num_local_experts"'):
            text = text.replace(usual, '"n_routed_experts"')
        text = text.replace('"num_experts_per_tok"', '"experts_per_token"')
        path.write_bytes(text.replace('"dtype"', '"torch_dtype"').encode(encoding))
    assert (sharded / "config.json").read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    loaded = moekit.load_model(sharded)
    assert torch.equal(tiny.logits(loaded), expected)
    assert (loaded.config.num_experts, loaded.config.num_experts_per_tok) == (8, 2)


def test_a_loaded_layer_does_not_depend_on_its_files(folder):
    layer, x = moekit.load_layer(folder, 1), torch.randn(4, 64)
    expected, path = layer(x), folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(layer(x), expected)


def test_a_layer_loads_without_transformers_or_the_compiler(folder):
    program = f"""
import sys
sys.modules["transformers"] = None
import moekit
moekit.load_layer({str(folder)!r}, 1)
assert "torch._dynamo" not in sys.modules
try:
    moekit.load_model({str(folder)!r})
except moekit.MoEError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install transformers" in done.stdout, done.stderr
