"""What is attached to a layer's router or experts takes effect, on every path."""

import pytest
import torch

from moekit import Experts, MoE, MoEError, Router, Routing
from moekit.backends.cpu import CpuBackend
from tests.support import random_rows, random_weights, relative_error

PATHS = {
    "plain": {},
    "route_transform": {"route_transform": lambda rows, ids: rows * (1 + ids[:, None])},
}


class Doubled(Experts):
    def forward(self, x, routing):
        return 2 * super().forward(x, routing)


class HalvedRouter(Router):
    def forward(self, logits, token_ids=None):
        routing = super().forward(logits, token_ids)
        return Routing(routing.ids, routing.weights / 2)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, routing):
        return 2 * self.inner(x, routing)


def make_layer(router=Router, experts=Experts, **keywords):
    torch.manual_seed(1)
    weights = random_weights(dtype=torch.float32)
    return MoE(router(4, 2), experts(**weights), to_logits=torch.randn(4, 128) / 8, **keywords)


def assert_scaled(layer, factor, **keywords):
    x = random_rows(5, dtype=torch.float32)
    assert relative_error(layer(x), factor * make_layer(**keywords)(x)) < 1e-5


@pytest.mark.parametrize("path", PATHS)
def test_a_subclass_of_either_child_is_called(path):
    assert_scaled(make_layer(experts=Doubled, **PATHS[path]), 2, **PATHS[path])
    assert_scaled(make_layer(router=HalvedRouter, **PATHS[path]), 0.5, **PATHS[path])


@pytest.mark.parametrize("keywords", [*PATHS.values(), {"gpu_experts": 2}], ids=[*PATHS, "offload"])
def test_a_hook_changes_the_output_until_it_is_removed(keywords):
    layer = make_layer(**keywords)
    with layer.experts.register_forward_hook(lambda module, inputs, output: 3 * output):
        assert_scaled(layer, 3, **keywords)
    assert_scaled(layer, 1, **keywords)


def test_pre_hooks_and_global_hooks_see_both_children():
    layer, x, seen = make_layer(), random_rows(3, dtype=torch.float32), []
    with layer.router.register_forward_pre_hook(lambda module, inputs: seen.append(module)):
        layer(x)
    assert seen == [layer.router]
    with torch.nn.modules.module.register_module_forward_hook(lambda one, *_: seen.append(one)):
        layer(x)
    assert seen[1:] == [layer.to_logits, layer.router, layer.experts, layer]


def test_a_wrapper_or_a_replaced_forward_is_called():
    wrapped, replaced = make_layer(), make_layer()
    wrapped.experts = Wrapper(wrapped.experts)
    replaced.experts.forward = lambda *call, inner=replaced.experts.forward: 2 * inner(*call)
    assert_scaled(wrapped, 2)
    assert_scaled(replaced, 2)


def test_a_hook_follows_experts_that_are_cut_into_shares():
    def hooked(**weights):
        experts = Experts(**weights)
        experts.register_forward_hook(lambda module, inputs, output: 3 * output)
        return experts

    assert_scaled(make_layer(experts=hooked, gpu_experts=2), 3)


def test_a_subclass_that_cutting_would_lose_is_refused():
    with pytest.raises(MoEError, match="Doubled with a forward of its own"):
        make_layer(experts=Doubled, gpu_experts=2)


def test_only_plain_children_are_fused(monkeypatch):
    fused, real = [], CpuBackend.route_and_run
    monkeypatch.setattr(CpuBackend, "route_and_run", lambda *call: fused.append(1) or real(*call))
    layer, x = make_layer(), random_rows(3, dtype=torch.float32)
    layer(x)
    with layer.router.register_forward_hook(lambda *_: None):
        layer(x)
    assert len(fused) == 1
