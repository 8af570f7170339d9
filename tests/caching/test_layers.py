"""`MoE(expert_cache=N)`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moekit
from moekit import Experts, MoE, MoEError, Options, Router
from moekit.caching.experts import cache_counts
from tests.caching.support import both_layers, cached_experts, simulate
from tests.support import (
    WEIGHT_FORMATS,
    on_devices,
    random_routing,
    random_rows,
    random_weights,
    relative_error,
    routing_of,
)

# Each group's sum is rounded to bf16, where the whole layer rounds once.
NEAR = 5e-3


def inputs(tokens, device, experts=12):
    return random_rows(tokens, device=device), torch.randn(tokens, experts, device=device)


def assert_alike(cached, whole, device, counts=(1, 2, 1, 1, 9, 1)):
    for tokens in counts:
        x, logits = inputs(tokens, device)
        assert relative_error(cached(x, logits=logits), whole(x, logits=logits)) < NEAR


@pytest.mark.parametrize(
    ("device", "format"), on_devices(None, *WEIGHT_FORMATS, gpu=[None, "fp8-block", "nvfp4"])
)
def test_every_format_matches_the_whole_layer(device, format):
    options = Options(input_format="none")
    assert_alike(*both_layers(device, 5, format=format, bias=True, options=options), device)


def test_static_activation_scales_follow_an_update():
    arguments = {"input_scale": 0.01, "down_input_scale": 0.02}
    options = Options(input_format="fp8-tensor")
    layers = both_layers("cpu", 4, format="fp8-tensor", options=options, arguments=arguments)
    assert_alike(*layers, "cpu")
    for layer in layers:
        layer.update_weights({"experts.input_scale": torch.tensor(0.001)})
    assert_alike(*layers, "cpu")


@pytest.mark.parametrize("slots", [3, 6])
def test_holes_and_repeated_ids(device, slots):
    cached, whole = both_layers(device, slots, top_k=3)
    for ids in ([[9, 9, 9]], [[-1, 12, 7]], [[11, 0, 11], [5, -7, 99]], [[4, 4, 13]] * 4):
        weights = [[0.5 if 0 <= one < 12 else torch.nan for one in row] for row in ids]
        x, routing = random_rows(len(ids), device=device), routing_of(ids, weights, device=device)
        assert relative_error(cached(x, routing=routing), whole(x, routing=routing)) < NEAR
    assert not cached(x[:1], routing=routing_of([[-1] * 3], device=device)).any()


@pytest.mark.parametrize("tokens", [1, 2, 40])
def test_the_bits_do_not_depend_on_what_is_cached(device, tokens):
    cached, _ = both_layers(device, 4)
    x, logits = inputs(tokens, device)
    first, states = cached(x, logits=logits), set()
    for _ in range(6):
        other, scores = inputs(2, device)
        cached(other, logits=scores)
        states.add(tuple(cached_experts(cached)))
        assert torch.equal(cached(x, logits=logits), first)
    assert len(states) > 3


def test_a_batch_invariant_token_has_the_same_bits_in_the_slots_and_in_a_group(device):
    cached, whole = both_layers(device, 4, top_k=4, options=Options(batch_invariant=True))
    x, logits = inputs(6, device)
    together = cached(x, logits=logits)
    assert torch.equal(
        torch.cat([cached(x[[at]], logits=logits[[at]]) for at in range(6)]), together
    )
    assert relative_error(together, whole(x, logits=logits)) < NEAR


def test_hits_are_those_of_least_recently_used_replacement(device):
    cached, _ = both_layers(device, 5)
    routings = [random_routing(1 + call % 2, 12, 2, device=device) for call in range(60)]
    for routing in routings:
        cached(random_rows(len(routing.ids), device=device), routing=routing)
    hits = simulate([routing.ids.flatten().tolist() for routing in routings], 5)
    assert cache_counts(cached) == (180, sum(hits))
    assert 40 < sum(hits) < 120


def test_a_prefill_leaves_the_slots_as_they_were(device):
    cached, _ = both_layers(device, 4)
    cached(random_rows(2, device=device), routing=routing_of([[9, 7], [11, 2]], device=device))
    x, logits = inputs(50, device)
    cached(x, logits=logits)
    assert sorted(cached_experts(cached)) == [2, 7, 9, 11]


@pytest.mark.parametrize("way", ["update_weights", "load_state_dict", "assign", "in place"])
def test_cached_copies_follow_the_weights(device, way):
    cached, _ = both_layers(device, 4)
    _, other = both_layers(device, 4)
    with torch.inference_mode():
        cached(*inputs(1, device)[:1], logits=inputs(1, device)[1])
    state = other.state_dict()
    assert list(cached.state_dict()) == list(state)
    if way == "in place":
        for name, tensor in cached.state_dict().items():
            tensor.copy_(state[name])
    elif way == "assign":
        cached.load_state_dict(state, assign=True)
    else:
        getattr(cached, way)(state)
    routing = routing_of([cached_experts(cached)], device=device)
    x = random_rows(1, device=device)
    assert relative_error(cached(x, routing=routing), other(x, routing=routing)) < NEAR
    assert_alike(cached, other, device)
    assert all(tensor.is_cpu for tensor in cached.experts.buffers())


def test_a_layer_built_in_inference_mode_sees_updates_there():
    with torch.inference_mode():
        (cached, _), (_, other) = both_layers("cpu", 4), both_layers("cpu", 4)
        cached.update_weights(other.state_dict())
        assert_alike(cached, other, "cpu")


def test_it_survives_closing_copying_saving_and_casting(device):
    cached, whole = both_layers(device, 4)
    cached.close()
    assert cached.experts._slots is None
    torch.save(cached, file := io.BytesIO())
    file.seek(0)
    for layer in (cached, copy.deepcopy(cached), torch.load(file, weights_only=False)):
        assert_alike(layer, whole, device, (1, 9))
    assert_alike(cached.float().bfloat16(), whole, device, (1, 9))


def test_a_transform_of_each_route_sees_logical_ids_and_a_hook_fires():
    tensors, seen = random_weights(12), []

    def layer(**more):
        experts = Experts(**tensors, weight_on_input=True)
        experts.register_forward_hook(lambda *_: seen.append(bool(more)))
        return MoE(
            Router(12, 2), experts, route_transform=lambda rows, ids: rows * ids[:, None], **more
        )

    assert_alike(layer(expert_cache=4), layer(), "cpu", (1, 9))
    assert seen == [True, False] * 2


def test_threads_that_share_a_cache_get_their_own_results(device):
    cached, _ = both_layers(device, 2)
    calls = [inputs(1 + 4 * (call % 3 == 0), device) for call in range(40)]
    expected = [cached(x, logits=logits) for x, logits in calls]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: cached(call[0], logits=call[1]), calls))
    assert all(map(torch.equal, found, expected))


def test_it_runs_under_torch_compile():
    cached, whole = both_layers("cpu", 4)
    assert_alike(torch.compile(cached, backend="eager"), whole, "cpu", (1, 1, 9))
    assert cache_counts(cached)[0] == 4


def test_warmup_explain_and_workspace():
    cached, whole = both_layers("cpu", 4)
    cached.warmup(16)
    assert "expert cache: 4 slots" in moekit.explain(cached)
    assert cached.workspace_bytes(64) > whole.workspace_bytes(64)


def test_a_slot_for_every_expert_is_no_cache():
    assert type(both_layers("cpu", 12)[0].experts) is Experts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expert_cache": 1}, "expert_cache is 1; expected from 2"),
        ({"expert_cache": 13}, "to 12, all the experts"),
        ({"expert_cache": 4.0}, "expert_cache is 4.0"),
        ({"expert_cache": True}, "expert_cache is True"),
        ({"expert_cache": 4, "gpu_experts": 4}, "gpu_experts and expert_cache were both given"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(MoEError, match=message):
        MoE(Router(12, 2), Experts(**random_weights(12)), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_graph_replays_any_routing_and_sees_an_update(tokens):
    (cached, whole), (_, other) = both_layers("cuda", 2), both_layers("cuda", 2)
    x, logits = inputs(tokens, "cuda")
    cached(x, logits=logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = cached(x, logits=logits)
    cached.eval()  # which drops the backend
    for expected in (whole, other):
        cached.update_weights(expected.state_dict())
        for _ in range(8):
            graph.replay()
            assert relative_error(output, expected(x, logits=logits)) < NEAR
            logits.normal_()


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu():
    cached, whole = both_layers("cuda", 4)
    cached.warmup(9)
    calls = [inputs(tokens, "cuda") for tokens in (1, 2, 9)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [cached(x, logits=logits) for x, logits in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for output, (x, logits) in zip(found, calls, strict=True):
        assert relative_error(output, whole(x, logits=logits)) < NEAR
    assert cached.experts.up.is_pinned()
