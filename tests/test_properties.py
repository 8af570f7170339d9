"""The backend that `auto` chooses, against the reference, on inputs that nobody picked."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit import Router, Routing
from moekit.formats.weights import as_float
from tests import strategies
from tests.support import TOLERANCE, build, relative_error


def test_experts_match_the_reference_and_keep_a_bad_row_to_itself(device):
    @strategies.seeded(device, cpu=400, gpu=5)
    @given(strategies.experts_cases(device), strategies.NOT_FINITE)
    def check(case, bad_value):
        experts, exact = build("auto", case.arguments), exact_twin(case)
        for _ in strategies.calls_on(device):
            case.refill()
            assert_close(experts.routes(case.x, case.routing), exact("routes"), case.x.dtype)
            clean = experts(case.x, case.routing)
            assert_close(clean, exact("forward"), case.x.dtype)

            case.x[1::2] = bad_value
            found = experts(case.x, case.routing)
            assert torch.equal(found[::2], clean[::2])
            assert torch.equal(found.isfinite().all(1), exact("forward").isfinite().all(1))

    check()


def exact_twin(case):
    """Calls the reference on contiguous fp32 copies, so that it shares no stride or rounding."""
    arguments = {
        name: as_float(value).contiguous() if name in ("gate", "up", "down") else value
        for name, value in case.arguments.items()
    }
    reference = build("reference", arguments)

    def call(method):
        routing = Routing(case.routing.ids.contiguous(), case.routing.weights.contiguous())
        return getattr(reference, method)(case.x.float().contiguous(), routing)

    return call


def assert_close(found, expected, dtype):
    assert found.dtype == dtype
    assert not found[~expected.any(-1)].any()
    if expected.any():  # a narrow relu2 expert can give nothing but zeros
        assert relative_error(found, expected) < TOLERANCE[dtype]


def test_routers_choose_the_best_experts_and_survive_any_logits(device):
    @strategies.seeded(device, cpu=200, gpu=5)
    @given(strategies.router_cases(device), strategies.NOT_FINITE, st.sampled_from([0.05, 0.5, 1]))
    def check(case, bad_value, share):
        arguments, logits = case
        router = Router(**arguments)
        for _ in strategies.calls_on(device):
            # A coarse grid makes exact ties but no near ones.
            logits.copy_(torch.randint(-16, 16, logits.shape) / 4 + 0.125)
            clean = router(logits)
            assert_follows_the_rule(clean, logits.double(), arguments)

            spoilt = torch.rand(logits[1::2].shape, device=device) < share
            logits[1::2].masked_fill_(spoilt, bad_value)
            found = router(logits)
            ids = found.ids.sort(1).values
            assert ids.min() >= 0 and ids.max() < router.num_experts and ids.diff().gt(0).all()
            assert torch.equal(found.ids[::2], clean.ids[::2])
            assert torch.equal(found.weights[::2], clean.weights[::2])

    check()


def assert_follows_the_rule(routing, logits, arguments):
    ids = routing.ids.long()
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt-softplus": logits.exp().log1p().sqrt(),
    }[arguments["scoring"]]
    weights = scores.gather(1, ids)
    weights /= weights.sum(1, keepdim=True) if arguments["renormalize"] else 1
    assert relative_error(routing.weights, weights * arguments["scale"]) < 1e-5

    # Nothing that was passed over, in a group that was used, beats a chosen expert.
    merit = scores + arguments.get("selection_bias", 0)
    chosen = torch.zeros_like(merit, dtype=torch.bool).scatter(1, ids, True)
    count, kept = arguments["groups"]
    used = chosen.unflatten(1, (count, -1)).any(2)
    open_to_it = used.repeat_interleave(merit.shape[1] // count, 1) | (kept == count)
    passed_over = merit.masked_fill(chosen | ~open_to_it, -torch.inf)
    assert chosen.sum(1).eq(arguments["top_k"]).all() and used.sum(1).le(kept).all()
    assert (passed_over.amax(1) <= merit.gather(1, ids).amin(1) + 1e-6).all()
