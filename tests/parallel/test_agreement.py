"""Ranks that are out of step, or that disagree, get an error and never a wrong result."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.overrides import TorchFunctionMode

from moekit import Activation, MoEError, Parallel, Router, Routing
from tests.parallel import doubles, interpreted
from tests.parallel.cases import (
    ADAPTERS,
    COLLECTIVE_TRANSPORTS,
    assert_close,
    assert_same_output,
    grid,
    over_world,
    pair,
    tokens,
)

BF16 = torch.bfloat16
OWN_LAYOUTS = (*COLLECTIVE_TRANSPORTS, interpreted.NAME, "tensor", "tensor in order")


def by_tensor(**settings):
    return Parallel(tensor_group=distributed.group.WORLD, timeout=30, **settings)


def two_layers(layout, **second):
    """Two pairs on one `Parallel`, set up, and tokens that suit them."""
    doubles.install()
    parallel = by_tensor() if layout.startswith("tensor") else over_world(layout)
    arguments = {"dtype": BF16, "options": {"batch_invariant": layout == "tensor in order"}}
    pairs = [pair(parallel, **arguments | more) for more in ({}, second)]
    for _, spread in pairs:
        spread(tokens(1, spread.experts.hidden_size, BF16, seed=0))
    return pairs, tokens(3, dtype=BF16, seed=0)


def out_of_step(layout):
    pairs, x = two_layers(layout)
    is_last = distributed.get_rank() == 3
    for count in (3, 3 if layout.startswith("tensor") else 3 * is_last):
        with pytest.raises(MoEError, match=r"out of step: .* layer 0 while rank 3 called layer 1"):
            pairs[is_last][1](x[:count])
    for whole, spread in pairs:
        assert_same_output(whole, spread, x)
    for _, spread in pairs:
        spread.close()


@pytest.mark.parametrize("layout", [*OWN_LAYOUTS, *ADAPTERS])
def test_ranks_out_of_step_all_raise_and_work_again_once_in_step(worlds, layout):
    worlds[4].run(out_of_step, layout)


def of_another_size(layout):
    pairs, _ = two_layers(layout, hidden=64)
    spread = pairs[distributed.get_rank()][1]
    with pytest.raises(MoEError, match="out of step"):
        spread(tokens(3, spread.experts.hidden_size, BF16))
    assert_same_output(*pairs[1], tokens(3, 64, BF16, seed=0))


@pytest.mark.parametrize("layout", ["all-to-all", "all-gather", "tensor"])
def test_layers_of_different_sizes_send_no_rows_where_the_host_reads_counts(worlds, layout):
    worlds[2].run(of_another_size, layout)


def in_the_first_pass(layout):
    parallel, x = by_tensor() if layout == "tensor" else over_world(layout), tokens(3, seed=0)
    pairs = [pair(parallel) for _ in range(2)]
    pairs[0][1](x)
    with pytest.raises(MoEError, match="called layer 0 while rank 1 was setting up"):
        pairs[distributed.get_rank()][1](x)
    assert_same_output(*pairs[1], x)


@pytest.mark.parametrize("layout", ["all-to-all", "all-gather", "tensor"])
def test_a_rank_that_starts_over_meets_a_peer_that_is_still_setting_up(worlds, layout):
    worlds[2].run(in_the_first_pass, layout)


def other_ways_to_part():
    parallel, rank, x = over_world(), distributed.get_rank(), tokens(3)
    layers = [pair(parallel)[1] for _ in range(2)]
    for call in (lambda layer: layer(x), lambda layer: layer.rebalance(layer.placement())):
        with pytest.raises(MoEError, match=r"layer's number .* is 0 on rank 0 and 1 on rank 1"):
            call(layers[rank])
    layers[0](x)
    for twin in (copy.deepcopy(layers[0]), pair(over_world())[1]):
        twin(x)
        with pytest.raises(MoEError, match="different copies of a layer"):
            (layers[0], twin)[rank](x)


def test_a_first_call_a_rebalance_and_a_copy_of_a_layer_must_be_in_step_too(worlds):
    worlds[2].run(other_ways_to_part)


def disagreeing(groups):
    odd = distributed.get_rank() == 1
    groups = grid() if groups == "grid" else {groups: distributed.group.WORLD}
    static = {"options": {"input_format": "fp8-tensor"}}
    scales = [{"input_scale": scale, "down_input_scale": 0.1} for scale in (0.1, 0.2)]
    for message, usual, other in (
        ("activation is", {}, {"expert_arguments": {"activation": "gelu"}}),
        ("limit=3", {}, {"expert_arguments": {"activation": Activation("silu", limit=3)}}),
        ("weight_on_input is", {}, {"expert_arguments": {"weight_on_input": True}}),
        ("input_format is", {}, {"options": {"input_format": "fp8-token"}}),
        ("batch_invariant is", {}, {"options": {"batch_invariant": True}}),
        ("the format of gate is", {}, {"format": "int8"}),
        ("the intermediate size is", {}, {"intermediate": 32}),
        ("the router's scale is", {}, {"router": {"scale": 1.0}}),
        ("the use of shared is", {}, {"shared": None}),
        ("checksum of to_logits.weight", {}, {"to_logits": torch.ones(7, 128)}),
        ("checksum of router.selection_bias", {}, {"router": {"selection_bias": torch.ones(7)}}),
        ("checksum of input_scale", *(static | {"expert_arguments": one} for one in scales)),
    ):
        _, spread = pair(Parallel(**groups, timeout=30), **(other if odd else usual))
        with pytest.raises(MoEError, match=message):
            spread(tokens(2, seed=0))


@pytest.mark.parametrize(
    ("size", "groups"), [(2, "expert_group"), (2, "tensor_group"), (4, "grid")]
)
def test_one_rank_that_differs_in_what_changes_the_result_makes_every_rank_raise(
    worlds, size, groups
):
    worlds[size].run(disagreeing, groups)


def harmless_differences():
    rank, x = distributed.get_rank(), tokens(3, seed=0)
    whole, spread = pair(
        by_tensor(),
        options={"backend": ("cpu", "reference")[rank], "check_ids": bool(rank)},
        expert_arguments={"activation": Activation("silu", limit=(7, 7.0)[rank])},
    )
    weight = whole.to_logits.weight.clone()
    spread.update_weights({"to_logits.weight": weight + rank})
    spread.warmup(2)
    with pytest.raises(MoEError, match=r"checksum of to_logits\.weight"):
        spread(x)
    spread.update_weights({"to_logits.weight": weight})
    assert_same_output(whole, spread, x)


def test_ranks_may_differ_in_backend_and_warm_up_before_their_weights_are_loaded(worlds):
    worlds[2].run(harmless_differences)


def changed_later(layout):
    [(whole, spread), _], x = two_layers(layout)
    for change in (
        lambda layer: setattr(layer.experts, "activation", Activation("gelu")),
        lambda layer: setattr(layer.experts, "weight_on_input", True),
        lambda layer: setattr(layer, "router", Router(7, 3, scoring="sigmoid")),
    ):
        if distributed.get_rank():
            change(spread)
        with pytest.raises(MoEError, match="layers with different settings"):
            spread(x)
        for layer in (whole, spread):
            change(layer)
        assert_same_output(whole, spread, x)


@pytest.mark.parametrize("layout", ["all-to-all", "tensor"])
def test_a_change_after_the_first_call_raises_until_every_rank_has_made_it(worlds, layout):
    worlds[2].run(changed_later, layout)


def different_tokens():
    whole, spread = pair(Parallel(**grid(), check_tokens=True, timeout=30))
    rank = distributed.get_rank()
    x, ids, weights = tokens(2, seed=rank // 2), torch.tensor([[0, 1], [-1, -1]]), torch.ones(2, 2)
    for message, rows, routing in (
        ("number of tokens is 2 on rank 0 and 1", x[:1], Routing(ids[:1], weights[:1])),
        ("checksum of x", x.flip(1), Routing(ids, weights)),
        ("checksum of the routing's ids", x, Routing(ids.flip(1), weights)),
        ("checksum of the routing's weights", x, Routing(ids, weights / 2)),
    ):
        with pytest.raises(MoEError, match=f"passed different tokens: the {message}"):
            spread(rows, routing=routing) if rank == 3 else spread(x, routing=Routing(ids, weights))
    x[1], ids[1], weights[1] = rank, 7 + rank, rank  # padding
    assert_same_output(whole, spread, x, routing=Routing(ids, weights))
    assert_same_output(whole, spread, x[:0])


def test_check_tokens_tells_a_whole_grid_of_one_rank_s_other_tokens(worlds):
    worlds[4].run(different_tokens)


class NoHostReads(TorchFunctionMode):
    """Refuses what would make the host wait for a GPU."""

    READS = frozenset(
        "item tolist numpy cpu nonzero equal unique masked_select __bool__ __int__ __float__ "
        "__index__ __array__".split()
    )

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert getattr(function, "__name__", None) not in self.READS, f"{function} would sync"
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def as_on_a_gpu(*layers):
    """No tensor says that it is on the CPU, and only the stand-ins for kernels may read one."""
    from moekit.kernels import exchange

    def as_a_kernel(function):
        def run(*arguments, **keywords):
            with torch._C.DisableTorchFunction():
                return function(*arguments, **keywords)

        return run

    kernels = [(exchange, name) for name in ("push_rows", "signal", "wait", "sum_rows")]
    kernels += [(layer.experts, "forward") for layer in layers]
    kernels += doubles.KERNELS
    with contextlib.ExitStack() as stack:
        for owner, name in kernels:
            stack.enter_context(mock.patch.object(owner, name, as_a_kernel(getattr(owner, name))))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))
        with NoHostReads():
            yield


def without_a_sync(layout):
    [(whole, first), (_, second)], x = two_layers(layout)
    with as_on_a_gpu(first, second):
        in_step, parted, again = first(x), (first, second)[distributed.get_rank()](x), second(x)
        second.experts.activation = Activation("gelu")
        changed = second(x)
        with pytest.raises(AssertionError, match="would sync"):
            first.check()
    assert parted.isnan().all() and not changed.isnan().any()
    assert_close(in_step, whole(x))
    assert_close(again, whole(x))
    with pytest.raises(MoEError, match="out of step"):
        first.check()
    second.check()
    first.close()
    second.close()


@pytest.mark.parametrize("layout", [*OWN_LAYOUTS[2:], *ADAPTERS[1:]])
def test_off_the_cpu_the_checks_read_nothing_on_the_host_and_give_nan_until_check(worlds, layout):
    worlds[2].run(without_a_sync, layout)
