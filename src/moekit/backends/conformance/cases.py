"""The table of cases: a check, and the layers that it may run on."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moekit.activation import Activation
from moekit.backends.conformance import checks
from moekit.backends.conformance.trial import Layer, Trial
from moekit.errors import FLOAT_DTYPES, dtype_name
from moekit.formats.format import WEIGHT_FORMATS, Format
from moekit.options import ROW_FORMATS


class Case:
    """`fixed` holds fields of `Layer`. A format that it leaves open is any that a backend takes."""

    def __init__(self, check: Callable[[Trial], str | None], **fixed: Any) -> None:
        self.check, self.fixed = check, fixed

    def layers(self) -> Iterator[Layer]:
        """Those with the tightest bound come first."""
        formats = itertools.product(("none", *ROW_FORMATS, "auto"), (None, *WEIGHT_FORMATS))
        fields: list[dict[str, Any]]
        fields = [{"input_format": rows, "format": weights} for rows, weights in formats]
        if "format" not in self.fixed:
            fields += [{"dtype": dtype} for dtype in (torch.float16, torch.float32)]
        # Last, for kernels that quantize in an epilogue, and so need the scale beforehand.
        fields += [
            {"input_format": name, "format": name, "static_scales": True}
            for name in ("fp8-tensor", "nvfp4")
        ]
        yield from dict.fromkeys(Layer(**(open_fields | self.fixed)) for open_fields in fields)


_WEIGHTS = {
    **{name: Format(name) for name in WEIGHT_FORMATS},
    "fp8-block-ue8m0": Format("fp8-block", scale_type="ue8m0"),
    "fp8-block-64": Format("fp8-block", group=64),
    "int4-zero-points": Format("int4", group=32, zero_points=True),
    "int8-group-32": Format("int8", group=32),
}
_GATED = {
    **{kind: Activation(kind) for kind in ("gelu", "gelu-tanh", "relu2")},
    "silu-limit": Activation("silu", limit=2),
    "swiglu-oai": Activation("swiglu-oai", limit=5, alpha=0.7, beta=2),
    "swiglu-step": Activation("swiglu-step", limit=1),
    "situ": Activation("situ", limit=5, beta=2),
}

CASES = {
    **{
        f"format/{dtype_name(dtype)}": Case(checks.every_size, format=None, dtype=dtype)
        for dtype in FLOAT_DTYPES
    },
    **{f"format/{name}": Case(checks.every_size, format=one) for name, one in _WEIGHTS.items()},
    **{
        f"activation/{name}": Case(checks.past_the_clamps, activation=activation)
        for name, activation in _GATED.items()
    },
    **{
        f"activation/{kind}-no-gate": Case(
            checks.one_size, activation=Activation(kind), gated=False
        )
        for kind in ("silu", "relu2")
    },
    "layer/biases": Case(checks.holes, bias=True),
    "layer/expert-map": Case(checks.holes, expert_map=(-1, 2, 0, -1, 3, 1)),
    "layer/weight-on-input": Case(checks.holes, weight_on_input=True),
    "layer/odd-sizes": Case(checks.every_size, hidden=33, intermediate=17),
    "layer/halves": Case(checks.every_size, storage="halves"),
    "layer/interleaved": Case(checks.one_size, storage="interleaved", format=None),
    "layer/transposed": Case(checks.one_size, storage="transposed", format=None),
    "layer/rewritten-weights": Case(checks.rewritten_weights),
    "routing/holes": Case(checks.holes),
    "routing/one-expert": Case(checks.one_expert),
    "routing/int64-and-strides": Case(checks.wide_ids_and_strided_inputs),
    "routing/grouped-rows": Case(checks.grouped_rows),
    "routing/from-logits": Case(checks.from_logits),
    **{f"rounding/{name}": Case(checks.one_size, input_format=name) for name in ROW_FORMATS},
    **{
        f"rounding/{weights}-by-{rows}": Case(checks.every_size, format=weights, input_format=rows)
        for weights, rows in (("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"))
    },
    "rounding/static-scales": Case(checks.one_size, input_format="fp8-tensor", static_scales=True),
    "rounding/auto": Case(checks.every_size, input_format="auto", format="fp8-block"),
    "rounding/zero-rows": Case(checks.zero_rows, input_format="fp8-group128"),
    **{
        f"rows/{name}": Case(functools.partial(checks.quantized_rows, format=name))
        for name in ROW_FORMATS
    },
    "serving/repeats": Case(checks.repeats),
    "serving/batch-invariance": Case(checks.batch_invariance, batch_invariant=True),
    "serving/graph-replay": Case(checks.graph_replay),
    "serving/workspace": Case(checks.workspace),
}
