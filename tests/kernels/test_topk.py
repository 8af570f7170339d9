import itertools

import pytest
import torch

from moekit import Router, routing
from moekit.errors import FLOAT_DTYPES
from moekit.kernels.launcher import Launcher
from moekit.kernels.topk import route
from moekit.router import scores_of

RULES = {
    "softmax": (128, 8, {}),
    "few": (3, 3, {"renormalize": False}),
    "odd": (70, 5, {"scoring": "sigmoid", "scale": 2.5}),
    "many slots": (100, 40, {"renormalize": False}),
    "biased": (60, 4, {"scoring": "sqrt-softplus", "selection_bias": True}),
    "biased softmax": (40, 6, {"selection_bias": True, "renormalize": False}),
    "groups": (256, 8, {"scoring": "sigmoid", "groups": (8, 4), "selection_bias": True}),
    "odd groups": (60, 6, {"groups": (6, 3), "group_score": "max"}),
    "wide groups": (120, 4, {"scoring": "sigmoid", "groups": (3, 2)}),
    "groups of one": (8, 2, {"scoring": "sigmoid", "groups": (8, 3)}),
    "table": (20, 3, {"scoring": "sqrt-softplus", "table": True}),
}


def scores_for(name, logits_of, device):
    experts, top_k, options = RULES[name]
    options = dict(options)
    if "selection_bias" in options:
        options["selection_bias"] = torch.randn(experts) / 8
    if "table" in options:
        options["table"] = torch.randint(experts, (50, top_k))
    logits = logits_of(experts).to(device)
    router = Router(experts, top_k, **options).to(device)
    return scores_of(
        router, logits, torch.arange(len(logits), device=device) if "table" in options else None
    )


def assert_follows_the_specification(scores):
    found, expected = route(Launcher(), scores), routing.route(scores)
    assert torch.equal(found.ids, expected.ids)
    torch.testing.assert_close(
        found.weights, expected.weights, rtol=2e-5, atol=1e-30, equal_nan=True
    )


@pytest.mark.parametrize("name", RULES)
def test_routing_follows_the_specification(name, device):
    assert_follows_the_specification(
        scores_for(name, lambda size: 2 * torch.randn(7, size), device)
    )


@pytest.mark.parametrize("name", RULES)
def test_ties_and_non_finite_logits_follow_the_specification(name, device):
    def logits_of(size):
        logits = torch.randn(8, size)
        logits[0], logits[1], logits[2] = 0.0, torch.nan, -torch.inf
        logits[0, ::2] = -0.0
        logits[3], logits[4] = logits[3].round(), logits[4] - 30
        logits[5, 1], logits[6, 0], logits[7, ::2] = torch.inf, torch.nan, -torch.inf
        return logits

    assert_follows_the_specification(scores_for(name, logits_of, device))


def test_logits_may_be_16_bit_and_strided(device):
    assert_follows_the_specification(
        scores_for("softmax", lambda size: torch.randn(size, 5).bfloat16().T, device)
    )


@pytest.mark.gpu
def test_routers_of_one_rule_each_get_their_own_kernel():
    table = torch.randint(16, (40, 2))
    options = [{}, {"selection_bias": torch.randn(16)}, {"table": table}, {"table": table.int()}]
    routers = [Router(16, 2, **one).cuda() for one in options]
    for tokens, dtype, router in itertools.product((1, 16, 37), FLOAT_DTYPES, routers):
        logits = torch.randn(tokens, 16, dtype=dtype, device="cuda")
        token_ids = torch.arange(tokens, device="cuda")
        found, expected = (
            router(logits, token_ids),
            routing.route(scores_of(router, logits, token_ids)),
        )
        assert torch.equal(found.ids, expected.ids)
        torch.testing.assert_close(found.weights, expected.weights, rtol=2e-5, atol=0)
