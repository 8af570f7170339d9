"""What `patch` keeps, frees and refuses."""

import gc
import weakref

import pytest
import torch
import transformers

import moekit
from moekit import MoEError
from moekit.formats.format import WEIGHT_FORMATS
from tests.checkpoints import tiny, writers
from tests.support import relative_error


def layers(model):
    return [module for module in model.modules() if isinstance(module, moekit.MoE)]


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
        (lambda experts: setattr(experts, "forward", torch.nn.Identity()), "forward of its own"),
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


def test_a_patched_model_does_not_save_a_checkpoint_that_nothing_loads(tmp_path):
    with pytest.raises(MoEError, match="save_pretrained"):
        moekit.patch(tiny.tiny_model("olmoe")).save_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_patched_and_loaded_models_run_on_the_gpu(family, tmp_path):
    model = tiny.tiny_model(family)
    loaded = moekit.load_model(tiny.saved(model, tmp_path), device="cuda")
    model.cuda()
    expected = tiny.logits(model)
    assert relative_error(tiny.logits(loaded), expected) < 1e-4
    assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-4
