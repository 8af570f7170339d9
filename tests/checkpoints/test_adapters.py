"""LoRA adapters, against PEFT on transformers' own model."""

import json
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moekit
from moekit import MoEError, cli
from moekit.checkpoints import hub
from moekit.checkpoints.lora import Factors, adapted_experts
from moekit.parallel.share import Share
from tests.checkpoints import shrunk, tiny, writers
from tests.support import relative_error

STACKED = ["experts.down_proj", "experts.gate_up_proj"]
WEIGHTS = "adapter_model.safetensors"


def adapted(model, folder=None, parameters=STACKED, modules=("q_proj",), **settings):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        init_lora_weights=False,
        target_modules=list(modules),
        target_parameters=parameters,
        **settings,
    )
    before = tiny.logits(model)
    tuned = peft.get_peft_model(model, config).eval()
    if folder is not None:
        tuned.save_pretrained(folder)
    assert relative_error(tiny.logits(tuned), before) > 0.05
    return tuned


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "llama-4", "nemotron-3", "qwen2_moe"])
def test_a_stacked_adapter_is_applied(family, tmp_path):
    model = shrunk.any_model(family)
    tiny.saved(model, tmp_path)
    parameters = ["experts.up_proj", "experts.down_proj"] if family == "nemotron-3" else STACKED
    tuned = adapted(model, tmp_path / "lora", parameters, modules=("v_proj",))
    expected = tiny.logits(tuned)
    loaded = moekit.load_model(tmp_path, adapter=tmp_path / "lora")
    assert relative_error(tiny.logits(loaded), expected) < 1e-4
    if family == "llama-4":
        with pytest.raises(MoEError, match="experts has an adapter; merge it"):
            moekit.patch(tuned)
        tuned = tuned.merge_and_unload()
    assert relative_error(tiny.logits(moekit.patch(tuned)), expected) < 1e-4


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_the_router_the_shared_expert_and_tied_embeddings_are_adapted_too(tmp_path):
    model = tiny.tiny_model("qwen3-next", tie_word_embeddings=True)
    tiny.saved(model, tmp_path)
    tuned = adapted(
        model,
        tmp_path / "lora",
        [*STACKED, "mlp.gate.weight"],
        modules=("shared_expert.up_proj", "embed_tokens", "o_proj"),
        use_rslora=True,
        alpha_pattern={"o_proj": 3, "experts.down_proj": 5},
        rank_pattern={"experts.gate_up_proj": 2},
    )
    expected = tiny.logits(tuned)
    for one in (moekit.load_model(tmp_path, adapter=tmp_path / "lora"), moekit.patch(tuned)):
        assert relative_error(tiny.logits(one), expected) < 1e-4


def test_an_adapter_for_each_expert_is_applied_under_the_published_names(tmp_path):
    config, tensors = tiny.read_checkpoint(tiny.saved(tiny.tiny_model("mixtral"), tmp_path))
    factors = {}
    for name in [name for name in tensors if ".experts." in name and ".2." not in name]:
        (rows, columns), module = tensors[name].shape, name.removesuffix(".weight")
        a, b = torch.randn(3, columns) / 8, torch.randn(rows, 3) / 8
        factors |= {
            f"base_model.model.{module}.lora_{k}.weight": v
            for k, v in zip("AB", (a, b), strict=True)
        }
        tensors[name] = tensors[name] + 2 * b @ a
    merged = tiny.write_checkpoint(tmp_path / "merged", config, tensors)
    save_file(factors, tmp_path / WEIGHTS)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 3, "lora_alpha": 6}')
    expected = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(merged))
    assert (
        relative_error(tiny.logits(moekit.load_model(tmp_path, adapter=tmp_path)), expected) < 1e-4
    )


def test_packed_experts_stay_packed_and_the_adapter_is_not_rounded(tmp_path, device):
    config, stored, plain = writers.compressed_qwen(tmp_path, "W8A16")
    packed = tiny.write_checkpoint(tmp_path / "packed", config, stored)
    del config["quantization_config"]
    twin = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.write_checkpoint(tmp_path, config, plain)
    )
    expected = tiny.logits(adapted(twin, tmp_path / "lora"))
    loaded = moekit.load_model(packed, adapter=tmp_path / "lora", device=device)
    assert writers.format_of(tiny.moekit_layers(loaded)[0]).name == "int8"
    assert relative_error(tiny.logits(loaded).cpu(), expected) < 1e-4
    assert "plain PyTorch" in moekit.explain(loaded)
    for keywords in ({"gpu_experts": 2}, {"options": moekit.Options(batch_invariant=True)}):
        with pytest.raises(MoEError, match="adapter on packed experts"):
            moekit.load_model(packed, adapter=tmp_path / "lora", **keywords)


@pytest.mark.parametrize("family", ["gpt-oss", "llama-4"])
def test_quantizing_keeps_the_adapter(family, tmp_path):
    model = tiny.tiny_model(family)
    tiny.saved(model, tmp_path)
    for block in tiny.blocks(model).values():
        for weight in (block.experts.gate_up_proj, block.experts.down_proj):
            weight.data = moekit.quantize(weight.detach().mT, "int8").dequantize().mT.contiguous()
    expected = tiny.logits(adapted(model, tmp_path / "lora"))
    loaded = moekit.load_model(tmp_path, adapter=tmp_path / "lora", quantize="int8")
    assert relative_error(tiny.logits(loaded), expected) < 1e-4


@pytest.fixture
def folder(tmp_path):
    """A checkpoint, with an adapter in the same folder."""
    model = tiny.tiny_model("qwen3")
    adapted(
        transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(model, tmp_path)),
        tmp_path / "lora",
    )
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "renaming", "cause"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"target_parameters": STACKED[:1]}, None, "target_parameters"),
        ({}, ("q_proj", "z_proj"), "z_proj.weight.* would be dropped"),
        ({}, ("layers.1.mlp", "layers.7.mlp"), "layers.7.mlp.* would be dropped"),
        ({}, ("q_proj.lora_B", "k_proj.lora_B"), "needs a lora_A and a lora_B"),
    ],
)
def test_an_adapter_that_would_be_dropped_or_misread_is_refused(settings, renaming, cause, folder):
    path = folder / "lora" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if renaming:
        tensors = load_file(folder / "lora" / WEIGHTS)
        renamed = {name.replace(*renaming): one.clone() for name, one in tensors.items()}
        save_file(renamed, folder / "lora" / WEIGHTS)
    with pytest.raises(MoEError, match=cause):
        moekit.load_model(folder, adapter=folder / "lora")


def test_an_adapter_from_a_run_that_diverged_is_refused(folder):
    tensors = load_file(folder / "lora" / WEIGHTS)
    name = next(name for name in tensors if name.endswith("experts.lora_B.weight"))
    (folder / "lora" / WEIGHTS).unlink()
    save_file(tensors | {name: tensors[name] * torch.inf}, folder / "lora" / WEIGHTS)
    with pytest.raises(MoEError, match=r"experts\.lora_B\.weight holds NaN or infinity"):
        moekit.load_model(folder, adapter=folder / "lora")


@torch.no_grad()
def test_an_adapter_beside_packed_experts_runs_under_compile(folder):
    model = moekit.load_model(folder, adapter=folder / "lora", quantize="int8")
    layer, x = tiny.moekit_layers(model)[0], torch.randn(5, model.config.hidden_size)
    routes, routing = layer.experts.routes, layer(x, return_routing=True)[1]
    assert torch.equal(torch.compile(routes, backend="eager")(x, routing), routes(x, routing))


@pytest.mark.filterwarnings("ignore:.*target_parameters")
def test_a_model_does_not_run_with_an_adapter_that_peft_dropped(folder):
    tuned = peft.PeftModel.from_pretrained(moekit.load_model(folder), folder / "lora")
    with pytest.raises(MoEError, match=r"PEFT dropped .*load_model\(adapter="):
        tiny.logits(tuned)
    adapted(moekit.load_model(folder), parameters=None)  # attention alone is PEFT's business


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_nor_with_one_whose_shared_expert_has_another_name_now(tmp_path):
    model = tiny.tiny_model("llama-4")
    tiny.saved(model, tmp_path)
    adapted(model, tmp_path / "lora", None, modules=("q_proj", "shared_expert.up_proj"))
    patched = moekit.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    for base in (patched, moekit.load_model(tmp_path)):
        with pytest.raises(MoEError, match=r"PEFT dropped .*shared_expert\.up_proj"):
            tiny.logits(peft.PeftModel.from_pretrained(base, tmp_path / "lora"))


def test_each_rank_merges_its_own_part():
    weights = {
        "gate": torch.randn(4, 8, 6),
        "up": torch.randn(4, 8, 6),
        "down": torch.randn(4, 6, 8),
    }
    factors = {
        name: Factors(torch.randn(4, 2, one.shape[2]), torch.randn(4, one.shape[1], 2))
        for name, one in weights.items()
    }
    share = Share(experts=(3, 1), intermediate=slice(4, 8), whole_experts=4, whole_intermediate=8)

    def cut(name, whole):
        return whole[[3, 1], :, 4:] if name == "down" else whole[[3, 1], 4:]

    experts = adapted_experts(
        {name: cut(name, one) for name, one in weights.items()}, factors, share
    )
    for name, (a, b) in factors.items():
        assert relative_error(getattr(experts, name), cut(name, weights[name] + b @ a)) < 1e-6


def test_a_merged_adapter_cannot_be_switched_off_or_overwritten(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    state, expected = dict(base.state_dict()), tiny.logits(base)
    loaded = moekit.load_model(folder, adapter=folder / "lora")
    tuned = moekit.patch(peft.PeftModel.from_pretrained(base, folder / "lora"))
    for model in (loaded, tuned):
        with pytest.raises(MoEError, match="adapter is merged"):
            moekit.update_weights(model, state)
    with pytest.raises(MoEError, match="patch fixed the experts' adapter"), tuned.disable_adapter():
        assert relative_error(tiny.logits(tuned), expected) < 1e-4


def test_an_adapter_in_the_checkpoint_s_folder_is_applied_as_from_pretrained_does(tmp_path):
    model = tiny.tiny_model("olmoe")
    adapted(model, tiny.saved(model, tmp_path))
    expected = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert relative_error(tiny.logits(moekit.load_model(tmp_path)), expected) < 1e-4
    with pytest.warns(UserWarning, match="only load_model applies"):
        moekit.load_layer(tmp_path, 0)
    (tmp_path / "config.json").unlink()
    with pytest.raises(MoEError, match="is an adapter, with no model"):
        moekit.load_model(tmp_path)


def test_a_repository_s_adapter_is_not_applied_to_weights_that_may_have_it(tmp_path, monkeypatch):
    merged = adapted(tiny.tiny_model("olmoe"), cache := tmp_path / "cache").merge_and_unload()
    files = [path.name for path in tiny.saved(merged, cache).iterdir()]
    monkeypatch.setattr(hub, "_snapshot", mock.Mock(return_value=cache))
    monkeypatch.setattr(hub.Location, "list_files", mock.Mock(return_value=files))
    with pytest.warns(UserWarning, match="taken to be merged"):
        loaded = moekit.load_model("someone/model")
    assert relative_error(tiny.logits(loaded), tiny.logits(merged)) < 1e-4
    assert cli.run(["quantize", "someone/model", str(tmp_path / "out"), "--format", "int8"]) == 0
    expected = tiny.logits(moekit.patch(merged, quantize="int8"))
    assert relative_error(tiny.logits(moekit.load_model(tmp_path / "out")), expected) < 1e-4
