"""Layers of real proportions, from logits, with any tiles that the tuner could choose.

Each seed is a test of its own, as a layer takes seconds to compile. Raise `SEEDS` to search longer.
"""

import dataclasses
import random

import pytest
import torch

from moekit import MoE, Router
from moekit.backends.reference import ReferenceBackend
from moekit.backends.triton.schedule import activation_formats
from moekit.backends.triton.variants import KERNELS
from moekit.experts import backend_of
from moekit.measuring.accuracy import error_bound
from moekit.router import scores_of
from moekit.tuning.search import search_spaces
from tests.backends.gpu import DEVICE, MARKS
from tests.kernels.support import run_with, tokens_of
from tests.strategies import CLAMPS, CURVES, FORMATS
from tests.support import TOLERANCE, build, random_weights

pytestmark = MARKS
SEEDS = range(32)
MOST_TOKENS, MOST_WEIGHTS = 3000, 1 << 25


def draw_experts(draw, dtype):
    """The arguments of `Experts`."""
    experts = draw.choice([draw.randint(1, 16), draw.randint(17, 300)])
    step = draw.choice([16, 32, 64, 64, 128, 128])
    sizes = [step * draw.randint(1, 3072 // step)]
    sizes.append(
        step * draw.randint(1, max(1, min(3072, MOST_WEIGHTS // experts // sizes[0]) // step))
    )
    draw.shuffle(sizes)
    format = draw.choice([None, None, None, "fp8-block", *FORMATS])
    gated, bias = draw.random() < 0.7, draw.random() < 0.3
    arguments = random_weights(
        experts, *sizes, format=format, dtype=dtype, gated=gated, bias=bias, device=DEVICE
    )
    arguments["activation"] = draw.choice(CURVES + CLAMPS if gated else CURVES)
    arguments["weight_on_input"] = draw.random() < 0.2
    if draw.random() < 0.3:
        elsewhere = draw.randint(1, 3 * experts)
        expert_map = (torch.randperm(experts + elsewhere) - elsewhere).clamp(min=-1)
        arguments["expert_map"] = expert_map.to(DEVICE)
    print(format, dtype, experts, sizes, arguments["activation"], list(arguments))
    return arguments


def draw_router(draw, experts):
    count = draw.choice([one for one in range(1, 9) if experts % one == 0])
    kept = draw.randint(1, count)
    return Router(
        experts,
        draw.randint(1, min(12, kept * experts // count)),
        scoring=draw.choice(["softmax", "sigmoid", "sqrt-softplus"]),
        groups=draw.choice([None, (count, kept)]),
        selection_bias=draw.choice([None, torch.randn(experts) / 64]),
    ).to(DEVICE)


def draw_config(draw, backend, top_k, dtype, tokens):
    problem = backend.schedule(top_k, dtype).problem
    start, ups, downs = draw.choice(search_spaces(problem, KERNELS, tokens))
    return dataclasses.replace(start, up=draw.choice(ups), down=draw.choice(downs))


def assert_each_token_is_close(found, expected, bound):
    errors, sizes = (found.float() - expected).norm(dim=1), expected.norm(dim=1)
    assert not found[sizes == 0].any()
    print(f"error {errors.norm() / sizes.norm():.4f}; at most {bound}")
    assert errors.norm() <= bound * sizes.norm()
    # One token's error is noisier than a batch's, and its routes may cancel.
    assert (errors <= 3 * bound * sizes.clamp(min=sizes.median())).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_layer_matches_the_reference(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.bfloat16] * 4 + [torch.float16])
    experts = build("triton", draw_experts(draw, dtype), input_format="auto")
    router, backend = draw_router(draw, experts.num_experts), backend_of(experts)
    layer, described = MoE(router, experts), backend.description
    reference = ReferenceBackend(described)

    load = 2 ** draw.uniform(-4, 10)  # an average expert's rows
    most = min(MOST_TOKENS, 1 + int(load * experts.num_experts / router.top_k))
    most = 1 if draw.random() < 0.1 else most
    forced = draw.random() < 0.7 and draw_config(draw, backend, router.top_k, dtype, most)
    for skew in (0, 0, 1, 30):
        tokens = draw.randint(most - most // 8, most)
        config = forced or backend.config(backend.schedule(router.top_k, dtype), tokens)
        print(f"{router}, {tokens} tokens, skew {skew}: {config}")
        x = tokens_of(tokens, described.hidden_size, DEVICE, dtype) / 2
        logits = torch.randn(tokens, experts.num_experts, device=DEVICE)
        logits += skew * torch.randn(experts.num_experts, device=DEVICE)
        logits /= max(1, skew)  # or softmax's smaller weights give outputs that fp16 cannot hold
        found, again = (
            run_with(forced, experts, x, scores_of(router, logits, None))
            if forced
            else layer(x, logits=logits)
            for _ in range(2)
        )
        assert torch.equal(found, again)
        format, _ = activation_formats(backend.schedule(router.top_k, dtype).call, config)
        bound = error_bound(format) if format else TOLERANCE[dtype]
        assert_each_token_is_close(found, reference.run(x.float(), router(logits)), bound)
