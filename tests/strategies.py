"""Hypothesis strategies for layers and their inputs, on a given device."""

from dataclasses import dataclass, field

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from moekit import Activation, QuantizedWeight, Routing
from tests.support import TOLERANCE, WEIGHT_FORMATS, random_routing, random_weights

DTYPES = st.sampled_from(list(TOLERANCE))
NOT_FINITE = st.sampled_from([torch.nan, torch.inf, -torch.inf])
# Around the sizes of tiles and scale groups, and any other.
SIZES = st.sampled_from([16, 31, 32, 33, 64, 127, 128, 129, 256]) | st.integers(8, 272)
TOKENS = st.integers(1, 20) | st.sampled_from([63, 64, 65, 300])
CURVES = [Activation(kind) for kind in ("silu", "gelu", "gelu-tanh", "relu2")]
CLAMPS = [Activation(kind, limit=1.5) for kind in ("silu", "swiglu-oai", "swiglu-step", "situ")]


def seeded(device, *, cpu, gpu):
    """Settings for this many examples, the same in every run. On a GPU each compiles kernels."""
    return settings(
        max_examples=cpu if device == "cpu" else gpu,
        phases=[Phase.generate, Phase.shrink] if device == "cpu" else [Phase.generate],
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


@st.composite
def strided(draw, tensor):
    """The same values: as they are, column-major, or inside a larger tensor of 0xFF bytes."""
    layout = draw(st.sampled_from(["contiguous", "transposed", "padded", "every other"]))
    if layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    *batch, columns = tensor.shape
    step = 2 if layout == "every other" else 1
    around = tensor.new_empty(*batch, step * columns + 3)
    around.view(torch.uint8).fill_(0xFF)  # NaN in every float format
    return around[..., 1 : 1 + step * columns : step].copy_(tensor)


@st.composite
def strided_weight(draw, weight):
    if not isinstance(weight, QuantizedWeight):
        return draw(strided(weight))
    return QuantizedWeight(
        weight.format,
        draw(strided(weight.data)),
        draw(strided(weight.scale)),
        global_scale=weight.global_scale,
        zero_point=weight.zero_point,
        columns=weight.columns,
    )


@dataclass
class ExpertsCase:
    """`Experts(**arguments)(x, routing)`."""

    summary: str
    arguments: dict = field(repr=False)
    x: torch.Tensor = field(repr=False)
    routing: Routing = field(repr=False)


@st.composite
def experts_cases(draw, device):
    """The first token's first route is never a hole, so that the output is not all zero."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    experts, hidden, tokens, dtype = draw(st.tuples(st.integers(1, 9), SIZES, TOKENS, DTYPES))
    format = draw(st.none() | st.sampled_from(WEIGHT_FORMATS))
    gated, bias, mapped, on_input = (draw(st.booleans()) for _ in range(4))
    weights = random_weights(
        experts,
        hidden,
        draw(SIZES),
        format=format,
        dtype=dtype,
        gated=gated,
        bias=bias,
        device=device,
    )
    arguments = {name: draw(strided_weight(weight)) for name, weight in weights.items()}
    arguments["activation"] = draw(st.sampled_from(CURVES + CLAMPS if gated else CURVES))
    arguments["weight_on_input"] = on_input
    routed, live = experts + 2 * mapped, 0
    if mapped:
        expert_map = (torch.randperm(routed) - 2).clamp(min=-1)
        arguments["expert_map"], live = expert_map.to(device), int(expert_map.argmax())
    top_k, holes = draw(st.integers(1, routed)), draw(st.sampled_from([0, 0.3, 0.9]))
    routing = random_routing(tokens, routed, top_k, holes=holes, device=device)
    routing.ids[0, 0], routing.weights[0, 0] = live, 1
    ids = routing.ids.to(draw(st.sampled_from([torch.int32, torch.int64])))
    x = draw(strided(torch.randn(tokens, hidden).to(device, dtype)))
    summary = f"{format} {dtype} {list(weights['up'].shape)}, {tokens} x {top_k}, {list(arguments)}"
    routing = Routing(draw(strided(ids)), draw(strided(routing.weights)))
    return ExpertsCase(summary, arguments, x, routing)


@st.composite
def router_cases(draw, device):
    """`Router`'s arguments, and logits. A coarse grid makes exact ties but no near ones."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    count, size = draw(st.integers(1, 8)), draw(st.integers(1, 48))
    kept = draw(st.integers(1, count))
    arguments = {
        "num_experts": count * size,
        "top_k": draw(st.integers(1, min(kept * size, 22))),
        "scoring": draw(st.sampled_from(["softmax", "sigmoid", "sqrt-softplus"])),
        "renormalize": draw(st.booleans()),
        "scale": draw(st.sampled_from([1.0, 2.5])),
        "groups": (count, kept),
        "group_score": draw(st.sampled_from(["top2", "max"])),
    }
    if draw(st.booleans()):
        arguments["selection_bias"] = torch.randn(count * size).to(device)
    logits = torch.randint(-16, 16, (draw(TOKENS), count * size)) / 4 + 0.125
    return arguments, draw(strided(logits.to(device, draw(DTYPES))))
