"""The conformance check passes sound backends, and catches each fault that others have shipped."""

import copy
import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from moekit import Activation, MoEError, Options, Routing
from moekit.backends import check_backend
from moekit.backends.reference import ReferenceBackend
from tests.integrations.installed import ROOT

NEED_CUDA = {"serving/graph-replay", "serving/workspace"}


@pytest.mark.parametrize(
    ("backend", "declined"),
    [("reference", NEED_CUDA), ("cpu", NEED_CUDA)],
    ids=["reference", "cpu"],
)
def test_the_built_in_backends_pass(backend, declined):
    outcomes = check_backend(backend)
    assert {name for name, outcome in outcomes.items() if outcome != "passed"} == declined


def test_the_triton_backend_passes_a_case_in_the_interpreter():
    pytest.importorskip("triton")
    script = (
        "from tests.kernels.interpreter import mend; mend()\n"
        "from moekit.backends import check_backend\n"
        "print(check_backend('triton', only='routing/int64*'))"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert "'passed'" in result.stdout, result.stderr


def misreading(change):
    """A backend that runs another layer than it was given."""

    class Broken(ReferenceBackend):
        def __init__(self, description):
            super().__init__(description)
            self.inner = ReferenceBackend(dataclasses.replace(description, **change(description)))

        def run(self, x, routing):
            return self.inner.run(x, routing)

    return Broken


def wrapping(run):
    """A backend whose `run` is `run(sound, x, routing)`."""

    class Broken(ReferenceBackend):
        def run(self, x, routing):
            return run(super().run, x, routing)

    return Broken


def last_row_skipped(sound, x, routing):
    output = sound(x, routing)
    output[199:] *= 0.9
    return output


def input_overwritten(sound, x, routing):
    return x.copy_(sound(x, routing))


FAULTS = {
    "all zeros": ("format/bfloat16", wrapping(lambda sound, x, routing: 0 * x)),
    "one row of many is off": ("format/bfloat16", wrapping(last_row_skipped)),
    "wrong dtype": ("format/bfloat16", wrapping(lambda sound, *call: sound(*call).float())),
    "a crash": ("format/int4", wrapping(lambda sound, *call: 1 / 0)),
    "gate and up swapped": (
        "format/fp8-block",
        misreading(lambda layer: {"gate": layer.up, "up": layer.gate}),
    ),
    "clamp dropped": (
        "activation/silu-limit",
        misreading(lambda layer: {"activation": Activation("silu")}),
    ),
    "clamp before the curve": (
        "activation/swiglu-step",
        misreading(lambda layer: {"activation": Activation("silu", limit=layer.activation.limit)}),
    ),
    "bias dropped": ("layer/biases", misreading(lambda layer: {"down_bias": None})),
    "map dropped": ("layer/expert-map", misreading(lambda layer: {"expert_map": None})),
    "weights on the output": (
        "layer/weight-on-input",
        misreading(lambda layer: {"weight_on_input": False}),
    ),
    "rounding skipped": ("rounding/fp8-token", misreading(lambda layer: {"options": Options()})),
    "rounding unasked": (
        "format/fp8-block",
        misreading(lambda layer: {"options": Options(input_format="fp8-group128")}),
    ),
    "static scale dropped": (
        "rounding/static-scales",
        misreading(lambda layer: {"down_input_scale": None}),
    ),
    "weights copied": (
        "layer/rewritten-weights",
        misreading(lambda layer: {"down": copy.deepcopy(layer.down)}),
    ),
    "-1 wraps to the last expert": (
        "routing/holes",
        wrapping(
            lambda sound, x, r: sound(
                x.nan_to_num(), Routing(r.ids.where(r.ids >= 0, 3), r.weights.nan_to_num(1))
            )
        ),
    ),
    "holes multiplied by zero": (
        "routing/holes",
        wrapping(lambda sound, x, r: sound(x, r) + 0 * r.weights.sum(1, True).to(x.dtype)),
    ),
    "x overwritten": ("serving/repeats", wrapping(input_overwritten)),
    "noise": (
        "serving/repeats",
        wrapping(lambda sound, x, r: sound(x, r) * (1 + 4e-3 * torch.rand_like(x))),
    ),
    "varies with the batch": (
        "serving/batch-invariance",
        wrapping(lambda sound, x, r: sound(x, r) * (1.003 if len(x) > 1 else 1)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_backend_fails(fault):
    case, backend = FAULTS[fault]
    with pytest.raises(MoEError, match=f"fails 1 of 1 cases:\n  {case}: "):
        check_backend(backend, only=case)


def test_declining_everything_is_not_a_pass():
    class Unwilling(ReferenceBackend):
        @classmethod
        def declines(cls, description, device):
            return "no card"

    with pytest.raises(MoEError, match="ran no case on cpu: declined: no card"):
        check_backend(Unwilling, only="format/int*")


@pytest.mark.parametrize(
    ("backend", "only", "reason"),
    [("cpu", "formats", "only is 'formats'"), ("cuda", "*", "backend is 'cuda'"), (3, "*", "is 3")],
)
def test_bad_arguments_are_refused(backend, only, reason):
    with pytest.raises(MoEError, match=reason):
        check_backend(backend, only=only)
