"""transformers' `FP8Experts`, whose own kernels need a GPU, against their dequantized weights."""

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear

import moekit
from moekit import Format, MoEError
from tests.integrations.models import experts_of, tiny_model
from tests.support import build, random_routing, random_rows, random_weights, relative_error

pytestmark = pytest.mark.filterwarnings("error:moekit leaves")


def fp8_module(weights, **settings):
    """As transformers' quantizer makes it, and holding `weights`."""
    moekit.register_with_transformers()
    _, intermediate, hidden = weights["up"].shape
    model = tiny_model(
        "mixtral",
        implementation="moekit",
        num_hidden_layers=1,
        hidden_size=hidden,
        intermediate_size=intermediate,
        expert_dtype=settings.get("expert_dtype", "fp8"),  # where 5.17 looks
    )
    replace_with_fp8_linear(model, [], FineGrainedFP8Config(**settings))
    (module,) = experts_of(model)
    assert isinstance(module, FP8Experts)
    return fill(module.to_empty(device=weights["up"].device), weights)


def fill(module, weights):
    for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        data, scale = getattr(module, name).data, getattr(module, f"{name}_scale_inv").data
        data.copy_(torch.cat([weights[part].data for part in parts], 1).view(data.dtype))
        scales = torch.cat([weights[part].scale for part in parts], 1)
        scale.copy_(scales.view(scale.dtype) if scales.dtype == torch.uint8 else scales)
    return module


@torch.no_grad()
def error(module, weights):
    device = weights["up"].device
    x, routing = random_rows(9, device=device), random_routing(9, 4, 2, device=device)
    found = module(x, routing.ids.long(), routing.weights)
    return relative_error(found, build("reference", weights)(x, routing))


CASES = {
    "block": ("fp8-block", {}),
    "block-64": (Format("fp8-block", group=64), {"weight_block_size": (64, 64)}),
    "ue8m0": (Format("fp8-block", scale_type="ue8m0"), {"scale_fmt": "ue8m0"}),
    "tensor": ("fp8-tensor", {"weight_block_size": None, "activation_scheme": "static"}),
    "mxfp8": ("mxfp8", {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}),
    "fp4": ("mxfp4", {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_runs_on_the_modules_codes_and_follows_a_second_load(case):
    format, settings = CASES[case]
    first, second = (random_weights(intermediate=256, format=format) for _ in range(2))
    module = fp8_module(first, **settings)
    with torch.inference_mode():
        assert error(module, first) < 1e-2
    experts = module.moekit._kept[1][0]
    assert experts.down_weight.data_ptr() == module.down_proj.data_ptr()
    assert experts.gate_weight.data_ptr() == module.gate_up_proj.data_ptr()
    assert error(fill(module, second), second) < 1e-2


@pytest.mark.parametrize("case", ["block", "ue8m0"])
def test_it_compiles_whole(case):
    format, settings = CASES[case]
    weights = random_weights(format=format)
    module = fp8_module(weights, **settings)
    error(module, weights)
    assert error(torch.compile(module, fullgraph=True, backend="aot_eager"), weights) < 1e-2
    torch.compiler.reset()


def test_a_dead_scale_is_refused():
    weights = random_weights(format="fp8-block")
    weights["down"].scale[3] = 0
    with pytest.raises(MoEError, match="down of expert 3"):
        error(fp8_module(weights), weights)


def test_a_block_that_spans_gate_and_up_is_left_to_transformers():
    weights = random_weights(intermediate=192, format="fp8-block")
    module = fp8_module(random_weights(format="fp8-block"))
    module.gate_up_proj.data = torch.cat([weights["gate"].data, weights["up"].data], 1)
    module.gate_up_proj_scale_inv.data = torch.ones(4, 3, 1)
    # The warning is an error here, which stops the call short of the GPU kernels.
    with pytest.raises(UserWarning, match=r"FP8Experts to its own.*a cut at 192 splits"):
        error(module, weights)
