"""Hypothesis strategies for layers and their inputs, on a given device."""

from dataclasses import dataclass, field

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from moekit import Activation, Format, QuantizedWeight, Routing
from moekit.backends.triton.availability import interpreted
from tests.support import TOLERANCE, WEIGHT_FORMATS, random_routing, random_weights

DTYPES = st.sampled_from(list(TOLERANCE))
FORMATS = [*WEIGHT_FORMATS, Format("fp8-block", group=32), Format("int4", group=64)]
NOT_FINITE = st.sampled_from([torch.nan, torch.inf, -torch.inf])
# Around the sizes of tiles and scale groups, and any other.
SIZES = st.sampled_from([16, 31, 32, 33, 64, 127, 128, 129, 256]) | st.integers(8, 272)
TOKENS = st.integers(1, 20) | st.sampled_from([63, 64, 65, 300])
CURVES = [Activation(kind) for kind in ("silu", "gelu", "gelu-tanh", "relu2")]
CLAMPS = [Activation(kind, limit=1.5) for kind in ("silu", "swiglu-oai", "swiglu-step", "situ")]


def seeded(device, *, cpu, gpu):
    """Settings for this many examples, the same in every run. Triton's interpreter gets fewer."""
    quick = device == "cpu" and not interpreted()
    return settings(
        max_examples=cpu if quick else cpu // 32 if device == "cpu" else gpu,
        phases=[Phase.generate, Phase.shrink] if quick else [Phase.generate],
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def calls_on(device):
    """For each example. On a GPU a new layer takes seconds to compile, and a new call no time."""
    return range(1 if device == "cpu" else 100)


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
    """`Experts(**arguments)(x, routing)`, after `refill`."""

    summary: str
    arguments: dict = field(repr=False)
    x: torch.Tensor = field(repr=False)
    routing: Routing = field(repr=False)
    experts: int  # that ids refer to
    live: int  # an id that is not a hole
    holes: float

    def refill(self):
        """New values in the same layouts. The first route is live, so the output is not zero."""
        tokens, top_k = self.routing.ids.shape
        routing = random_routing(tokens, self.experts, top_k, holes=self.holes)
        routing.ids[0, 0], routing.weights[0, 0] = self.live, 1
        self.routing.ids.copy_(routing.ids)
        self.routing.weights.copy_(routing.weights)
        self.x.copy_(torch.randn(self.x.shape))


@st.composite
def experts_cases(draw, device):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    # The fast kernels take only aligned weights, which chance alone would rarely give.
    awkward = draw(st.booleans())
    sizes = SIZES if awkward else st.sampled_from([192, 64, 128, 256])
    experts, hidden, tokens, dtype = draw(st.tuples(st.integers(1, 9), sizes, TOKENS, DTYPES))
    format = draw(st.sampled_from(FORMATS) | st.none())
    gated, bias, mapped, on_input = (draw(st.booleans()) for _ in range(4))
    weights = random_weights(
        experts,
        hidden,
        draw(sizes),
        format=format,
        dtype=dtype,
        gated=gated,
        bias=bias,
        device=device,
    )
    arguments = {
        name: draw(strided_weight(weight)) if awkward else weight
        for name, weight in weights.items()
    }
    arguments["activation"] = draw(st.sampled_from(CURVES + CLAMPS if gated else CURVES))
    arguments["weight_on_input"] = on_input
    routed, live = experts + 2 * mapped, 0
    if mapped:
        expert_map = (torch.randperm(routed) - 2).clamp(min=-1)
        arguments["expert_map"], live = expert_map.to(device), int(expert_map.argmax())
    top_k, holes = draw(st.integers(1, routed)), draw(st.sampled_from([0, 0.3, 0.9]))
    shares = torch.zeros(tokens, top_k, device=device)
    ids = shares.to(draw(st.sampled_from([torch.int32, torch.int64])))
    x = draw(strided(torch.zeros(tokens, hidden, dtype=dtype, device=device)))
    summary = f"{format} {dtype} {list(weights['up'].shape)}, {tokens} x {top_k}, {list(arguments)}"
    routing = Routing(draw(strided(ids)), draw(strided(shares)))
    return ExpertsCase(summary, arguments, x, routing, routed, live, holes)


@st.composite
def router_cases(draw, device):
    """`Router`'s arguments, and room for logits."""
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
    logits = torch.zeros(draw(TOKENS), count * size, dtype=draw(DTYPES), device=device)
    return arguments, draw(strided(logits))
