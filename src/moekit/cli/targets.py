"""What `bench` and `tune` measure: a layer's shape and format, and token counts."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import torch
import typer

from moekit.checkpoints.config import JsonConfig
from moekit.cli import common
from moekit.errors import MoEError
from moekit.experts import description_of
from moekit.formats.weights import format_of
from moekit.linear import Fp32Logits
from moekit.measuring.workloads import PLAIN, SHAPES, Shape, Workload
from moekit.options import Options

_MOST_TOKENS = 1 << 20

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="A checkpoint folder, a hub id, EXPERTSxTOP_KxHIDDENxINTERMEDIATE, or one of "
        f"{', '.join(SHAPES)}.",
    ),
]
FormatOption = Annotated[
    str | None,
    typer.Option(
        help=f"Of the weights: {', '.join(PLAIN)}, {common.FORMATS}.",
        show_default="the checkpoint's, or bf16",
    ),
]
TokensOption = Annotated[str, typer.Option(help="Token counts, with commas between them.")]


def token_counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 0 < int(part) <= _MOST_TOKENS for part in parts):
        raise MoEError(
            f"--tokens is {text!r}; expected counts from 1 to {_MOST_TOKENS}, as in 1,32"
        )
    return sorted({int(part) for part in parts})


def workload_of(target: str, format: str | None) -> Workload:
    """Of a checkpoint, only the config and the tensor headers are read."""
    if target in SHAPES:
        return Workload.named(SHAPES[target], format or "bf16")
    if sizes := re.fullmatch(r"(\d+)x(\d+)x(\d+)x(\d+)", target):
        experts, top_k, hidden, intermediate = map(int, sizes.groups())
        if not (0 < top_k <= experts and hidden and intermediate):
            raise MoEError(f"TARGET is {target}; expected positive sizes, and TOP_K <= EXPERTS")
        named = {"num_experts": experts, "hidden_size": hidden, "intermediate_size": intermediate}
        JsonConfig("TARGET", named).require_sane_sizes()
        return Workload.named(Shape(experts, top_k, hidden, intermediate), format or "bf16")
    if "/" not in target and not Path(target).exists():
        raise MoEError(
            f"TARGET is {target!r}; expected a folder, a hub id, sizes such as 64x8x2048x1024, "
            f"or one of {', '.join(SHAPES)}"
        )
    found = _published(target)
    return found if format is None else Workload.named(found.shape, format)


def _published(source: str) -> Workload:
    """The last MoE layer, since first layers can be hashed or left unquantized."""
    model = common.open_model(source, headers_only=True)
    request = common.make_request(model, "cpu", None, None, Options())
    request = dataclasses.replace(request, device=torch.device("meta"))
    layer = model.layer(model.architecture.moe_layers[-1], request)
    experts, rule = description_of(layer.experts), model.architecture.rule
    shape = Shape(
        *(experts.local_experts, layer.router.top_k),
        *(experts.hidden_size, experts.intermediate_size),
        activation=experts.activation,
        gated=experts.gate is not None,
        groups=rule.get("groups"),
        bias=experts.down_bias is not None,
        shared=model.architecture.shared_size if layer.shared is not None else 0,
        shared_gate=layer.shared_gate is not None,
        fp32_router=isinstance(layer.to_logits, Fp32Logits),
    )
    return Workload(shape, format_of(experts.up), request.dtype, str(experts.options.input_format))
