"""What every adapter must do, against doubles. The libraries themselves never run."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from torch import distributed

from moekit import Format, MoEError, Parallel, Routing, quantize_rows
from moekit.parallel import Channel, open_transport
from moekit.parallel.adapters.base import Adapter
from tests.parallel import doubles, interpreted
from tests.parallel.cases import (
    ADAPTERS,
    assert_close,
    assert_padding_is_ignored,
    assert_same_on_rounded_rows,
    assert_same_output,
    grid,
    over_world,
    pair,
    tokens,
)
from tests.parallel.doubles.common import built, watchers
from tests.support import TOLERANCE, random_routing

HIGH, LOW, V2, FLASHINFER, MOONCAKE = ADAPTERS
UE8M0 = Format("fp8-group128", scale_type="ue8m0")
BF16 = torch.bfloat16
modes = pytest.mark.parametrize(
    ("dispatch", "options"), [*((one, {}) for one in ADAPTERS), (V2, {"expand": True})], ids=str
)


def layers(dispatch, options=None, *, newest=True, settings=None, input_format="none", **more):
    doubles.install(newest=newest)
    parallel = over_world(dispatch, transport_options=options or {}, **settings or {})
    return pair(parallel, dtype=BF16, options={"input_format": input_format}, **more)


def plain_rows(dispatch, options):
    rank = distributed.get_rank()
    whole, spread = layers(dispatch, options, settings={"max_tokens": 9}, hidden=96)
    for counts in ((5, 9, 1, 2), (0, 3, 0, 0)):
        assert_same_output(whole, spread, tokens(counts[rank], 96, BF16))
    routing = random_routing(9, 7, 3, holes=0.3)
    routing.ids[1], routing.weights[1] = 4, 0.5
    assert_same_output(whole, spread, tokens(9, 96, BF16), routing=routing)
    batches = [tokens(4, 96, BF16), tokens(rank, 96, BF16, seed=9)]
    for found, x in zip(spread.interleave(batches), batches, strict=True):
        assert_close(found, whole(x))
    spread.close()
    # Mooncake's buffer has only a destructor.
    assert all(buffer.destroyed for buffer in built) or dispatch == MOONCAKE
    assert len(built) == (2 if dispatch in (FLASHINFER, MOONCAKE) else 1)


@modes
def test_each_mode_matches_one_process_with_two_batches_in_flight(worlds, dispatch, options):
    worlds[4 if dispatch == HIGH else 3].run(plain_rows, dispatch, options)


def lopsided(dispatch, options):
    whole, spread = layers(dispatch, options, experts=8, top_k=2)
    assert_same_output(whole, spread, tokens(0, dtype=BF16))
    received = []
    spread.experts.register_forward_pre_hook(lambda _, inputs: received.append(inputs[1].ids.shape))
    for held in spread.placement():
        routing = Routing(torch.tensor([held[:2]] * 16), torch.rand(16, 2))
        assert_same_output(whole, spread, tokens(16, dtype=BF16), routing=routing)
    [(_, transport)] = spread.spread._transports.values()
    most_rows, most_routes = transport.most_rows(transport.channel, 16)  # they size the workspace
    assert all(rows <= most_rows and routes <= most_routes for rows, routes in received)
    spread.close()


@modes
def test_no_rank_need_have_tokens_and_one_may_get_them_all(worlds, dispatch, options):
    worlds[4 if dispatch == HIGH else 3].run(lopsided, dispatch, options)


def padded_with_garbage(dispatch, options):
    ids = torch.tensor([[0, 6], [-1, 7], [7, -1]])
    routing = Routing(ids, torch.tensor([[1, 1], [1, torch.nan], [torch.inf, 1]]))
    for format in ("none", "fp8-tensor", "fp8-group128"):
        whole, spread = layers(dispatch, options, shared=None, input_format=format)
        x = tokens(3, dtype=BF16, seed=0)
        found = assert_padding_is_ignored(spread, x, routing)
        assert_close(found, whole(x, routing=routing), 3e-2 if format == "fp8-tensor" else None)
        assert not found[1:].any()
        spread.close()


@modes
def test_holes_give_zeros_and_their_garbage_steers_no_scale(worlds, dispatch, options):
    worlds[2].run(padded_with_garbage, dispatch, options)


def on_a_grid(dispatch, options):
    doubles.install()
    parallel = Parallel(**grid(), dispatch=dispatch, max_tokens=8, transport_options=options)
    whole, spread = pair(parallel, dtype=BF16, format="fp8-block", intermediate=384)
    row = distributed.get_rank() // 2
    for counts in ((5, 2), (0, 3)):
        assert_same_output(whole, spread, tokens(counts[row], dtype=BF16, seed=row))
    spread.close()


@modes
def test_with_a_tensor_group_the_scale_and_the_shared_expert_count_once(worlds, dispatch, options):
    worlds[4].run(on_a_grid, dispatch, options)


def rebalanced(dispatch, options):
    sizes = {"experts": 4, "top_k": 2, "format": "nvfp4"}
    whole, spread = layers(dispatch, options, settings={"spare_slots": 1}, **sizes)
    scale = whole.experts.up_global_scale * torch.tensor([1, 2, 4, 8])
    for layer in (whole, spread):
        layer.update_weights({"experts.up_global_scale": scale})
    for placement in ([(3, 1, 2), (0, 0)], [(0, 2, 0), (3, 1)]):
        spread.rebalance(placement)
        assert_same_output(whole, spread, tokens(9, dtype=BF16))
    spread.close()


@modes
def test_rebalancing_keeps_outputs_with_replicas_and_an_empty_slot(worlds, dispatch, options):
    worlds[2].run(rebalanced, dispatch, options)


def with_backend(dispatch, options, backend):
    doubles.install()
    interpreted.mend_once()
    sizes = {"experts": 4, "top_k": 2, "hidden": 160, "intermediate": 32, "shared": None}
    for format in ("none", "fp8-group128"):
        parallel = over_world(dispatch, max_tokens=4, wire_format=format, transport_options=options)
        whole, spread = pair(
            parallel, dtype=BF16, options={"backend": backend}, whole_backend="reference", **sizes
        )
        x = tokens(1 + 2 * distributed.get_rank(), 160, BF16)
        assert_same_on_rounded_rows(whole, spread, x, format, TOLERANCE[BF16])
        spread.close()


@modes
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_every_backend_reads_rows_where_a_library_leaves_them(worlds, dispatch, options, backend):
    worlds[2].run(with_backend, dispatch, options, backend)


def special_weighting(dispatch, options):
    for arguments in (
        # A weight of 4 scales bfloat16 rows exactly.
        {"top_k": 1, "router": {"scale": 4}, "expert_arguments": {"weight_on_input": True}},
        {"route_transform": lambda rows, ids: rows.tanh() * (1 + ids[:, None])},
    ):
        whole, spread = layers(dispatch, options, **arguments)
        assert_same_output(whole, spread, tokens(5, dtype=BF16))
        spread.close()


@modes
def test_weights_apply_once_on_the_input_or_after_a_transform(worlds, dispatch, options):
    worlds[2].run(special_weighting, dispatch, options)


def delivered(dispatch, options, format):
    doubles.install()
    sizes = {"slots": 1, "hidden": 160, "top_k": 1, "dtype": BF16, "device": "cpu"}
    channel = Channel(group=distributed.group.WORLD, format=format, options=options, **sizes)
    transport, rank = open_transport(dispatch, channel), distributed.get_rank()
    scale = torch.tensor(0.002) if format == "nvfp4" else None
    routing = Routing(torch.full((1, 1), 1 - rank), torch.ones(1, 1))
    rows, routing = transport.dispatch(tokens(1, 160, BF16), routing, static_scale=scale).wait()
    transport.close()
    expected = quantize_rows(tokens(1, 160, BF16, seed=1 - rank), format, scale=scale)
    assert rows.format == expected.format
    torch.testing.assert_close(rows.dequantize()[routing.ids[:, 0] == 0], expected.dequantize())


@pytest.mark.parametrize(
    ("dispatch", "options", "format"),
    [
        *((dispatch, {}, one) for dispatch in (HIGH, LOW, V2) for one in ("fp8-group128", UE8M0)),
        (LOW, {}, "nvfp4"),
        (V2, {}, "fp8-group32"),
        (V2, {"expand": True}, "mxfp8"),
        *((FLASHINFER, {}, one) for one in ("fp8-group128", UE8M0, "mxfp8", "int8-token")),
        (MOONCAKE, {}, "fp8-group128"),
    ],
    ids=str,
)
def test_quantized_rows_arrive_with_their_scales(worlds, dispatch, options, format):
    worlds[2].run(delivered, dispatch, options, format)


def over_capacity(dispatch):
    whole, spread = layers(dispatch, settings={"max_tokens": 4})
    if distributed.get_rank():
        assert_same_output(whole, spread, tokens(1, dtype=BF16))
    else:
        with pytest.raises(MoEError, match=r"rank 0 passed 5 rows .* capacity is 4"):
            spread(tokens(5, dtype=BF16))
    assert_same_output(whole, spread, tokens(4, dtype=BF16))
    spread.close()


@pytest.mark.parametrize("dispatch", ADAPTERS[1:])
def test_a_batch_over_capacity_is_refused_and_leaves_no_peer_waiting(worlds, dispatch):
    worlds[2].run(over_capacity, dispatch)


def on_its_device(dispatch):
    inside, calls = [], set()

    @contextlib.contextmanager
    def device_of(tensor):
        inside.append(tensor.device)
        yield
        inside.pop()

    _, spread = layers(dispatch)
    spread.experts.register_forward_hook(lambda *_: calls.add(("experts", bool(inside))))
    watchers.append(lambda name: calls.add((name, inside == [torch.device("cpu")])))
    with mock.patch.object(torch.cuda, "device_of", device_of):
        spread(tokens(2, dtype=BF16))
        spread.close()
    watchers.clear()
    assert len(calls) >= 4 and {name for name, is_set in calls if not is_set} == {"experts"}


@pytest.mark.parametrize("dispatch", ADAPTERS)
def test_every_call_to_a_library_is_made_on_the_layer_s_device(worlds, dispatch):
    worlds[2].run(on_its_device, dispatch)


def refusals():
    for message, dispatch, arguments in (
        ("top_k is 16.* at most 11", LOW, {"experts": 16, "top_k": 16, "hidden": 3584}),
        ("NVSHMEM_QP_DEPTH of 1026", LOW, {"settings": {"max_tokens": 512}}),
        ("top_k of 1, not 3", V2, {"expert_arguments": {"weight_on_input": True}}),
        ("cannot carry wire_format mxfp8", HIGH, {"settings": {"wire_format": "mxfp8"}}),
        ("holds 129 experts, and on one node .* at most 128", HIGH, {"experts": 258}),
        ("top_k is 18.* at most 17", MOONCAKE, {"experts": 18, "top_k": 18}),
        ("cannot carry wire_format .*ue8m0", MOONCAKE, {"settings": {"wire_format": UE8M0}}),
        ("top_k is 23.* at most 22", FLASHINFER, {"experts": 24, "top_k": 23}),
        ("no ElasticBuffer", V2, {"newest": False}),
        ("use_fabric, which this build", HIGH, {"newest": False, "options": {"use_fabric": True}}),
    ):
        _, spread = layers(dispatch, intermediate=8, **arguments)
        with pytest.raises(MoEError, match=message):
            spread(tokens(1, spread.experts.hidden_size, BF16))
    with pytest.raises(MoEError, match="carries bfloat16, and the tokens are float32"):
        pair(over_world(HIGH))[1](tokens(1))
    with (
        mock.patch.object(Adapter, "device_type", "cuda"),
        pytest.raises(MoEError, match="needs a GPU, and the tokens are on cpu"),
    ):
        pair(over_world(MOONCAKE), dtype=BF16)[1](tokens(1, dtype=BF16))
    for dispatch, module in (
        (HIGH, "deep_ep"),
        (FLASHINFER, doubles.flashinfer.MODULE),
        (MOONCAKE, doubles.mooncake.MODULE),
    ):
        sys.modules[module] = None
        with pytest.raises(MoEError, match=f"{module} cannot be imported .*; install"):
            pair(over_world(dispatch), dtype=BF16)[1](tokens(1, dtype=BF16))


def test_what_a_library_cannot_do_is_refused_by_name(worlds):
    worlds[2].run(refusals)
