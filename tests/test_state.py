"""State dicts. The stored file stands for those that users hold, so it is never rewritten."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from moekit import MoE, MoEError, Router
from tests.support import (
    WEIGHT_FORMATS,
    build,
    random_rows,
    random_weights,
    relative_error,
)

VERSION_1 = Path(__file__).parent / "data" / "state_version_1.pt"


def make_layer(format, device="cpu"):
    """Every tensor that a state dict can hold is in one of these layers."""
    weights = random_weights(2, 136, 8, format=format, dtype=torch.float32, bias=True)
    weights["expert_map"] = torch.randperm(3) - 1
    if format == "fp8-tensor":
        scales = torch.rand(2) / 100 + 0.01
        weights |= {"input_format": format, "input_scale": scales[0], "down_input_scale": scales[1]}
    choice = {"selection_bias": torch.randn(3)} if format else {"table": torch.randint(3, (4, 2))}
    projections = {"to_logits": (3, 5), "to_latent": (136, 5), "from_latent": (5, 136)}
    return MoE(
        Router(3, 2, **choice),
        build("auto", {}, **weights),
        shared=torch.nn.Linear(5, 5),
        shared_gate=torch.randn(1, 5),
        **{name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in projections.items()},
    ).to(device)


def run(layer, x):
    return layer(x, token_ids=torch.arange(len(x))).detach()


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS[:10]], ids=str)
def test_a_stored_state_dict_of_version_1_gives_its_stored_output(format):
    stored = torch.load(VERSION_1, weights_only=True)[str(format)]
    assert stored["state"]._metadata["experts"]["version"] == 1
    layer = make_layer(format)
    layer.load_state_dict(stored["state"])
    assert relative_error(run(layer, stored["x"]), stored["y"]) < 1e-5


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)
def test_a_layer_on_the_meta_device_takes_a_state_dict_from_safetensors(format):
    source, x = make_layer(format), random_rows(4, 5, dtype=torch.float32)
    layer = make_layer(format, "meta")
    file = safetensors.torch.save(source.state_dict())
    layer.load_state_dict(safetensors.torch.load(file), assign=True)
    assert torch.equal(run(layer, x), run(source, x))


def test_a_state_dict_from_a_later_release_is_refused():
    layer = make_layer(None)
    state = layer.state_dict()
    state._metadata["experts"]["version"] = 2
    with pytest.raises(MoEError, match="version 2; this moekit reads up to 1"):
        layer.load_state_dict(state)


@pytest.mark.parametrize(
    ("held", "given", "message"),
    [
        ("fp8-channel", "int8", "has dtype int8; expected float8_e4m3fn"),
        ("fp8-block", "fp8-channel", r"scale has shape \[2, 8, 1\]"),
        ("nvfp4", "mxfp4", "scale has dtype uint8"),
    ],
)
def test_a_state_dict_of_another_format_is_refused_not_converted(held, given, message):
    with pytest.raises(MoEError, match=message):
        make_layer(held).load_state_dict(make_layer(given).state_dict())


@pytest.mark.parametrize(
    ("format", "name", "value", "message"),
    [
        (None, "router.table", 3, "table holds id 3"),
        (None, "experts.expert_map", 2, "expert_map holds 2"),
        ("fp8-tensor", "experts.input_scale", 0, "input_scale is 0"),
        ("fp8-block", "experts.down_scale", torch.inf, "down of expert 0: its scale holds inf"),
    ],
)
def test_loading_checks_values_as_construction_does(format, name, value, message):
    state = make_layer(format).state_dict()
    state[name].fill_(value)
    with pytest.raises(MoEError, match=message):
        make_layer(format).load_state_dict(state)
