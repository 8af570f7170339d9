"""Inputs on which MoE layers have given wrong output with no error, and the right values.

Those of routers, layers, ranks and checkpoints are with their modules' tests, and those of graphs
and compiling in test_serving.py and tests/backends.
"""

import itertools

import pytest
import torch

import moekit
from moekit import Activation, Experts, Format, MoEError, QuantizedWeight, Routing
from moekit.backends import chunks
from moekit.experts import backend_of
from moekit.formats.elements import E4M3, pack_nibbles
from moekit.formats.weights import COLUMNS, ROWS, select_experts, shard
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
BACKENDS = ("auto", "reference")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def poison(device):
    """Leave NaN in the freed blocks that the next allocations will reuse."""
    blocks = [torch.full((2**power,), torch.nan, device=device) for power in range(6, 22)] + [
        torch.full((2**power,), torch.nan, device=device) for power in [*range(6, 18)] * 4
    ]
    del blocks


def read_back(weight, x, backend):
    """`x @ weight[0].T` through a down projection, for `x` of zeros and ones."""
    _, hidden, width = weight.shape
    # Token t is the t-th unit vector, so that its activations are column t of `up`, squared.
    up = torch.zeros(1, width, hidden, dtype=x.dtype, device=x.device)
    up[0, :, : len(x)] = x.T
    tokens = torch.eye(len(x), hidden, dtype=x.dtype, device=x.device)
    experts = build(backend, {"up": up, "down": weight}, activation="relu2")
    return experts(tokens, routing_of([[0]] * len(x), device=x.device))


def ones(*shape, device, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=device)


# Sizes


@every_backend
def test_no_tokens_give_an_empty_output(backend, device):
    experts = build(backend, random_weights(device=device))
    x, routing = random_rows(0, device=device), random_routing(0, 4, 2, device=device)
    assert experts(x, routing).shape == (0, 128)
    assert experts.routes(x, routing).shape == (0, 2, 128)


@pytest.mark.parametrize(("tokens", "top_k"), [(8192, 8), (65536, 1)])
def test_more_routes_than_a_grid_s_second_axis_holds(tokens, top_k, device):
    weights, x = random_weights(8, 32, 32, device=device), random_rows(tokens, 32, device=device)
    routing = random_routing(tokens, 8, top_k, device=device)
    assert error_against_reference(weights, x, routing) < BF16


@pytest.mark.gpu
def test_outputs_past_32_bit_offsets_are_right():
    weights = random_weights(8, 4096, 16, device="cuda")
    x = torch.randn(65537, 4096, dtype=torch.bfloat16, device="cuda")
    routing = random_routing(len(x), 8, 8, device="cuda")
    last = Routing(routing.ids[-3:], routing.weights[-3:])
    for method in (Experts.forward, Experts.routes):
        found = method(build("auto", weights), x, routing)[-3:]
        assert relative_error(found, method(build("reference", weights), x[-3:], last)) < BF16


@pytest.mark.parametrize(
    ("device", "format", "tokens"),
    on_devices(
        *((format, 1) for format in (None, "fp8-block", "nvfp4")),
        # The token counts pick the kernels.
        gpu=[(None, 1), (None, 9), (None, 300), ("nvfp4", 1), ("nvfp4", 9), ("nvfp4", 300)],
    ),
)
def test_a_weight_past_32_bit_offsets_is_right(device, format, tokens):
    def spread(data):
        # The pages between the experts are never touched, so a CPU needs no memory for them.
        room = data.new_empty(2**31 + 2**14)
        return room.as_strided(data.shape, (2**30, *data.stride()[1:])).copy_(data)

    weights = random_weights(3, format=format, device=device)
    up = weights["up"]
    weights["up"] = (
        QuantizedWeight(format, spread(up.data), up.scale, global_scale=up.global_scale)
        if format
        else spread(up)
    )
    x, routing = random_rows(tokens, device=device), random_routing(tokens, 3, 3, device=device)
    assert error_against_reference(weights, x, routing) < BF16


@pytest.mark.parametrize(("hidden", "intermediate"), [(33, 17), (128, 128)])
def test_weights_and_rows_need_no_alignment(hidden, intermediate, device):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    weights = random_weights(4, hidden, intermediate, device=device)
    weights = {name: shifted(weight) for name, weight in weights.items()}
    x = shifted(random_rows(200, hidden, device=device))
    assert error_against_reference(weights, x, random_routing(200, 4, 2, device=device)) < BF16


@pytest.mark.parametrize("input_format", [None, "fp8-tensor", "mxfp8"])
def test_a_batch_past_the_workspace_ceiling_runs_in_chunks(input_format, monkeypatch):
    experts = build("cpu", random_weights(dtype=torch.float32))
    x, routing = random_rows(50, dtype=torch.float32), random_routing(50, 4, 2, holes=0.2)
    x = moekit.quantize_rows(x, input_format) if input_format else x
    whole = experts(x, routing), experts.routes(x, routing)
    monkeypatch.setattr(chunks, "WORKSPACE_CEILING", 2**17)
    assert backend_of(experts).workspace_bytes(50, 2) == backend_of(experts).workspace_bytes(25, 2)
    assert relative_error(experts(x, routing), whole[0]) < 1e-6
    assert relative_error(experts.routes(x, routing), whole[1]) < 1e-6


# Ids, holes and padding


@every_backend
def test_an_id_that_repeats_counts_each_time(backend, device):
    experts, x = build(backend, random_weights(device=device)), random_rows(1, device=device)
    twice = experts(x, routing_of([[0, 0]], [[0.25, 0.75]], device=device))
    assert relative_error(twice, experts(x, routing_of([[0, -1]], device=device))) < BF16


@every_backend
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("map_dtype", [torch.int32, torch.int64], ids=str)
def test_a_hole_does_not_wrap_to_the_last_expert(backend, id_dtype, map_dtype, device):
    weights, x = random_weights(2, bias=True, device=device), random_rows(4, device=device)
    expert_map = torch.tensor([-1, -1, 0, 1], dtype=map_dtype, device=device)
    ids = torch.tensor([[2, -1], [-1, -1], [4, 0], [-4, 2**31 - 1]], dtype=id_dtype, device=device)
    found = build(backend, weights, expert_map=expert_map)(x, Routing(ids, (ids * 0 + 1).float()))
    expected = build("reference", weights)(x[:1], routing_of([[0]], device=device))
    assert relative_error(found[:1], expected) < BF16
    assert not found[1:].any()


@every_backend
def test_an_int64_hole_does_not_wrap_into_range(backend, device):
    experts, x = build(backend, random_weights(device=device)), random_rows(1, device=device)
    ids = torch.tensor([[2**32 + 1, -(2**32)]], device=device)
    assert not experts(x, Routing(ids, torch.ones(1, 2, device=device))).any()


@every_backend
def test_holes_read_no_stale_memory(backend, device):
    experts, x = build(backend, random_weights(device=device)), random_rows(2, device=device)
    routing = routing_of([[0, 4], [-1, -1]], [[1, 0], [0, 0]], device=device)
    expected = experts(x, routing)
    for _ in range(2):
        experts(x * torch.nan, routing_of([[0, 1], [2, 3]], device=device))
        poison(device)
        assert torch.equal(experts(x, routing), expected)
    assert expected[0].any() and not expected[1].any()


@pytest.mark.parametrize("garbage", [torch.nan, 1e30])
@pytest.mark.parametrize(
    ("device", "backend", "input_format"),
    on_devices(
        *itertools.product(BACKENDS, ["none", *ROW_FORMATS]),
        gpu=[("auto", name) for name in ("none", "fp8-tensor", "fp8-group128", "nvfp4")],
    ),
)
def test_garbage_in_padding_does_not_reach_real_rows(device, backend, input_format, garbage):
    weights = random_weights(format="fp8-block", device=device)
    experts = build(backend, weights, input_format=input_format)
    x, routing = random_rows(16, device=device), routing_of([[0]] + [[-1]] * 15, device=device)
    x[1:] = 0
    expected = experts(x, routing)
    x[1:] = routing.weights[1:] = garbage
    poison(device)
    assert expected[0].any()
    assert torch.equal(experts(x, routing), expected)


@pytest.mark.parametrize(
    ("device", "backend", "format"),
    on_devices(*itertools.product(BACKENDS, ROW_FORMATS), gpu=[("auto", "fp8-group128")]),
)
def test_garbage_codes_and_scales_in_a_slab_do_not_reach_real_rows(device, backend, format):
    experts = build(backend, random_weights(2, format="fp8-block", device=device))
    slab = routing_of([[0]] + [[-1]] * 15, device=device)
    routing = Routing(slab.ids, slab.weights, counts=slab.ids.new_tensor([1, 0]))
    rows = moekit.quantize_rows(random_rows(16, device=device), format)
    expected = experts(rows, routing)
    for part in (rows.data, rows.scale):
        part[1:].view(torch.uint8).fill_(0xFF)  # NaN in every float format
    assert expected[0].any()
    assert torch.equal(experts(rows, routing), expected)


# Scales


@pytest.mark.parametrize(
    ("format", "intermediate", "cut"),
    [("fp8-block", 384, 256), ("nvfp4", 48, 32), ("int4", 384, 128), ("mxfp4", 80, 64)],
)
def test_shards_cut_between_scale_groups_sum_to_the_whole(format, intermediate, cut):
    weights = random_weights(intermediate=intermediate, format=format)
    x, routing = random_rows(2, dtype=torch.float32), random_routing(2, 4, 2)
    total = 0
    for span in ((0, cut), (cut, intermediate)):
        part = {
            name: shard(weight, COLUMNS if name == "down" else ROWS, *span)
            for name, weight in weights.items()
        }
        total += build("auto", part)(x, routing)
    assert relative_error(total, build("reference", weights)(x, routing)) < 1e-5


@every_backend
@pytest.mark.parametrize(("exponents", "product"), [([0, 3], 288), ([0, 3, 1], 352)])
def test_each_group_of_a_row_gets_its_own_scale(backend, exponents, product, device):
    width = 32 * len(exponents)
    scale = (127 + torch.tensor(exponents, device=device)).byte().repeat(1, 64, 1)
    weight = QuantizedWeight("mxfp8", ones(1, 64, width, device=device, dtype=E4M3), scale)
    assert read_back(weight, ones(1, width, device=device), backend).eq(product).all()


@pytest.mark.parametrize("zeros", ["rows", "expert", "activations"])
@pytest.mark.parametrize(
    ("device", "format", "input_format"),
    on_devices(
        *((format, "none") for format in WEIGHT_FORMATS),
        *(("fp8-block", name) for name in ROW_FORMATS),
        gpu=[("fp8-block", "fp8-group128"), ("nvfp4", "nvfp4")],
    ),
)
def test_all_zero_blocks_give_exact_zeros(device, format, input_format, zeros):
    weights = random_weights(gated=False, device=device)
    x = random_rows(2, device=device).abs() * (zeros != "rows")
    if zeros != "rows":
        weights["up"][1] = 0 if zeros == "expert" else -weights["up"][1].abs()
    weights = {name: moekit.quantize(weight, format) for name, weight in weights.items()}
    experts = build("auto", weights, activation="relu2", input_format=input_format)
    assert not experts(x, routing_of([[1], [1]], device=device)).any()


@every_backend
def test_gate_and_up_keep_their_own_global_scales(backend, device):
    def constant(global_scale):
        data = torch.full((1, 128, 64), 0x22, dtype=torch.uint8, device=device)  # ones
        scale = ones(1, 128, 8, dtype=E4M3, device=device)
        return QuantizedWeight("nvfp4", data, scale, global_scale=global_scale)

    experts = build(backend, {"gate": constant(1), "up": constant(4), "down": constant(1 / 128)})
    found = experts(ones(1, 128, device=device) / 128, routing_of([[0]], device=device))
    assert relative_error(found, torch.full((1, 128), 2.9242)) < BF16  # silu(1) * 4


@every_backend
@pytest.mark.parametrize("scale_type", ["float", "ue8m0"])
def test_a_block_s_scale_is_not_rounded_to_a_power_of_two(backend, scale_type, device):
    data, scale = ones(1, 128, 128, dtype=E4M3, device=device), torch.tensor(0.75, device=device)
    weight = QuantizedWeight(Format("fp8-block", scale_type=scale_type), data, scale)
    assert read_back(weight, ones(1, 128, device=device), backend).eq(96).all()


@pytest.mark.parametrize("value", [0, 1e-40, torch.inf, torch.nan])
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block", "int8", "int4", "nvfp4"])
def test_a_dead_scale_is_refused_by_expert_and_tensor(format, value):
    weights = random_weights(format=format)
    down = weights["down"]
    (down.global_scale if format == "nvfp4" else down.scale)[3] = value
    with pytest.raises(MoEError, match=r"down of expert 3: its (global_)?scale"):
        Experts(**weights)


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_nvfp4_code_and_scale_reaches_the_output_exactly(backend, dtype, device):
    data = pack_nibbles(torch.arange(16, dtype=torch.uint8, device=device)).repeat(1, 127, 1)
    scale = torch.arange(127, dtype=torch.uint8, device=device).view(1, 127, 1)
    weight = QuantizedWeight("nvfp4", data, scale, global_scale=1.0)
    found = read_back(weight, torch.eye(16, dtype=dtype, device=device), backend)
    assert found[1, 1] == 0.5 * 2**-9
    assert torch.equal(found.float(), weight.dequantize()[0].T)


@every_backend
def test_the_global_scale_applies_before_a_sum_could_overflow_fp16(backend, device):
    data = torch.full((1, 128, 64), 0x77, dtype=torch.uint8, device=device)  # sixes
    scale = torch.full((1, 128, 8), 448.0, device=device).to(E4M3)
    weight = QuantizedWeight("nvfp4", data, scale, global_scale=1e-3)
    found = read_back(weight, ones(1, 128, dtype=torch.float16, device=device), backend)
    assert relative_error(found, torch.full((1, 128), 128 * 6 * 0.448)) < 1e-3


@every_backend
def test_each_small_int4_group_has_its_own_zero_point(backend, device):
    data = torch.full((1, 128, 64), 0x88, dtype=torch.uint8, device=device)
    zero_point = torch.tensor([0, 5, 10, 15], dtype=torch.uint8, device=device).repeat(1, 128, 1)
    weight = QuantizedWeight("int4", data, ones(1, 128, 4, device=device), zero_point=zero_point)
    found = read_back(weight, torch.eye(128, dtype=torch.bfloat16, device=device)[::32], backend)
    assert found.T.tolist() == [[8, 3, -2, -7]] * 128


@pytest.mark.parametrize(
    ("device", "format"), on_devices(*WEIGHT_FORMATS, gpu=["fp8-tensor", "nvfp4"])
)
def test_scales_move_with_their_experts_in_a_live_layer(device, format):
    weights, x = random_weights(format=format, device=device), random_rows(8, device=device)
    order, routing = (
        torch.tensor([3, 1, 2, 0], device=device),
        random_routing(8, 4, 2, device=device),
    )
    moved = {name: select_experts(weight, order) for name, weight in weights.items()}
    experts = build("auto", weights, expert_map=torch.arange(4, device=device))
    expected = experts(x, routing)
    experts.load_state_dict(build("auto", moved, expert_map=order).state_dict())
    assert torch.equal(experts(x, routing), expected)


# Activations


def scalar_expert(gate, up, layout, backend, device, **arguments):
    """One expert's output, where every gate and up product has the given value."""
    pair = [ones(1, 128, 128, device=device) * value / 128 for value in (gate, up)]
    if layout == "concatenated":
        pair = torch.cat(pair, 1).chunk(2, 1)
    elif layout == "up first":
        pair = torch.cat(pair[::-1], 1).chunk(2, 1)[::-1]
    elif layout == "interleaved":
        pair = torch.stack(pair, 2).unbind(2)
    elif layout == "interleaved and transposed":
        pair = torch.stack(pair, 3).transpose(1, 2).unbind(3)
    weights = {"gate": pair[0], "up": pair[1], "down": ones(1, 128, 128, device=device) / 128}
    experts = build(backend, weights, **arguments)
    return experts(ones(1, 128, device=device), routing_of([[0]], device=device))


@every_backend
@pytest.mark.parametrize(
    "layout", ["separate", "concatenated", "up first", "interleaved", "interleaved and transposed"]
)
def test_gate_and_up_are_not_swapped(layout, backend, device):
    found = scalar_expert(1, 2, layout, backend, device)
    assert relative_error(found, torch.full((1, 128), 1.4621)) < BF16


@every_backend
def test_the_activation_s_limit_is_applied(backend, device):
    activation = Activation("silu", limit=10)
    found = scalar_expert(20, 20, "separate", backend, device, activation=activation)
    assert relative_error(found, torch.full((1, 128), 99.995)) < BF16


# Determinism


def test_repeated_calls_are_bit_identical(device):
    experts = build("auto", random_weights(8, 1024, 32, device=device))
    x, routing = random_rows(64, 1024, device=device), random_routing(64, 8, 4, device=device)
    first = experts(x, routing)
    assert all(torch.equal(experts(x, routing), first) for _ in range(100))


@pytest.mark.parametrize(
    ("device", "format", "input_format", "dtype"),
    on_devices(
        (None, "auto", torch.float32),
        ("fp8-block", "fp8-group128", torch.float32),
        gpu=[(None, "auto", torch.bfloat16), ("fp8-block", "auto", torch.bfloat16)],
    ),
)
def test_a_batch_invariant_row_ignores_its_neighbours(device, format, input_format, dtype):
    weights = random_weights(8, 256, 72, format=format, dtype=dtype, device=device)
    experts = build("auto", weights, input_format=input_format, batch_invariant=True)
    x = random_rows(4096, 256, dtype=dtype, device=device)
    x[-2] *= 1000
    routing = random_routing(4096, 8, 4, device=device)
    alone, *others = (
        experts(x[-tokens:], Routing(routing.ids[-tokens:], routing.weights[-tokens:]))[-1]
        for tokens in (1, 2, 17, 129, 4096)
    )
    assert alone.any()
    assert all(torch.equal(other, alone) for other in others)
