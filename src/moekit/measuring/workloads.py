"""Layer shapes, and seeded random layers and batches for them."""

from dataclasses import dataclass
from typing import Any

import torch

from moekit.activation import Activation
from moekit.errors import MoEError, dtype_name
from moekit.experts import Experts, held_description
from moekit.formats.codec import Parts
from moekit.formats.format import WEIGHT_FORMATS, Format
from moekit.formats.tensors import codec_of, present, quantize, weight_from_parts
from moekit.formats.weights import Weight
from moekit.layer import MoE
from moekit.linear import Linear
from moekit.options import Options
from moekit.router import Router
from moekit.shared import SharedExpert

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The spread of per-expert logit offsets that gives the busiest of 32 experts twice the mean load.
REAL_SKEW = 0.3
_PIECE = 1 << 26  # weights made at a time
_PAST_THE_CACHE = 1 << 27  # bytes

Batch = tuple[torch.Tensor, torch.Tensor]  # hidden states and fp32 logits


@dataclass(frozen=True)
class Shape:
    """One GPU's share of one layer's routed experts."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str | Activation = "silu"
    gated: bool = True
    groups: tuple[int, int] | None = None  # with these, the choice is biased; else it is softmax
    scoring: str = "sigmoid"  # of a biased choice
    bias: bool = False
    # The rest of the block, which only `random_blocks` builds.
    shared: int = 0  # the shared expert's intermediate size
    shared_gate: bool = False
    fp32_router: bool = False


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-next-tp2": Shape(512, 10, 2048, 256, shared=256, shared_gate=True),
    "qwen3-next-tp4": Shape(512, 10, 2048, 128, shared=128, shared_gate=True),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256, groups=(8, 4), shared=256, fp32_router=True),
    "deepseek-v3-ep8": Shape(32, 8, 7168, 2048),  # as many routes as one of 8 ranks gets
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "nemotron-3-nano": Shape(128, 6, 2688, 1856, "relu2", gated=False, groups=(1, 1)),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880, "swiglu-oai", bias=True),
    "qwen3.5-35b": Shape(256, 8, 2048, 512, shared=512, shared_gate=True),
    "olmoe": Shape(64, 8, 2048, 1024),
    "glm-4.5-air": Shape(128, 8, 4096, 1408, groups=(1, 1)),
    "llama-4-scout": Shape(16, 1, 5120, 8192),
    "granite-1b": Shape(32, 8, 1024, 512),
    "nemotron-3-super-tp2": Shape(512, 22, 1024, 1344, "relu2", gated=False, groups=(1, 1)),
}
STANDARD = (
    *(
        (shape, "bf16")
        for shape in ("qwen3-30b", "qwen3-next-tp2", "mixtral-8x7b", "nemotron-3-nano")
    ),
    *(
        (shape, "fp8-block")
        for shape in ("qwen3-30b", "qwen3-next-tp4", "deepseek-v3-tp8", "deepseek-v3-ep8")
    ),
    *((shape, "fp8-tensor") for shape in ("mixtral-8x7b", "nemotron-3-nano")),
    ("qwen3-30b", "mxfp8"),
    *((shape, "nvfp4") for shape in ("nemotron-3-nano", "deepseek-v3-tp8")),
    ("gpt-oss-120b", "mxfp4"),
    ("qwen3-30b", "int4"),
)


@dataclass(frozen=True)
class Workload:
    shape: Shape
    format: Format | None  # of the weights; None leaves them in `dtype`
    dtype: torch.dtype = torch.bfloat16
    input_format: str = "auto"

    def __str__(self) -> str:
        shape = self.shape
        sizes = f"{shape.experts} experts, top-{shape.top_k}, {shape.hidden} x {shape.intermediate}"
        return f"{sizes}, {self.format or dtype_name(self.dtype)}"

    @classmethod
    def named(cls, shape: Shape, format: str, input_format: str = "auto") -> "Workload":
        if format in PLAIN:
            return cls(shape, None, PLAIN[format], input_format)
        if format not in WEIGHT_FORMATS:
            raise MoEError(
                f"format is {format!r}; expected one of {', '.join((*PLAIN, *WEIGHT_FORMATS))}"
            )
        return cls(shape, Format(format), torch.bfloat16, input_format)


def random_layer(workload: Workload, device: torch.device, options: Options | None = None) -> MoE:
    """Outputs are near unit size. Scales vary, so that a kernel which misreads one is wrong."""
    shape, arguments = workload.shape, dict[str, Any]()
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    for name in ("gate", "up", "down") if shape.gated else ("up", "down"):
        size = (
            (shape.hidden, shape.intermediate)
            if name == "down"
            else (shape.intermediate, shape.hidden)
        )
        arguments[name] = _random_weight(workload, size, device, generator)
        if shape.bias:
            bias = torch.randn(shape.experts, size[0], device=device, generator=generator)
            arguments[f"{name}_bias"] = (bias / 8).to(workload.dtype)
    if workload.format == Format("fp8-tensor") and workload.input_format in ("auto", "fp8-tensor"):
        # Such checkpoints come with static scales for their activations.
        arguments |= {"input_scale": 0.05, "down_input_scale": 0.25}
    options = options or Options(input_format=workload.input_format)
    experts = Experts(**arguments, activation=shape.activation, options=options)
    if shape.groups is None:
        return MoE(Router(shape.experts, shape.top_k), experts)
    bias = torch.zeros(shape.experts, device=device)
    router = Router(
        shape.experts, shape.top_k, scoring=shape.scoring, groups=shape.groups, selection_bias=bias
    )
    return MoE(router, experts)


def random_blocks(workload: Workload, layer: MoE, most: int) -> list[MoE]:
    """`layer` with a router projection and a plain shared expert: up to `most` different ones.

    In a model, other layers' weights pass through the cache between two calls of a block. Here
    other blocks' do.
    """
    shape, device = workload.shape, held_description(layer.experts).device
    generator = torch.Generator(device).manual_seed(1)

    def linear(rows: int, columns: int, dtype: torch.dtype = workload.dtype) -> Linear:
        weight = torch.randn(rows, columns, device=device, generator=generator) * columns**-0.5
        return Linear("a projection", weight.to(dtype))

    def block() -> MoE:
        shared = None
        if shape.shared:
            gate, up = (linear(shape.shared, shape.hidden) for _ in range(2))
            down = linear(shape.hidden, shape.shared)
            shared = SharedExpert(gate if shape.gated else None, up, down, layer.experts.activation)
        router_dtype = torch.float32 if shape.fp32_router else workload.dtype
        return MoE(
            *(layer.router, layer.experts),
            to_logits=linear(shape.experts, shape.hidden, router_dtype),
            shared=shared,
            shared_gate=linear(1, shape.hidden) if shape.shared_gate else None,
        )

    first = block()
    wanted = -(-_PAST_THE_CACHE // sum(weight.nbytes for weight in first.parameters()))
    return [first, *(block() for _ in range(1, min(most, wanted)))]


def _random_weight(
    workload: Workload,
    size: tuple[int, int],
    device: torch.device,
    generator: torch.Generator | None,
) -> Weight:
    experts, format = workload.shape.experts, workload.format
    if device.type == "meta":
        weight = torch.empty(experts, *size, dtype=workload.dtype, device=device)
        return weight if format is None else quantize(weight, format)

    def piece(count: int) -> torch.Tensor:
        values = torch.randn(count, *size, device=device, generator=generator) * size[1] ** -0.5
        for dimension, run in ((0, 1), (1, 128), (2, 32), (2, 128)):
            length = values.shape[dimension]
            factors = 2 ** (torch.rand(-(-length // run), device=device, generator=generator) - 0.5)
            values.transpose(dimension, 2).mul_(factors.repeat_interleave(run)[:length])
        return values.to(workload.dtype)

    step = max(1, _PIECE // (size[0] * size[1]))
    pieces = (piece(min(step, experts - first)) for first in range(0, experts, step))
    if format is None:
        return torch.cat(list(pieces))
    parts = [present(codec_of(format).quantize(values, None)) for values in pieces]
    stacked = Parts(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    return weight_from_parts(format, stacked, size[1])


def random_batches(
    workload: Workload, tokens: int, device: torch.device, skew: float = 0.0
) -> list[Batch]:
    """Several, so that a call does not find its experts in the cache. See `REAL_SKEW`."""
    shape, generator = workload.shape, torch.Generator(device).manual_seed(tokens)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, device=device, generator=generator)

    def batch() -> Batch:
        x, logits = normal(tokens, shape.hidden).to(workload.dtype), normal(tokens, shape.experts)
        return x, logits + skew * normal(shape.experts) if skew else logits

    return [batch() for _ in range(16 if tokens <= 128 else 4)]
