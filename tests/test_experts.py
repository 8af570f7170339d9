"""What `Experts` computes: the reference against formulas, and `auto` against the reference."""

import copy
import itertools
import pickle

import pytest
import torch
from torch.nn import functional

import moekit
from moekit import Activation, Experts, MoEError, Options, Routing
from moekit.formats.weights import as_float
from moekit.options import ROW_FORMATS
from tests.support import (
    TOLERANCE,
    WEIGHT_FORMATS,
    build,
    error_against_reference,
    on_devices,
    random_routing,
    random_rows,
    random_weights,
    relative_error,
    routing_of,
)

BF16 = TOLERANCE[torch.bfloat16]
ACTIVATIONS = [
    *("gelu", "gelu-tanh", "relu2", "swiglu-oai", "swiglu-step", "situ"),
    Activation("silu", limit=2),
    Activation("situ", limit=3, beta=2),
]


def case(tokens=19, *, device="cpu", hidden=128, dtype=torch.bfloat16, **weights):
    return (
        random_weights(hidden=hidden, dtype=dtype, device=device, **weights),
        random_rows(tokens, hidden, dtype=dtype, device=device),
        random_routing(tokens, 4, 2, holes=0.2, device=device),
    )


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_reference_equals_a_loop_over_routes(format, weight_on_input):
    weights, x, routing = case(dtype=torch.float32, format=format, bias=True, intermediate=48)

    def project(name, expert, row):
        return as_float(weights[name])[expert] @ row + weights[f"{name}_bias"][expert]

    expected = torch.zeros_like(x)
    for token, slot in ((routing.ids >= 0) & (routing.ids < 4)).nonzero().tolist():
        expert, weight = routing.ids[token, slot], routing.weights[token, slot]
        before, after = (weight, 1) if weight_on_input else (1, weight)
        gate, up = (project(name, expert, before * x[token]) for name in ("gate", "up"))
        expected[token] += after * project("down", expert, functional.silu(gate) * up)
    found = build("reference", weights, weight_on_input=weight_on_input)(x, routing)
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_both_projections_inputs_are_rounded_with_their_own_static_scale(backend):
    weights, x, _ = case(dtype=torch.float32, gated=False)

    def rounded(values, scale):
        return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    hidden = rounded(x, 0.004) @ weights["up"][1].T
    expected = rounded(hidden.relu().square(), 0.001) @ weights["down"][1].T
    scales = {"input_scale": torch.tensor([1e-3, 4e-3, 2e-3, 1e-3]), "down_input_scale": 0.001}
    experts = build(backend, weights, activation="relu2", input_format="fp8-tensor", **scales)
    assert relative_error(experts(x, routing_of([[1]] * len(x))), expected) < 1e-5


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_plain_weights_match_the_reference(dtype, tokens, device):
    weights, x, _ = case(tokens, dtype=dtype, device=device)
    routing = random_routing(tokens, 4, 2, device=device)
    assert error_against_reference(weights, x, routing) < TOLERANCE[dtype]


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_every_format_matches_the_reference_at_sizes_that_fit_no_group(format, device):
    arguments = case(hidden=203, intermediate=141, format=format, bias=True, device=device)
    assert error_against_reference(*arguments) < BF16


@pytest.mark.parametrize(
    ("device", "format"), on_devices(None, *WEIGHT_FORMATS, gpu=[None, "fp8-block", "nvfp4"])
)
def test_experts_without_a_gate_square_the_relu(device, format):
    weights, x, _ = case(intermediate=192, format=format, gated=False, device=device)
    up, down = (as_float(weights[name])[3] for name in ("up", "down"))
    expected = (x.float() @ up.T).relu().square() @ down.T
    experts = build("auto", weights, activation="relu2_no_mul")
    assert relative_error(experts(x, routing_of([[3]] * len(x), device=device)), expected) < BF16


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation_matches_the_reference_past_its_limit(activation, device):
    weights, x, routing = case(device=device)
    assert error_against_reference(weights, 8 * x, routing, activation=activation) < BF16


def test_a_weight_on_the_input_does_not_scale_the_biases(device):
    assert error_against_reference(*case(bias=True, device=device), weight_on_input=True) < BF16


def test_up_and_down_may_differ_in_format(device):
    weights, x, routing = case(format="int8", device=device)
    weights["down"] = random_weights(device=device)["down"]
    assert error_against_reference(weights, x, routing) < BF16


@pytest.mark.parametrize(
    ("device", "format", "input_format"),
    on_devices(
        *itertools.product([None, "fp8-block", "nvfp4"], ROW_FORMATS),
        gpu=[("fp8-block", "fp8-group128"), ("nvfp4", "nvfp4"), ("int8", "int8-token")],
    ),
)
def test_a_named_input_format_rounds_as_the_reference_does(device, format, input_format):
    weights, x, routing = case(150, format=format, device=device)
    found = build("auto", weights, input_format=input_format)(x, routing)
    error, rounding = (
        relative_error(found, build("reference", weights, input_format=name)(x, routing))
        for name in (input_format, "none")
    )
    # A product that differs in its last bits can land on the next code, so this is not 0.
    assert error < rounding / 2


@pytest.mark.parametrize(
    ("device", "format", "row_format"),
    on_devices(
        *itertools.product([None, "fp8-block", "mxfp8"], ROW_FORMATS),
        gpu=[("mxfp8", "fp8-group128"), ("fp8-block", "fp8-group32"), (None, "nvfp4")],
    ),
)
def test_quantized_rows_are_used_as_they_are_whatever_the_weights(device, format, row_format):
    weights, x, routing = case(hidden=256, format=format, device=device)
    rows = moekit.quantize_rows(x, row_format)
    found = build("auto", weights)(rows, routing)
    widened = {name: as_float(weight) for name, weight in weights.items()}
    assert found.dtype == x.dtype
    assert relative_error(found, build("reference", widened)(rows.dequantize(), routing)) < BF16


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_routes_are_not_weighted_or_summed_and_holes_are_zero(backend, device):
    weights, x, routing = case(bias=True, device=device)
    routes = build(backend, weights).routes(x, routing)
    assert not routes[routing.weights.isnan()].any()
    summed = (routes.float() * routing.weights.nan_to_num(0)[..., None]).sum(1)
    assert relative_error(summed, build("reference", weights)(x, routing)) < BF16


@pytest.mark.parametrize(
    ("shape", "counts", "message"),
    [((8, 1), None, "counts is None"), ((7, 1), 2, "at least 8 rows"), ((8, 2), 2, "one route")],
)
def test_a_capacity_must_fit_the_routing(shape, counts, message):
    ids = torch.zeros(shape, dtype=torch.int32)
    with pytest.raises(MoEError, match=message):
        Routing(ids, ids.float(), counts=counts and ids.new_zeros(counts), capacity=4)


def test_counts_and_expected_rows_do_not_change_the_result(device):
    weights, x, _ = case(8, device=device)
    slab = routing_of([[0], [0], [1], [-1], [-1], [-1], [3], [-1]], device=device)
    counts = torch.tensor([2, 1, 0, 1], dtype=torch.int32, device=device)
    routing = Routing(slab.ids, slab.weights, counts=counts, expected_rows=1)
    assert error_against_reference(weights, x, routing) < BF16


def test_rows_and_routing_may_have_any_strides(device):
    weights, x, routing = case(device=device)
    strided = Routing(routing.ids.long().T.contiguous().T, routing.weights.half().T.contiguous().T)
    assert error_against_reference(weights, x.T.contiguous().T, strided) < BF16
    assert error_against_reference(weights, x[:1].expand_as(x), routing) < BF16


def test_weights_are_borrowed_so_writing_to_them_shows(device):
    weights, x, routing = case(device=device)
    experts = build("auto", weights)
    before = experts(x, routing)
    weights["down"].mul_(2)
    assert torch.equal(experts(x, routing), 2 * before)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_reads_its_own_weights(duplicate, device):
    weights, x, routing = case(device=device)
    experts = build("auto", weights)
    expected = experts(x, routing)
    twin = duplicate(experts)
    weights["down"].zero_()
    assert torch.equal(twin(x, routing), expected)


def test_tensors_that_are_swapped_in_are_used():
    weights, x, routing = case()
    experts = build("auto", weights)
    before = experts(x, routing)
    swapped = {"down_weight": 2 * weights["down"]}
    assert torch.equal(torch.func.functional_call(experts, swapped, (x, routing)), 2 * before)
    assert torch.equal(experts(x, routing), before)


@pytest.mark.parametrize("format", [None, "fp8-block", "int4"])
def test_casting_the_module_leaves_codes_and_scales_alone(format):
    weights, x, routing = case(format=format, bias=True)
    experts = build("auto", weights)
    expected = experts(x, routing)
    before = {name: tensor.dtype for name, tensor in experts.state_dict().items()}
    after = experts.to(torch.float16).state_dict()
    cast = {name.partition("_")[2] for name in before if after[name].dtype != before[name]}
    assert cast == ({"bias"} if format else {"bias", "weight"})
    assert relative_error(experts(x.half(), routing), expected) < BF16


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_does_not_narrow_the_products(backend, device):
    weights, x, routing = case(dtype=torch.float32, device=device)
    experts = build(backend, weights)
    with torch.autocast(device, torch.bfloat16):
        found = experts(x, routing)
    assert torch.equal(found, experts(x, routing))


def test_forward_works_under_autograd_and_backward_raises(device):
    weights, x, routing = case(device=device)
    experts = build("auto", {name: weight.requires_grad_() for name, weight in weights.items()})
    expected = experts(x, routing)
    found = experts(x.requires_grad_(), routing)
    assert torch.equal(found, expected)
    with pytest.raises(MoEError, match="no backward pass"):
        found.sum().backward()


def test_check_ids_allows_the_two_usual_holes_and_no_other(device):
    weights, x, _ = case(1, device=device)
    experts = Experts(**weights, options=Options(check_ids=True))
    assert not experts(x, routing_of([[-1, 4]], device=device)).any()
    for wrong in (-2, 5):
        with pytest.raises(MoEError, match=f"routing ids hold {wrong}; expected -1 to 4"):
            experts(x, routing_of([[0, wrong]], device=device))


UP, DOWN = torch.ones(4, 3, 8), torch.ones(4, 8, 3)
X, ROUTING = torch.ones(1, 8), routing_of([[0]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"up": [1.0]}, "up is a list"),
        ({"up": UP[0]}, r"up has shape \[3, 8\]"),
        ({"up": UP[:0], "down": DOWN[:0]}, "at least one expert"),
        ({"down": UP}, r"down has shape \[4, 3, 8\]; expected \[4, 8, 3\]"),
        ({"down": DOWN.half()}, "up is float32, down is float16"),
        ({"down": DOWN.to("meta")}, "down is on meta"),
        ({"down": DOWN.to(torch.float8_e4m3fn)}, "down has dtype float8_e4m3fn"),
        ({"gate": moekit.quantize(UP, "int8")}, "gate is int8; expected up's format"),
        ({"gate_bias": torch.ones(4, 3)}, "gate_bias was given, but gate is None"),
        ({"down_bias": torch.ones(8)}, r"down_bias has shape \[8\]; expected \[4, 8\]"),
        ({"expert_map": torch.tensor([0, 4])}, "expert_map holds 4; expected -1 to 3"),
        ({"input_scale": torch.tensor([1, 1, 0.0, 1])}, "input_scale of expert 2 is 0"),
        ({"input_scale": 1.0, "options": Options(input_format="mxfp8")}, "has no static scale"),
        ({"options": Options(input_format="nvfp4", batch_invariant=True)}, "the whole batch"),
        ({"options": Options(backend="cpus")}, "did you mean 'cpu'"),
        ({"options": "cpu"}, "options is a str"),
    ],
)
def test_construction_refuses_and_names_the_cause(arguments, message):
    with pytest.raises(MoEError, match=message):
        Experts(**{"up": UP, "down": DOWN} | arguments)


@pytest.mark.parametrize(
    ("x", "routing", "message"),
    [
        (X[:, :7], ROUTING, r"x has shape \[1, 7\]; expected \[tokens, 8\]"),
        (X.half(), ROUTING, "x has dtype float16; expected the weights' dtype, float32"),
        (X.to("meta"), ROUTING, "x is on meta"),
        (X.repeat(2, 1), ROUTING, "routing is for 1 tokens; x has 2"),
        (X, (ROUTING.ids, ROUTING.weights), "routing is a tuple"),
    ],
)
def test_a_call_refuses_and_names_the_cause(x, routing, message):
    with pytest.raises(MoEError, match=message):
        Experts(up=UP, down=DOWN)(x, routing)


def test_a_named_backend_that_declines_raises_with_its_reason():
    experts = Experts(up=DOWN.mT, down=DOWN, options=Options(backend="cpu", batch_invariant=True))
    with pytest.raises(MoEError, match=r"backend 'cpu' cannot run .* batch invariant"):
        experts(X, ROUTING)


def test_what_experts_were_built_with_can_be_read_and_not_set():
    weights = random_weights(format="nvfp4", gated=False)
    experts = Experts(**weights, activation="relu2")
    assert experts.gate is None and experts.activation == Activation("relu2")
    assert experts.up.format == moekit.Format("nvfp4")
    assert experts.down.data.data_ptr() == weights["down"].data.data_ptr()
    with pytest.raises(AttributeError):
        experts.up = weights["up"]


def test_input_format_takes_a_format_but_no_variation_of_one():
    assert Options(input_format=moekit.Format("mxfp8")) == Options(input_format="mxfp8")
    with pytest.raises(MoEError, match=r"input_format is .*ue8m0"):
        Options(input_format=moekit.Format("fp8-group128", scale_type="ue8m0"))


def test_experts_alone_warm_up_and_bound_their_workspace_as_their_layer_does(device):
    experts = build("auto", random_weights(device=device))
    experts.warmup(16, 2)
    layer = moekit.MoE(moekit.Router(4, 2), experts)
    assert experts.workspace_bytes(16, top_k=2) == layer.workspace_bytes(16) > 0
    with pytest.raises(MoEError, match="top_k is 0"):
        experts.warmup(16, 0)
