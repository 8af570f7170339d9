import itertools
import math

import pytest
import torch

from moekit import MoEError, Router, Routing
from tests.support import on_devices, relative_error

SCORINGS = ("softmax", "sigmoid", "sqrt-softplus")
ID_DTYPES = (torch.int32, torch.int64)
RULES = {
    "mixtral": {},
    "olmoe": {"renormalize": False},
    "glm": {"scoring": "sigmoid", "scale": 2.5, "biased": True},
    "deepseek-v2": {"groups": (4, 2), "group_score": "max", "renormalize": False, "scale": 16.0},
    "deepseek-v3": {"scoring": "sigmoid", "groups": (4, 2), "scale": 2.5, "biased": True},
    "deepseek-v4": {"scoring": "sqrt-softplus", "scale": 1.5, "biased": True},
    "llama-4": {"scoring": "sigmoid", "renormalize": False},
    "longcat": {"renormalize": False, "scale": 6.0, "biased": True},
}


def route_one_token(
    logits,
    bias,
    top_k,
    *,
    scoring="softmax",
    renormalize=True,
    scale=1.0,
    groups=(1, 1),
    group_score="top2",
):
    """The published formulas, on Python lists."""
    score = {
        "softmax": lambda z: math.exp(z) / sum(map(math.exp, logits)),
        "sigmoid": lambda z: 1 / (1 + math.exp(-z)),
        "sqrt-softplus": lambda z: math.sqrt(math.log1p(math.exp(z))),
    }[scoring]
    scores = [score(logit) for logit in logits]
    merit = [one + other for one, other in zip(scores, bias, strict=True)]
    size, leaders = len(logits) // groups[0], 2 if group_score == "top2" else 1
    members = [range(start, start + size) for start in range(0, len(logits), size)]
    members.sort(key=lambda group: -sum(sorted(merit[one] for one in group)[-leaders:]))
    ids = sorted(itertools.chain(*members[: groups[1]]), key=lambda one: -merit[one])[:top_k]
    total = sum(scores[one] for one in ids) if renormalize else 1
    return ids, [scale * scores[one] / total for one in ids]


def route(logits, top_k, device, *, selection_bias=None, **rule):
    logits = torch.tensor(logits, dtype=torch.float32, device=device)
    if selection_bias is not None:
        selection_bias = torch.tensor(selection_bias, dtype=torch.float32, device=device)
    return Router(logits.shape[1], top_k, selection_bias=selection_bias, **rule)(logits)


@pytest.mark.parametrize("family", RULES)
def test_each_family_s_rule_follows_its_formula(family, device):
    rule = dict(RULES[family])
    logits = (2 * torch.randn(40, 24)).tolist()
    bias = (torch.randn(24) / 4).tolist() if rule.pop("biased", False) else None
    found = route(logits, 5, device, selection_bias=bias, **rule)
    expected = [route_one_token(row, bias or [0] * 24, 5, **rule) for row in logits]
    ids, weights = zip(*expected, strict=True)
    assert (found.ids.dtype, found.weights.dtype) == (torch.int32, torch.float32)
    assert found.ids.tolist() == list(ids)
    assert relative_error(found.weights, torch.tensor(weights)) < 1e-5


def test_ties_go_to_the_lowest_expert_and_group(device):
    assert route([[0, 1, 0, 1, 1, 0]], 2, device).ids.tolist() == [[1, 3]]
    tied_groups = route([[0, 0, 1, 2, 2, 1]], 2, device, groups=(3, 1))
    assert tied_groups.ids.tolist() == [[3, 2]]


def test_a_group_s_repeated_maximum_counts_twice(device):
    routing = route([[2.1, 1, 2, 2, 0, 0]], 2, device, groups=(3, 1))
    assert routing.ids.tolist() == [[2, 3]]


def test_a_dropped_group_stays_out_when_every_merit_is_negative(device):
    bias = [-9, -9, -5, -6, -9, -9]
    routing = route([[0] * 6], 2, device, groups=(3, 1), selection_bias=bias)
    assert routing.ids.tolist() == [[2, 3]]


def test_logits_that_saturate_the_sigmoid_are_still_told_apart(device):
    assert route([[30, 40, 0, 50, 0, 0]], 2, device, scoring="sigmoid").ids.tolist() == [[3, 1]]


def test_sqrt_softplus_is_exact_at_both_ends(device):
    routing = route([[400, -40]], 2, device, scoring="sqrt-softplus", renormalize=False)
    assert routing.weights[0].tolist() == pytest.approx([20, math.exp(-20)], rel=1e-4, abs=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("device", "scoring", "groups"),
    on_devices(
        *itertools.product(SCORINGS, [None, (3, 1)]), gpu=[("softmax", None), ("softmax", (3, 1))]
    ),
)
def test_logits_that_are_not_finite_give_distinct_ids_in_range(device, scoring, groups, value):
    sound = [0.5, 2, -1, 1, 0, 0.2]
    clean = route([sound] * 3, 2, device, scoring=scoring, groups=groups)
    logits = [sound, [value] * 6, [value, *sound[1:]]]
    found = route(logits, 2, device, scoring=scoring, groups=groups)
    assert all(len(set(row)) == 2 and set(row) <= set(range(6)) for row in found.ids.tolist())
    assert torch.equal(found.ids[0], clean.ids[0])
    assert torch.equal(found.weights[0], clean.weights[0])
    assert found.weights[1].isnan().tolist() == [math.isnan(value)] * 2


def test_a_nan_logit_or_bias_ranks_last(device):
    routing = route([[math.nan, 1, 0, 0, 0, 1]], 2, device)
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([[1, 5]], [[0.5, 0.5]])
    bias = [math.nan, 0, 0, 0, 0, 0]
    routing = route([[9, 1, 0, 0, 0, 1]], 2, device, scoring="sigmoid", selection_bias=bias)
    assert routing.ids.tolist() == [[1, 5]]
    assert routing.weights[0].tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("scoring", "weight"), [("sigmoid", 0), ("sqrt-softplus", 0), ("softmax", 0.5)]
)
def test_renormalizing_scores_that_underflow_stays_finite(scoring, weight, device):
    routing = route([[-200] * 6], 2, device, scoring=scoring, selection_bias=[0, 0, 1, 1, 0, 0])
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([[2, 3]], [[weight] * 2])


def test_logits_may_have_any_strides_and_float_dtype(device):
    router, logits = Router(6, 2), torch.randn(13, 9, device=device).bfloat16()[1::2].T
    found, expected = router(logits), router(logits.float().contiguous())
    assert torch.equal(found.ids, expected.ids)
    assert relative_error(found.weights, expected.weights) < 1e-6


def test_no_tokens_give_an_empty_routing(device):
    routing = Router(6, 2)(torch.zeros(0, 6, device=device))
    assert routing.ids.shape == routing.weights.shape == (0, 2)


@pytest.mark.parametrize("table_dtype", ID_DTYPES, ids=str)
@pytest.mark.parametrize("token_dtype", ID_DTYPES, ids=str)
def test_a_hash_table_picks_the_experts_whatever_the_id_widths(table_dtype, token_dtype, device):
    table = torch.tensor([[0, 1], [3, 2], [1, 1]], dtype=table_dtype, device=device)
    router = Router(4, 2, scoring="sqrt-softplus", scale=1.5, table=table)
    logits = torch.tensor([[900.0, 0, 100, 400]] * 2, device=device)
    routing = router(logits, torch.tensor([1, 2], dtype=token_dtype, device=device))
    assert routing.ids.tolist() == [[3, 2], [1, 1]]
    assert routing.weights.flatten().tolist() == pytest.approx([1, 0.5, 0.75, 0.75])


def test_casting_the_module_keeps_the_bias_in_fp32():
    bias = torch.tensor([1.0, 1.001])
    router = Router(2, 1, selection_bias=bias).to(torch.bfloat16)
    assert router(torch.zeros(1, 2)).ids.tolist() == [[1]]


def test_a_backward_pass_raises(device):
    routing = Router(6, 2)(torch.randn(2, 6, device=device, requires_grad=True))
    with pytest.raises(MoEError, match="no backward pass"):
        routing.weights.sum().backward()


TABLE = torch.tensor([[0, 1], [2, 3]])
LOGITS = torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Router(0, 1), "num_experts is 0"),
        (lambda: Router(4, 2.0), "top_k is 2.0"),
        (lambda: Router(4, 5), "top_k is 5; expected at most 4"),
        (lambda: Router(4, 2, scoring="sigmod"), "did you mean 'sigmoid'"),
        (lambda: Router(4, 2, scale=math.inf), "scale is inf"),
        (lambda: Router(4, 2, groups=2), "groups is 2"),
        (lambda: Router(4, 2, groups=(3, 1)), "divides 4 experts"),
        (lambda: Router(4, 3, groups=(2, 1)), "keeps 2 experts; top_k is 3"),
        (lambda: Router(4, 2, selection_bias=torch.zeros(3)), r"selection_bias has shape \[3\]"),
        (lambda: Router(3, 2, table=TABLE), "table holds id 3"),
        (lambda: Router(4, 1, table=TABLE), r"table has shape \[2, 2\]"),
        (lambda: Router(4, 2, table=TABLE, groups=(2, 1)), "table fixes the choice"),
        (lambda: Router(5, 2)(LOGITS), r"logits has shape \[2, 4\]; expected \[tokens, 5\]"),
        (lambda: Router(4, 2)(LOGITS.long()), "logits has dtype int64"),
        (lambda: Router(4, 2, table=TABLE)(LOGITS), "needs token_ids"),
        (lambda: Router(4, 2, table=TABLE)(LOGITS, TABLE), "token_ids has 4 ids; expected 2"),
        (lambda: Router(4, 2, table=TABLE)(LOGITS, TABLE[1]), "outside the hash table's 2 rows"),
        (lambda: Router(4, 2, table=TABLE)(LOGITS, -TABLE[0]), "outside the hash table's 2 rows"),
        (lambda: Routing(LOGITS, LOGITS), "routing ids has dtype float32"),
        (lambda: Routing(TABLE, LOGITS), r"routing weights has shape \[2, 4\]; expected \[2, 2\]"),
        (lambda: Routing(TABLE, TABLE.float(), expected_rows=-1), "expected_rows is -1"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(MoEError, match=message):
        call()


def test_scoring_may_be_spelled_as_configs_spell_it():
    assert Router(8, 2, scoring="sqrtsoftplus").scoring == "sqrt-softplus"
