"""Tensor parallelism, and the parts of a layer that must count exactly once across ranks."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import distributed

import moekit
from moekit import Experts, Format, MoE, MoEError, Parallel, Router, Routing
from moekit.formats.weights import COLUMNS, ROWS, select_experts, shard
from tests.parallel import interpreted
from tests.parallel.cases import (
    COLLECTIVE_TRANSPORTS,
    assert_close,
    assert_padding_is_ignored,
    assert_same_on_rounded_rows,
    assert_same_output,
    grid,
    over_world,
    pair,
    tokens,
)
from tests.support import WEIGHT_FORMATS, peak_bytes, random_weights


def by_tensor():
    return Parallel(tensor_group=distributed.group.WORLD, timeout=30)


def sliced(format, intermediate):
    whole, spread = pair(by_tensor(), format=format, intermediate=intermediate)
    assert_same_output(whole, spread, tokens(5, seed=0))
    assert_same_output(whole, spread, tokens(0))
    return 0 if spread.spread.share.idle else spread.experts.intermediate_size


@pytest.mark.parametrize(
    ("format", "intermediate", "widths"),
    [
        (None, 17, [6, 6, 5]),
        (None, 1856, [960, 896]),
        ("fp8-block", 384, [256, 128]),
        ("fp8-block", 128, [128, 0]),
        ("fp8-block", 200, [128, 72, 0]),
        ("nvfp4", 48, [32, 16]),
        ("int4", 384, [256, 128]),
        (Format("int4", group=32, zero_points=True), 97, [32, 32, 32, 1]),
        ("mxfp4", 96, [32, 32, 32]),
        ("fp8-tensor", 10, [5, 5]),
    ],
    ids=str,
)
def test_tensor_slices_end_on_scale_groups_and_sum_to_the_whole(
    worlds, format, intermediate, widths
):
    assert worlds[len(widths)].run(sliced, format, intermediate) == widths


def on_a_grid(dispatch):
    parallel = Parallel(**grid(), dispatch=dispatch, max_tokens=8, timeout=30)
    row = distributed.get_rank() // 2
    for arguments in ({}, {"format": "fp8-block", "intermediate": 128}, {"dtype": torch.bfloat16}):
        whole, spread = pair(parallel, **arguments)
        for count in ((5, 2), (0, 3)):
            x = tokens(count[row], dtype=arguments.get("dtype", torch.float32), seed=row)
            assert_same_output(whole, spread, x)
    assert (spread.experts.num_experts, spread.experts.intermediate_size) == (4 - row, 32)


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_expert_and_tensor_groups_work_together(worlds, dispatch):
    worlds[4].run(on_a_grid, dispatch)


def shared_once(layout, sharded, latent):
    groups = grid() if layout == "grid" else {layout: distributed.group.WORLD}
    inner, outer = torch.randn(32, 128) / 11, torch.randn(128, 32) / 6
    part = groups["tensor_group"].rank() if sharded else 0

    def shared(rows, span=slice(None)):
        return (rows @ inner[span].T).relu() @ outer[:, span].T

    half = functools.partial(shared, span=slice(16 * part, 16 * part + 16))
    whole, spread = pair(
        Parallel(**groups),
        shared=shared,
        from_latent=torch.tanh if latent else None,
        spread_arguments={"shared": half, "shared_is_sharded": True} if sharded else {},
    )
    x = tokens(4, seed=0)
    assert_close(spread(x, routing=Routing(torch.ones(4, 3).int(), torch.zeros(4, 3))), shared(x))
    assert_same_output(whole, spread, x)


@pytest.mark.parametrize(
    ("size", "layout", "sharded", "latent"),
    [
        (2, "expert_group", False, False),
        *((2, "tensor_group", sharded, latent) for sharded in (0, 1) for latent in (0, 1)),
        *((4, "grid", sharded, False) for sharded in (0, 1)),
    ],
)
def test_the_shared_expert_counts_once_whether_whole_or_sharded(
    worlds, size, layout, sharded, latent
):
    worlds[size].run(shared_once, layout, sharded, latent)


def scale_and_bias_once(dispatch):
    parallel = Parallel(**grid(), dispatch=dispatch, max_tokens=4)
    zeros, x = torch.zeros(4, 8, 8), tokens(3, 8, seed=0)
    for scoring, weight in (("softmax", 0.25), ("sigmoid", 0.5), ("sqrt-softplus", 0.8325546)):
        for renormalize in (True, False):
            router = Router(4, 2, scoring=scoring, renormalize=renormalize, scale=2.5)
            experts = Experts(gate=zeros, up=zeros, down=zeros, down_bias=torch.ones(4, 8))
            layer = MoE(router, experts, shared=lambda rows: 3 * rows, parallel=parallel)
            routed = 1 if renormalize else 2 * weight
            assert_close(layer(x, logits=torch.zeros(3, 4)), 2.5 * routed + 3 * x)


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_the_routed_scale_and_the_down_bias_count_once(worlds, dispatch):
    worlds[4].run(scale_and_bias_once, dispatch)


def transformed(dispatch):
    gains = torch.rand(7, 128)

    def normalize(rows, ids):
        return torch.nn.functional.rms_norm(rows, (128,), eps=1e-6) * gains[ids]

    row = distributed.get_rank() // 2
    parallel = Parallel(**grid(), dispatch=dispatch, max_tokens=4, placement="round-robin")
    for on_input in (False, True):
        whole, spread = pair(
            parallel, route_transform=normalize, expert_arguments={"weight_on_input": on_input}
        )
        for count in ((4, 1), (0, 2)):
            assert_same_output(whole, spread, tokens(count[row], seed=row))
        routing = Routing(torch.tensor([[6, -1, 7]]), torch.tensor([[0.5, torch.nan, torch.nan]]))
        assert_same_output(whole, spread, tokens(1, seed=row), routing=routing)


@pytest.mark.parametrize("dispatch", COLLECTIVE_TRANSPORTS)
def test_a_route_transform_sees_complete_unweighted_routes(worlds, dispatch):
    worlds[4].run(transformed, dispatch)


def fewer_experts_than_ranks(dispatch):
    whole, spread = pair(over_world(dispatch), experts=3, top_k=2)
    assert_same_output(whole, spread, tokens(4))
    spread.rebalance([(2,), (0,), (1,), ()])
    assert_same_output(whole, spread, tokens(4))


@pytest.mark.parametrize("dispatch", COLLECTIVE_TRANSPORTS)
def test_a_rank_may_hold_no_expert(worlds, dispatch):
    worlds[4].run(fewer_experts_than_ranks, dispatch)


def rounded_on_the_wire(dispatch):
    x = tokens(3 * distributed.get_rank(), 160)
    for format in (
        *("fp8-token", "fp8-group128", "fp8-group32", "mxfp8", "nvfp4", "int8-token"),
        Format("fp8-group128", scale_type="ue8m0"),
    ):
        # The rows' groups need not be the weights'.
        parallel = over_world(dispatch, wire_format=format)
        whole, spread = pair(parallel, hidden=160, format="fp8-block", shared=None)
        assert_same_on_rounded_rows(whole, spread, x, format)
    for name, scales in (("fp8-group128", {}), ("nvfp4", {"input_scale": 0.002})):
        scales |= {"down_input_scale": 0.01} if scales else {}
        parallel = over_world(dispatch, wire_format=name if scales else "auto")
        whole, spread = pair(
            parallel, hidden=160, options={"input_format": name}, expert_arguments=scales
        )
        assert_same_output(whole, spread, x)
        assert f"rows on the wire: {name}" in moekit.explain(spread)


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_rows_travel_quantized_with_their_scales(worlds, dispatch):
    worlds[3].run(rounded_on_the_wire, dispatch)


def padded_with_garbage(dispatch):
    routing = Routing(torch.tensor([[0, 6], [-1, 7], [7, -1]]), torch.ones(3, 2))
    for wire_format, input_format in (("nvfp4", "none"), ("auto", "fp8-tensor"), ("auto", "mxfp8")):
        parallel = over_world(dispatch, wire_format=wire_format, max_tokens=4)
        _, spread = pair(parallel, shared=None, options={"input_format": input_format})
        assert_padding_is_ignored(spread, tokens(3), routing)


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_garbage_in_padding_steers_no_scale_on_either_side_of_the_wire(worlds, dispatch):
    worlds[2].run(padded_with_garbage, dispatch)


def overlapped(dispatch):
    events, rank = [], distributed.get_rank()
    whole, spread = pair(over_world(dispatch), shared=torch.tanh)
    batches = [tokens(4 * rank), tokens(3, seed=9 + rank)]
    for found, x in zip(spread.interleave(batches), batches, strict=True):
        assert_close(found, whole(x))

    def logged(name, function):
        return lambda *arguments, **more: events.append(name) or function(*arguments, **more)

    for lane, (_, transport) in enumerate(spread.spread._transports.values()):
        transport.dispatch = logged(f"dispatch {lane}", transport.dispatch)
        transport.combine = logged(f"combine {lane}", transport.combine)
        transport._finish = logged(f"finish {lane}", transport._finish)
    spread.shared = logged("shared", spread.shared)
    spread.experts.register_forward_hook(lambda *_: events.append("experts"))
    spread.interleave(batches)
    return events


@pytest.mark.parametrize("dispatch", [*COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_the_shared_expert_and_a_second_batch_run_while_tokens_travel(worlds, dispatch):
    assert worlds[2].run(overlapped, dispatch)[0] == [
        *("dispatch 0", "shared", "dispatch 1", "shared"),
        *("experts", "combine 0", "experts", "combine 1", "finish 0", "finish 1"),
    ]


def invariant(layout):
    size = distributed.get_world_size()
    parallel = by_tensor() if layout == "tensor" else over_world(layout, spare_slots=size)
    _, spread = pair(
        parallel, top_k=4, shared=None, to_logits=None, options={"batch_invariant": True}
    )
    x, logits = tokens(13, seed=0), tokens(13, 7, seed=1)
    together = spread(x, logits=logits)
    for token in (1, 12):
        assert torch.equal(spread(x[token], logits=logits[token]), together[token])


@pytest.mark.parametrize("layout", ["tensor", *COLLECTIVE_TRANSPORTS, interpreted.NAME])
def test_batch_invariance_holds_across_ranks_and_replicas(worlds, layout):
    worlds[4].run(invariant, layout)


def updated(format):
    parallel = Parallel(**grid(), spare_slots=1)
    whole, spread = pair(parallel, format=format, intermediate=384)
    spread.rebalance([(6, 2, 2, 0), (1, 5, 4, 3)])
    addresses = [tensor.data_ptr() for tensor in spread.buffers()]
    weights = random_weights(7, 128, 384, format=format, dtype=torch.float32, bias=True)
    state = {f"experts.{name}": one for name, one in Experts(**weights).state_dict().items()}
    spread.update_weights(state)
    whole.update_weights(state)
    x = tokens(6, seed=distributed.get_rank() // 2)
    assert_same_output(whole, spread, x)
    assert addresses == [tensor.data_ptr() for tensor in spread.buffers()]

    _, fresh = pair(parallel, format=format, intermediate=384)
    with pytest.raises(MoEError, match="another placement"):
        fresh.update_weights(spread.state_dict())
    fresh.load_state_dict(spread.state_dict())
    assert_same_output(whole, fresh, x)


@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)
def test_updates_and_state_dicts_follow_the_current_placement(worlds, format):
    worlds[4].run(updated, format)


def from_its_share():
    parallel = Parallel(**grid(), placement="round-robin")
    weights = random_weights(5, 32, 96, format="mxfp4", dtype=torch.float32)
    bias, share = torch.randn(5, 32), parallel._share(5, 96, 32)
    ids, span = torch.tensor(share.experts), (share.intermediate.start, share.intermediate.stop)
    local = {
        name: shard(select_experts(weight, ids), COLUMNS if name == "down" else ROWS, *span)
        for name, weight in weights.items()
    }
    whole = MoE(Router(5, 2), Experts(**weights, down_bias=bias))
    spread = MoE(
        Router(5, 2), Experts(**local, down_bias=bias[ids]), parallel=parallel, _share=share
    )
    assert_same_output(whole, spread, tokens(4, 32, seed=0), logits=tokens(4, 5, seed=1))
    with pytest.raises(MoEError, match="this rank's share is"):
        MoE(Router(5, 2), Experts(**weights), parallel=parallel, _share=share)


def test_a_loader_can_hand_over_only_the_share(worlds):
    worlds[4].run(from_its_share)


def as_a_module():
    weights = random_weights(8, 32, 16, dtype=torch.float32)
    kept = weakref.ref(weights["up"].untyped_storage())
    parallel = over_world("low-latency")
    layer = MoE(Router(8, 2), Experts(**weights), to_logits=torch.randn(8, 32), parallel=parallel)
    del weights
    gc.collect()
    assert kept() is None and layer.experts.up_weight.shape == (4, 16, 32)

    other, x = copy.deepcopy(layer), tokens(3, 32)
    layer.warmup(100)
    assert not layer.expert_load().any()
    with torch.inference_mode():
        expected = layer(x)
    assert torch.equal(other(x), expected)
    assert torch.equal(copy.deepcopy(layer)(x), expected)
    assert torch.equal(torch.compile(layer, backend="eager")(x), expected)
    with pytest.raises(MoEError, match="no backward pass"):
        layer(x.clone().requires_grad_()).sum().backward()
    assert len(parallel._pool._open) == 1
    layer.close()
    assert torch.equal(other(x), expected) and torch.equal(layer(x), expected)
    assert "expert rank" in moekit.explain(layer) and "low-latency" in moekit.explain(layer)


def test_layers_free_whole_weights_share_buffers_and_behave_as_modules(worlds):
    worlds[2].run(as_a_module)


def bounded(dispatch):
    _, spread = pair(over_world(dispatch, max_tokens=256), experts=4, top_k=2, hidden=1024)
    bound = spread.workspace_bytes(256)
    spread.warmup(256)
    x, routing = tokens(256, 1024), Routing(torch.tensor([[0, 1]] * 256), torch.rand(256, 2))
    assert x.nbytes < peak_bytes(lambda: spread(x, routing=routing)) <= bound
    assert spread.workspace_bytes(256) == bound


@pytest.mark.parametrize("dispatch", COLLECTIVE_TRANSPORTS)
def test_the_workspace_bound_holds_when_one_rank_gets_everything(worlds, dispatch):
    worlds[2].run(bounded, dispatch)


def test_without_groups_a_layer_is_an_ordinary_one():
    whole, spread = pair(Parallel())
    assert spread.spread is None
    x = tokens(3, seed=0)
    assert torch.equal(spread.interleave([x, x[:1]])[0], whole(x))
    with pytest.raises(MoEError, match="rebalance needs parallel or gpu_experts"):
        spread.rebalance()
    with pytest.raises(MoEError, match="logits has 1 entries; expected 2"):
        spread.interleave([x, x], logits=[x])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dispatch": "all-to-al"}, "did you mean 'all-to-all'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"timeout": -1}, "timeout is -1"),
        ({"placement": "random"}, "placement is 'random'"),
        ({"spare_slots": 2}, "spare_slots is 2, but expert_group is None"),
        ({"wire_format": "int4"}, "wire_format is 'int4'"),
        ({"expert_group": -100}, "expected a process group that this rank is in"),
        ({"transport_options": {"expand": True}}, "all-to-all takes none"),
        ({"ranks_per_node": 2}, "ranks_per_node is 2"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(MoEError, match=message):
        Parallel(**settings)


def refusals():
    world = distributed.group.WORLD
    with pytest.raises(MoEError, match=r"share ranks \[0, 1\]"):
        Parallel(expert_group=world, tensor_group=world)
    for message, parallel, arguments in (
        ("has an expert_map", over_world(), {"expert_arguments": {"expert_map": torch.arange(7)}}),
        ("both given", over_world(), {"spread_arguments": {"gpu_experts": 2}}),
        ("with a tensor_group", over_world(), {"spread_arguments": {"shared_is_sharded": True}}),
        ("parallel is a ProcessGroup", world, {}),
        ("forbids", over_world(wire_format="nvfp4"), {"options": {"batch_invariant": True}}),
    ):
        with pytest.raises(MoEError, match=message):
            pair(parallel, **arguments)
    with pytest.raises(MoEError, match="needs an NVIDIA GPU"):
        pair(over_world("one-sided"))[1](tokens(1))

    whole, spread = pair(over_world(), options={"check_ids": True})
    routing = Routing(torch.tensor([[0, 1, 9]]), torch.ones(1, 3))
    for message, x in (
        ("ids hold 9", tokens(1)),
        ("ids has shape", tokens(2)),
        ("x has dtype bfloat16", tokens(1).bfloat16()),
    ):
        with pytest.raises(MoEError, match=message):
            spread(x, routing=routing)
    assert_same_output(whole, spread, tokens(2))


def test_bad_layers_and_calls_are_refused_before_anything_is_sent(worlds):
    worlds[2].run(refusals)
