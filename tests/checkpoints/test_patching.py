"""What `patch` keeps, frees and refuses."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional

import moekit
from moekit import MoEError
from moekit.attachments import has_hooks
from moekit.backends.reference import ReferenceBackend
from moekit.backends.selector import BACKENDS
from moekit.formats.format import WEIGHT_FORMATS
from moekit.shared import activation_of
from tests.checkpoints import shrunk, tiny, writers
from tests.checkpoints.tiny import moekit_layers as layers
from tests.support import relative_error


@pytest.mark.parametrize("family", ["granite", "gpt-oss", "llama-4"])
def test_expert_weights_are_borrowed(family):
    model = tiny.tiny_model(family)
    storage = tiny.blocks(model)[1].experts.gate_up_proj.untyped_storage().data_ptr()
    experts = layers(moekit.patch(model))[-1].experts
    assert experts.up_weight.untyped_storage().data_ptr() == storage


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_quantizing_frees_the_originals_and_equals_quantizing_at_load(format, tmp_path):
    model = tiny.tiny_model("gpt-oss")
    tiny.saved(model, tmp_path)
    original = tiny.blocks(model)[1].experts.down_proj
    expected = moekit.quantize(original.detach().mT, format).dequantize()
    original = weakref.ref(original.untyped_storage())
    layer = layers(moekit.patch(model, quantize=format))[-1]
    gc.collect()
    assert original() is None
    assert torch.equal(writers.expert_values(layer)["down"], expected)
    assert layer.experts.options.input_format == "none"
    loaded = moekit.load_model(tmp_path, quantize=format)
    assert relative_error(tiny.logits(loaded), tiny.logits(model)) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_router_logits_are_still_reported(family):
    model, ids = tiny.tiny_model(family), torch.randint(tiny.VOCABULARY, (2, 5))
    expected = model(ids, output_router_logits=True).router_logits
    found = moekit.patch(model)(ids, output_router_logits=True).router_logits
    assert relative_error(torch.stack(found).detach(), torch.stack(expected).detach()) < 1e-5


def test_a_model_without_its_head_can_be_patched():
    model = tiny.tiny_model("olmoe")
    expected = tiny.logits(model)
    assert len(layers(moekit.patch(model.model))) == 2
    assert relative_error(tiny.logits(model), expected) < 1e-4


def test_hooks_on_the_shared_expert_survive():
    model = tiny.tiny_model("glm-4.5")
    tiny.blocks(model)[1].shared_experts.up_proj.register_forward_hook(lambda _, x, y: 3 * y)
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4


def test_transformers_fp8_experts_stay_packed():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = tiny.tiny_model("olmoe", hidden_size=128, intermediate_size=128)
    originals = [block.experts for block in tiny.blocks(model).values()]
    settings = model.config.quantization_config = transformers.FineGrainedFP8Config()
    skipped = ["lm_head", *(f"model.layers.{index}.self_attn" for index in (0, 1))]
    replace_with_fp8_linear(model, skipped, settings, pre_quantized=True)
    for original, block in zip(originals, tiny.blocks(model).values(), strict=True):
        state = {}
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(original, name).detach()
            state[name], state[f"{name}_scale_inv"], values = writers.fp8_blocks(weight)
        block.experts.load_state_dict(state, assign=True)
    layer = layers(moekit.patch(model))[-1]
    assert writers.format_of(layer).name == "fp8-block"
    assert torch.equal(writers.expert_values(layer)["down"], values)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda experts: experts.down_proj.data[3].fill_(torch.nan), "NaN"),
        (lambda experts: experts.to("meta"), "meta"),
        (lambda experts: setattr(experts, "forward", lambda x, *_: x), "forward of its own"),
    ],
)
def test_a_refused_model_is_left_as_it_was(damage, cause):
    model = tiny.tiny_model("olmoe")
    damage(tiny.blocks(model)[1].experts)
    with pytest.raises(MoEError, match=rf"layers\.1\.mlp\.experts.*{cause}"):
        moekit.patch(model, quantize="nvfp4")
    assert not layers(model)


def test_other_models_are_refused():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    for model, cause in (
        (transformers.LlamaForCausalLM(config), "dense"),
        (torch.nn.Linear(2, 2), "expected a transformers model"),
        (moekit.patch(tiny.tiny_model("olmoe")), "already"),
    ):
        with pytest.raises(MoEError, match=cause):
            moekit.patch(model)


def test_no_part_of_a_patched_model_saves_a_checkpoint_that_nothing_loads(tmp_path):
    model = moekit.patch(tiny.tiny_model("olmoe"))
    for part in (model, model.model):
        with pytest.raises(MoEError, match="save_pretrained"):
            part.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    around = tiny.tiny_model("olmoe")
    moekit.patch(around.model)
    with pytest.raises(MoEError, match="save_pretrained"):
        around.save_pretrained(tmp_path)


def prune(block):
    for parameter in block.parameters():
        parameter.data = parameter.data[:6]
    block.gate.num_experts = block.experts.num_experts = 6


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.gate, "top_k", 4),
        lambda block: setattr(block.gate, "norm_topk_prob", True),
        lambda block: setattr(block.experts, "act_fn", torch.nn.GELU()),
        lambda block: setattr(block, "forward", lambda x: type(block).forward(block, -x)),
        lambda block: block.register_forward_hook(lambda *call: 2 * call[2]),
        lambda block: block.gate.register_forward_pre_hook(lambda _, given: -given[0]),
        lambda block: block.experts.register_forward_hook(lambda *call: 2 * call[2]),
        prune,
    ],
    ids=["top_k", "flag", "activation", "forward", "hook", "router hook", "experts hook", "pruned"],
)
def test_what_the_user_changed_is_kept(change):
    model = tiny.tiny_model("olmoe")
    before = tiny.logits(model)
    change(tiny.blocks(model)[1])
    expected = tiny.logits(model)
    assert relative_error(before, expected) > 1e-2
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4
    assert [layer.to_logits is not None for layer in layers(model)] == [True, False]


@pytest.mark.parametrize(
    ("child", "method", "refusal"),
    [
        ("", "forward", None),
        ("gate", "forward", None),
        ("experts", "forward", "a forward of its own"),
        ("experts", "_apply_gate", "none of moekit's activations"),
    ],
)
def test_a_wrapper_on_a_class_is_kept_or_refused(child, method, refusal, monkeypatch):
    model = tiny.tiny_model("olmoe")
    before, kind = tiny.logits(model), type(tiny.blocks(model)[1].get_submodule(child))
    usual = getattr(kind, method)
    wrapper = functools.wraps(usual)(lambda module, x, *rest: usual(module, 2 * x, *rest))
    monkeypatch.setattr(kind, method, wrapper)
    expected = tiny.logits(model)
    assert relative_error(before, expected) > 1e-2
    with pytest.raises(MoEError, match=refusal) if refusal else contextlib.nullcontext():
        moekit.patch(model)
    assert relative_error(tiny.logits(model), expected) < 1e-4


def test_a_gate_function_that_was_set_on_one_module_is_kept():
    model = tiny.tiny_model("gpt-oss")
    tiny.blocks(model)[1].experts._apply_gate = lambda x: functional.gelu(x[:, ::2]) * x[:, 1::2]
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4
    assert [layer.experts.activation.kind for layer in layers(model)] == ["swiglu-oai", "gelu"]


def test_a_limit_that_was_edited_in_one_layer_stays_in_that_layer():
    model = tiny.tiny_model("gpt-oss")
    tiny.blocks(model)[1].experts.limit = 0.5
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4
    assert [layer.experts.activation.limit for layer in layers(model)] == [7, 0.5]


def test_a_change_that_cannot_be_kept_is_refused():
    model = tiny.tiny_model("llama-4")
    tiny.blocks(model)[1].router.top_k = 2
    with pytest.raises(MoEError, match="router has top_k=2, where the config gives 1"):
        moekit.patch(model)


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_backend_that_declines_changes_nothing(format):
    class Declining(ReferenceBackend):
        name = "declining"

        @classmethod
        def declines(cls, layer, device):
            return "it never runs"

    model = tiny.tiny_model("olmoe")
    with (
        mock.patch.dict(BACKENDS, declining=Declining),
        pytest.raises(MoEError, match="never runs"),
    ):
        moekit.patch(model, quantize=format, options=moekit.Options(backend="declining"))
    assert not layers(model)


@pytest.mark.parametrize("part", ["gate", "experts"])
def test_a_part_keeps_the_dtype_that_its_loader_gave_it(part):
    model = tiny.tiny_model("deepseek-v3")
    block = tiny.blocks(model)[1]
    if part == "gate":
        weight = block.gate.weight.detach().clone()
        model.bfloat16()
        block.gate.weight.data = weight
    else:
        block.experts.bfloat16()
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 2e-2
    if part == "gate":
        assert torch.equal(layers(model)[0].to_logits.weight, weight)


def test_a_hash_table_larger_than_the_experts_is_not_taken_for_packed_weights():
    model = tiny.tiny_model("deepseek-v4", vocab_size=20000)
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4


@pytest.mark.parametrize("family", ["nemotron-3-latent", "qwen2_moe"])
def test_a_patched_model_runs_under_autocast(family):
    model = shrunk.any_model(family)
    expected = tiny.logits(model)
    with torch.autocast("cpu"):
        found = tiny.logits(moekit.patch(model))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 2e-2


@pytest.mark.parametrize("family", ["gpt-oss", "qwen2_moe"])
def test_a_patched_model_can_be_pickled_and_is_freed_without_the_collector(family, tmp_path):
    model = shrunk.any_model(family)
    torch.save(moekit.patch(model), tmp_path / "model.pt")
    restored = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(tiny.logits(restored), tiny.logits(model))
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_patched_block_has_nothing_attached_that_would_stop_fusion():
    [layer, _] = layers(moekit.patch(tiny.tiny_model("olmoe")))
    assert not any(has_hooks(child) for child in layer.children())


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen2_moe", "gemma4_text"])
def test_patched_and_loaded_models_run_on_the_gpu(family, tmp_path):
    model = shrunk.any_model(family)
    loaded = moekit.load_model(tiny.saved(model, tmp_path), device="cuda")
    model.cuda()
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(loaded), expected) < 1e-4
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4


@pytest.mark.parametrize("family", ["qwen3-next", "deepseek-v3", "nemotron-3"])
def test_a_hosts_shared_expert_can_be_fused_unless_it_was_changed(family):
    def shared_experts(model):
        layers = [one for one in moekit.patch(model).modules() if isinstance(one, moekit.MoE)]
        return {activation_of(layer.shared) for layer in layers}

    assert None not in shared_experts(tiny.tiny_model(family))
    changed = tiny.tiny_model(family)
    for name, module in changed.named_modules():
        if name.endswith(("shared_expert", "shared_experts")):
            module.act_fn = torch.nn.Tanh()
    assert shared_experts(changed) == {None}
