"""The backend that `auto` chooses, against the reference, on inputs that nobody picked."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit import Router, Routing
from moekit.formats.weights import as_float
from tests import strategies
from tests.support import TOLERANCE, build, relative_error


def exact(case, method="forward"):
    """The reference on contiguous fp32 copies, so that it shares no stride or rounding."""
    arguments = {
        name: as_float(value).contiguous() if name in ("gate", "up", "down") else value
        for name, value in case.arguments.items()
    }
    routing = Routing(case.routing.ids.contiguous(), case.routing.weights.contiguous())
    return getattr(build("reference", arguments), method)(case.x.float().contiguous(), routing)


def test_experts_match_the_reference(device):
    @strategies.seeded(device, cpu=300, gpu=25)
    @given(strategies.experts_cases(device), st.sampled_from(["forward", "routes"]))
    def check(case, method):
        found = getattr(build("auto", case.arguments), method)(case.x, case.routing)
        expected = exact(case, method)
        assert found.dtype == case.x.dtype
        assert relative_error(found, expected) < TOLERANCE[found.dtype]
        assert not found[~expected.any(-1)].any()

    check()


def test_a_row_that_is_not_finite_stays_in_its_own_output(device):
    @strategies.seeded(device, cpu=100, gpu=8)
    @given(strategies.experts_cases(device), strategies.NOT_FINITE)
    def check(case, value):
        experts = build("auto", case.arguments)
        clean = experts(case.x, case.routing)
        case.x[1::2] = value
        found = experts(case.x, case.routing)
        assert torch.equal(found[::2], clean[::2])
        assert torch.equal(found.isfinite().all(1), exact(case).isfinite().all(1))

    check()


def test_routers_choose_the_best_experts_and_weigh_them_by_their_scores(device):
    @strategies.seeded(device, cpu=150, gpu=15)
    @given(strategies.router_cases(device))
    def check(case):
        arguments, logits = case
        routing = Router(**arguments)(logits)
        ids, logits = routing.ids.long(), logits.double()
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

    check()


def test_routers_give_distinct_ids_in_range_whatever_the_logits(device):
    @strategies.seeded(device, cpu=100, gpu=8)
    @given(strategies.router_cases(device), strategies.NOT_FINITE, st.sampled_from([0.05, 0.5, 1]))
    def check(case, value, share):
        arguments, logits = case
        router = Router(**arguments)
        clean = router(logits)
        logits[1::2].masked_fill_(torch.rand(logits[1::2].shape, device=device) < share, value)
        found = router(logits)
        ids = found.ids.sort(1).values
        assert ids.min() >= 0 and ids.max() < router.num_experts and ids.diff().gt(0).all()
        assert torch.equal(found.ids[::2], clean.ids[::2])
        assert torch.equal(found.weights[::2], clean.weights[::2])

    check()
