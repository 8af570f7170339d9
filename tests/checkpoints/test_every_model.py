"""Every MoE causal language model of the installed transformers matches it, or is refused."""

import pytest
import transformers

import moekit
from tests.checkpoints import shrunk, tiny
from tests.support import relative_error

MODEL_TYPES = shrunk.causal_moe_types()
# Their experts lack transformers' interface.
REFUSED = {"dbrx", "doge", "jetmoe"}
if transformers.__version__.startswith("5.17."):
    REFUSED |= {"aria_text", "longcat_flash"}


def test_nine_in_ten_are_supported():
    assert len(MODEL_TYPES) > 45 and REFUSED <= set(MODEL_TYPES)
    assert len(REFUSED) <= len(MODEL_TYPES) / 10


@pytest.mark.filterwarnings("error:the model keeps its own routers")
@pytest.mark.parametrize("model_type", sorted(set(MODEL_TYPES) - REFUSED))
def test_a_model_loads_patches_and_quantizes(model_type, tmp_path):
    model = shrunk.shrunk_model(model_type)
    expected, count = tiny.logits(model), len(tiny.blocks(model))
    loaded = moekit.load_model(tiny.saved(model, tmp_path))
    quantized = moekit.load_model(tmp_path, quantize="int8")
    for one in (loaded, moekit.patch(model)):
        assert len(tiny.moekit_layers(one)) == count
        assert relative_error(tiny.logits(one), expected) < 1e-4
    assert all(layer.experts.up.format.name == "int8" for layer in tiny.moekit_layers(quantized))
    # The median, since a near tie may send a token to another expert.
    errors = (tiny.logits(quantized) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 1e-5 < errors.median() < 0.05


@pytest.mark.parametrize("model_type", sorted(REFUSED))
def test_a_model_without_the_interface_is_refused_by_name(model_type, tmp_path):
    model = shrunk.shrunk_model(model_type)
    cause = f"a {model_type} model, whose .* lacks transformers' interface"
    with pytest.raises(moekit.MoEError, match=cause):
        moekit.load_model(tiny.saved(model, tmp_path))
    with pytest.raises(moekit.MoEError, match=cause):
        moekit.patch(model)
