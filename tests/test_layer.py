import copy

import pytest
import torch
from torch.nn import functional

import moekit
from moekit import MoE, MoEError, Router, Routing
from tests.support import (
    TOLERANCE,
    ThroughOneBuffer,
    build,
    on_devices,
    random_routing,
    random_rows,
    random_weight,
    random_weights,
    relative_error,
)

BF16 = TOLERANCE[torch.bfloat16]


def matrix(rows, columns, device="cpu"):
    return random_weight(1, rows, columns, device=device)[0]


def make_layer(device="cpu", *, router=None, format=None, intermediate=128, **arguments):
    """A layer on the backend that `auto` chooses, and its experts on the reference."""
    weights = random_weights(intermediate=intermediate, format=format, device=device)
    arguments = {"to_logits": matrix(4, 128, device)} | arguments
    layer = MoE(router or Router(4, 2), build("auto", weights), **arguments)
    return layer, build("reference", weights)


@pytest.mark.parametrize("shape", [(128,), (7, 128), (2, 3, 128), (0, 128), (2, 0, 128)], ids=str)
def test_the_output_has_the_shape_of_the_input(shape, device):
    layer, _ = make_layer(device, shared=torch.tanh)
    x = torch.randn(shape, device=device).bfloat16()
    found = layer(x)
    assert (found.shape, found.dtype) == (shape, x.dtype)
    assert torch.equal(found.view(-1, 128), layer(x.view(-1, 128)))


@pytest.mark.parametrize("return_routing", [False, True])
@pytest.mark.parametrize(
    ("device", "scoring", "renormalize"),
    on_devices(
        *(
            (name, flag)
            for name in ("softmax", "sigmoid", "sqrt-softplus")
            for flag in (True, False)
        ),
        gpu=[("softmax", False), ("sigmoid", True)],
    ),
)
def test_the_routed_scale_applies_once_and_spares_the_shared_expert(
    device, scoring, renormalize, return_routing
):
    rule = {"scoring": scoring, "renormalize": renormalize}
    layer, reference = make_layer(device, router=Router(4, 2, scale=2.5, **rule), shared=torch.tanh)
    x = random_rows(9, device=device)
    routed = reference(x, Router(4, 2, **rule)(layer.to_logits(x)))
    found = layer(x, return_routing=True)[0] if return_routing else layer(x)
    assert relative_error(found, 2.5 * routed.float() + x.float().tanh()) < BF16


def test_the_shared_expert_is_gated_and_sees_the_untouched_input(device):
    gate = matrix(1, 128, device)
    layer, reference = make_layer(device, shared=lambda rows: rows, shared_gate=gate)
    x = random_rows(9, device=device)
    original = x.clone()
    expected = reference(x, layer.router(layer.to_logits(x))) + x * (x @ gate.T).sigmoid()
    assert relative_error(layer(x), expected) < BF16
    assert torch.equal(x, original)


def test_only_the_routed_experts_see_the_latent_space(device):
    logits, down, up = matrix(4, 200, device), matrix(128, 200, device), matrix(200, 128, device)
    layer, reference = make_layer(
        device, to_logits=logits, to_latent=down, from_latent=up, shared=torch.tanh
    )
    x = random_rows(9, 200, device=device)
    expected = reference(x @ down.T, layer.router(x @ logits.T)) @ up.T + x.tanh()
    assert relative_error(layer(x), expected) < BF16


def test_an_fp32_router_weight_gives_fp32_logits():
    weight = torch.zeros(4, 128)
    weight[:, 0] = torch.tensor([1, 1.0001, 1.0003, 1.0002])
    layer, _ = make_layer(to_logits=weight)
    _, routing = layer(torch.ones(1, 128, dtype=torch.bfloat16), return_routing=True)
    assert routing.ids.tolist() == [[2, 3]]


def test_a_recorded_routing_replays_after_the_router_has_changed(device):
    layer, _ = make_layer(device)
    x = random_rows(12, device=device).view(3, 4, 128)
    expected, routing = layer(x, return_routing=True)
    assert (
        relative_error(layer(x, logits=functional.linear(x, layer.to_logits.weight)), expected)
        < BF16
    )
    layer.to_logits.weight.neg_()
    assert relative_error(layer(x), expected) > 0.5
    assert torch.equal(layer(x, routing=routing), expected)


def test_a_route_transform_runs_before_the_weights_and_holes_stay_zero(device):
    gains = torch.tensor([1.0, 2, 3, 4], device=device)

    def transform(rows, ids):
        # A zero row, which is what a hole brings, becomes NaN.
        return rows / rows.float().norm(dim=1, keepdim=True) * gains[ids, None]

    layer, reference = make_layer(device, route_transform=transform)
    x, routing = random_rows(9, device=device), random_routing(9, 4, 2, holes=0.3, device=device)
    factors = (routing.weights * (routing.ids + 1)).nan_to_num(0)
    expected = (
        functional.normalize(reference.routes(x, routing).float(), dim=2) * factors[..., None]
    )
    assert relative_error(layer(x, routing=routing), expected.sum(1)) < BF16


def test_token_ids_reach_a_hash_router(device):
    table = torch.tensor([[0, 1], [3, 2], [1, 3]], device=device)
    layer, reference = make_layer(device, router=Router(4, 2, table=table))
    x, token_ids = random_rows(4, device=device), torch.tensor([[2, 0], [1, 1]], device=device)
    ids = table[token_ids.flatten()]
    expected = reference(x, Routing(ids, layer.to_logits(x).float().gather(1, ids).softmax(1)))
    assert (
        relative_error(layer(x.view(2, 2, 128), token_ids=token_ids).view(4, 128), expected) < BF16
    )


@pytest.mark.gpu
def test_a_token_outside_the_hash_table_gives_nan_and_check_raises():
    layer, _ = make_layer("cuda", router=Router(4, 2, table=torch.tensor([[0, 1]], device="cuda")))
    found = layer(random_rows(2, device="cuda"), token_ids=torch.arange(2, device="cuda"))
    assert found[0].isfinite().all() and found[1].isnan().all()
    with pytest.raises(MoEError, match="outside the hash table"):
        layer.check()
    layer.check()


def test_a_nan_token_gives_nan_and_spares_the_others(device):
    layer, _ = make_layer(device)
    x = random_rows(9, device=device)
    expected = layer(x)
    x[0, 5] = torch.nan
    found = layer(x)
    assert found[0].isnan().all()
    assert relative_error(found[1:], expected[1:]) < BF16


def test_a_backward_pass_raises(device):
    layer, _ = make_layer(device, to_logits=torch.nn.Linear(128, 4).to(device, torch.bfloat16))
    with pytest.raises(MoEError, match="no backward pass"):
        layer(random_rows(2, device=device)).sum().backward()


def test_warmup_and_close_leave_the_results_alone(device):
    layer, _ = make_layer(device)
    x = random_rows(9, device=device)
    expected = layer(x)
    layer.warmup(16)
    layer.check()
    assert torch.equal(layer(x), expected)
    layer.close()
    layer.close()


@pytest.mark.parametrize(
    ("device", "format"), on_devices(None, "int4", "nvfp4", gpu=[None, "nvfp4"])
)
def test_updating_twice_equals_a_fresh_layer_at_the_same_addresses(device, format):
    layer, fresh = (make_layer(device, format=format, intermediate=96)[0] for _ in range(2))
    x = random_rows(9, device=device)
    assert relative_error(layer(x), fresh(x)) > 0.5
    addresses = [tensor.data_ptr() for tensor in layer.state_dict().values()]
    for _ in range(2):
        layer.update_weights(fresh.state_dict().items())
    assert torch.equal(layer(x), fresh(x))
    assert [tensor.data_ptr() for tensor in layer.state_dict().values()] == addresses


@pytest.mark.parametrize(
    ("format", "arguments"),
    [(None, {}), ("nvfp4", {}), (None, {"expert_cache": 2}), (None, {"gpu_experts": 2})],
)
@pytest.mark.parametrize("form", ["iterator", "mapping", "items"])
def test_an_update_may_be_streamed_through_one_buffer(form, format, arguments):
    layer, fresh = (make_layer(format=format, **arguments)[0] for _ in range(2))
    fresh.update_weights(state := make_layer(format=format)[0].state_dict())
    x, lazy = random_rows(1), ThroughOneBuffer(state)
    assert relative_error(layer(x), fresh(x)) > 0.5
    given = {"iterator": iter(lazy.items()), "mapping": lazy, "items": lazy.items()}
    layer.update_weights(given[form])
    assert len(lazy.buffers) < len(lazy) and torch.equal(layer(x), fresh(x))


def test_a_reused_buffer_that_was_collected_before_the_update_warns():
    layer, _ = make_layer()
    with pytest.warns(UserWarning, match=r"both experts\.gate_weight and experts\.up_weight"):
        layer.update_weights(dict(ThroughOneBuffer(layer.state_dict())))


@pytest.mark.parametrize("nothing", [{}, iter(())], ids=["mapping", "iterator"])
def test_an_update_that_names_no_tensor_warns(nothing):
    with pytest.warns(UserWarning, match="got no tensor") as caught:
        make_layer()[0].update_weights(nothing)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("tracked", ["x", "logits", "routing"])
@pytest.mark.parametrize("placed", [{}, {"expert_cache": 2}, {"gpu_experts": 2}], ids=str)
def test_a_layer_built_in_inference_mode_takes_an_input_that_requires_grad(tracked, placed):
    with torch.inference_mode():
        projections = {name: matrix(128, 128) for name in ("to_latent", "from_latent")}
        shared = torch.nn.Linear(128, 128, dtype=torch.bfloat16).requires_grad_(False)
        layer, _ = make_layer(**projections, **placed, shared=shared, shared_gate=matrix(1, 128))
    x, logits, routing = random_rows(5), torch.randn(5, 4), random_routing(5, 4, 2)
    given = {"x": {}, "logits": {"logits": logits}, "routing": {"routing": routing}}[tracked]
    expected = layer(x, **given)
    {"x": x, "logits": logits, "routing": routing.weights}[tracked].requires_grad_()
    output, used = layer(x, **given, return_routing=True)
    [interleaved] = layer.interleave([x], **{name: [one] for name, one in given.items()})
    assert all(torch.equal(one, expected) for one in (layer(x, **given), output, interleaved))
    for result in (layer(x, **given), output, used.weights, interleaved):
        with pytest.raises(MoEError, match="no backward pass"):
            result.sum().backward()


def test_an_update_may_swap_the_layer_s_own_tensors():
    layer, _ = make_layer()
    state, before = layer.state_dict(), copy.deepcopy(layer.experts)
    gate, up = "experts.gate_weight", "experts.up_weight"
    layer.update_weights({gate: state[up], up: state[gate]})
    assert torch.equal(state[gate], before.up_weight) and torch.equal(state[up], before.gate_weight)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("experts.extra", torch.ones(1), "experts.extra is not in this layer"),
        ("experts.up_scale", torch.ones(4, 2, 1), r"has shape \[4, 2, 1\]"),
        ("experts.up_scale", torch.zeros(4, 1, 1), "up of expert 0: its scale holds 0"),
        ("experts.up_weight", torch.ones(4, 128, 128), "has dtype float32"),
    ],
)
def test_a_refused_update_changes_nothing(name, tensor, message):
    layer, _ = make_layer(format="fp8-block")
    x = random_rows(9)
    expected = layer(x)
    with pytest.raises(MoEError, match=message):
        layer.update_weights({"to_logits.weight": matrix(4, 128), name: tensor})
    assert torch.equal(layer(x), expected)


def test_explain_names_the_backend_and_why_another_declined():
    weights = random_weights(format="mxfp4") | {"down": random_weights()["down"].mT}
    layer = MoE(Router(4, 2), build("auto", weights, batch_invariant=True))
    text = str(moekit.explain(layer))
    assert "mxfp4" in text and "backend: reference" in text and "cpu declined: only" in text


X = torch.ones(2, 128, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "call", "message"),
    [
        ({"router": Router(5, 2)}, {}, "router chooses among 5 experts"),
        ({"shared_gate": X[:1]}, {}, "shared_gate was given, but shared is None"),
        ({"shared": X}, {}, "shared is a Tensor; expected a callable"),
        ({"shared": lambda rows: rows[:, :1]}, {}, r"shared's result has shape \[2, 1\]"),
        ({"route_transform": lambda rows, ids: rows[:1]}, {}, "route_transform's result"),
        ({"to_logits": None}, {}, "needs logits or routing"),
        ({"to_logits": X}, {}, r"logits has shape \[2, 2\]; expected \[tokens, 4\]"),
        ({}, {"x": X[:, :5]}, r"x has shape \[2, 5\]"),
        ({}, {"logits": torch.ones(3, 4)}, "logits is for 3 tokens; x has 2"),
        ({}, {"logits": X[:, :4], "routing": random_routing(2, 4, 2)}, "both given"),
    ],
)
def test_refusals_name_the_cause(arguments, call, message):
    with pytest.raises(MoEError, match=message):
        make_layer(**arguments)[0](**{"x": X} | call)


def test_leading_dimensions_must_be_flat_or_those_of_x():
    experts, x = build("auto", random_weights()), random_rows(6).view(2, 3, -1)
    layer, logits = MoE(Router(4, 2), experts), torch.randn(2, 3, 4)
    assert torch.equal(layer(x, logits=logits), layer(x, logits=logits.view(6, 4)))
    with pytest.raises(MoEError, match=r"logits is for \[3, 2\] tokens; x has \[2, 3\]"):
        layer(x, logits=logits.transpose(0, 1))
    hashed = MoE(Router(4, 2, table=torch.randint(4, (9, 2))), experts)
    with pytest.raises(MoEError, match=r"token_ids is for \[3, 2\] tokens"):
        hashed(x, logits=logits, token_ids=torch.zeros(3, 2, dtype=torch.int64))


def test_a_routers_rule_can_be_read_and_not_set():
    rule = {"scoring": "sigmoid", "renormalize": False, "scale": 2.5, "groups": (4, 2)}
    router = Router(8, 2, **rule, group_score="max")
    assert {name: getattr(router, name) for name in rule} == rule and router.group_score == "max"
    with pytest.raises(AttributeError):
        router.scale = 1.0
