"""Every kernel builds for the cards that it claims, with no GPU at hand."""

import re

import pytest
import torch
import triton

from moekit import Activation, Format, Router
from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.support import UNBUILDABLE
from moekit.experts import description_of
from moekit.router import scores_of
from moekit.tuning.defaults import first_config, tile_width
from tests.kernels import offline
from tests.kernels.support import config
from tests.support import build, random_weights

ZEROS = Format("int4", group=32, zero_points=True)
GROUPED = {"scoring": "sigmoid", "groups": (4, 2), "selection_bias": torch.zeros(8)}
# Between them, these reach every branch of the portable kernel and the quantizer.
PORTABLE = {
    "bf16": {"tokens": 3000, "bias": True, "activation": "situ"},
    "fp32": {"dtype": torch.float32, "gated": False, "activation": "gelu", "router": GROUPED},
    "fp8 weights": {"format": "fp8-block", "weight_on_input": True},
    "fp8 both": {"format": "fp8-block", "tokens": 300, "input_format": "fp8-group128"},
    "mx in fp16": {"format": "mxfp4", "dtype": torch.float16, "input_format": "mxfp8"},
    "nvfp4": {"format": "nvfp4", "input_format": "nvfp4", "activation": "swiglu-oai"},
    "int8": {"format": "int8", "input_format": "int8-token", "activation": "gelu-tanh"},
    "int8 in groups": {"format": Format("int8", group=32)},
    "int4": {"format": ZEROS, "tokens": 300, "activation": Activation("silu", limit=3.0)},
}
TOKEN = config("token", 1, (2, 2, 1, 4, 4), (8, 1, 2, 4, 2, 2))
STAGED = config("token", 1, (8, 2, 2, 4, 2), (4, 2, 1, 4))
NARROW = config("packed", 8, (64, 128, 3, 4, 1, 2), (128, 128, 2, 4, 4))
BROAD = config("packed", 144, (128, 64, 4, 4, 1, 4), (128, 64, 5, 8, 4))
WIDE = config("wide", 128, (256, 128, 4, 4, 1, 1, 0, 2), (256, 128, 3, 4, 1, 2))
WIDER = config("wide", 192, (256, 128, 3, 4, 1, 1, 0, 2), (256, 128, 3, 4))
STATIC = {"input_format": "fp8-tensor", "input_scale": 0.1, "down_input_scale": 0.1}
UNGATED = {"gated": False, "activation": "relu2", "weight_on_input": True}
HOPPER = {
    "token fp16": (TOKEN, {"dtype": torch.float16, "bias": True, "tokens": 1}),
    "token fp8": (STAGED, {"format": "fp8-block", "tokens": 1, "router": GROUPED}),
    "token mxfp4": (TOKEN, {"format": "mxfp4", **UNGATED}),
    "token nvfp4": (STAGED, {"format": "nvfp4"}),
    "token int4": (TOKEN, {"format": ZEROS}),
    "packed mxfp8": (NARROW, {"format": "mxfp8", "bias": True}),
    "packed fp8": (NARROW, {"format": "fp8-channel", **UNGATED}),
    "packed int4": (NARROW, {"format": ZEROS, "dtype": torch.float16}),
    "packed nvfp4": (BROAD, {"format": "nvfp4", **UNGATED}),
    "packed mxfp4": (NARROW, {"format": "mxfp4"}),
    "packed block": (NARROW, {"format": "fp8-block"}),
    "wide bf16": (WIDE, {"bias": True, "activation": "swiglu-oai"}),
    "wider fp16": (WIDER, {"dtype": torch.float16, "tokens": 600, **UNGATED}),
    "wide block": (WIDE, {"format": "fp8-block", "tokens": 600, "router": GROUPED}),
    "wide channel": (WIDE, {"format": "fp8-channel", **UNGATED}),
    "wide static": (WIDE, {"format": "fp8-tensor", **STATIC}),
    "wider static": (WIDER, {"format": "fp8-tensor", **STATIC}),
}


def kernels_of(architecture, chosen, *, tokens=9, router=None, **arguments):
    parts = {
        name: arguments.pop(name)
        for name in ("format", "dtype", "gated", "bias")
        if name in arguments
    }
    experts = build(
        "triton", random_weights(8, 704, 320, **parts), **{"input_format": "auto"} | arguments
    )
    x = torch.zeros(tokens, 704, dtype=parts.get("dtype", torch.bfloat16))
    scores = scores_of(Router(8, 2, **router or {}), torch.zeros(tokens, 8), None)
    with offline.compiling_for(architecture) as kernels:
        backend = TritonBackend(description_of(experts))
        launches, problem = backend.launches(2), backend.schedule(2, x.dtype).problem
        assert not UNBUILDABLE
        chosen = chosen or first_config(problem, backend.card, "portable", tile_width(tokens / 4))
        assert problem.takes(chosen)
        launches.run(x, scores, chosen, summed=True)
    assert any("gemm" in kernel.name or "token" in kernel.name for kernel in kernels)
    for kernel in kernels:
        assert kernel.metadata.shared <= offline.SHARED_BYTES[architecture], kernel.name
    return kernels


def assert_sound(kernels):
    """Both faults are ones that ptxas has made."""
    for kernel in kernels:
        code = offline.disassemble(kernel)
        assert not offline.count_operand_hazards(code), kernel.name
        assert not offline.count_odd_descriptors(code), kernel.name


@pytest.mark.parametrize("architecture", offline.SHARED_BYTES)
@pytest.mark.parametrize("case", PORTABLE)
def test_portable_kernels_compile(case, architecture):
    kernels = kernels_of(architecture, None, **PORTABLE[case])
    if architecture == 90:
        assert_sound(kernels)


@pytest.mark.parametrize("case", HOPPER)
def test_hopper_kernels_compile_to_sound_machine_code(case):
    chosen, arguments = HOPPER[case]
    assert_sound(kernels_of(90, chosen, **arguments))


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        ("packed block", {"first": "cp.async.cg"}),
        ("wide block", {"first": "cp.async.bulk.tensor", "last": "cp.async.cg"}),
        ("packed nvfp4", {}),
    ],
)
def test_marked_copies_get_their_hints(case, copies):
    chosen, arguments = HOPPER[case]
    up = next(one for one in kernels_of(90, chosen, **arguments) if "gemm" in one.name)
    hinted = r"evict_(first|last).*?(cp\.async\.(?:cg|bulk\.tensor))\S*L2::cache_hint"
    assert dict(re.findall(hinted, up.asm["ptx"])) == copies


def test_a_hosts_compile_hook_does_not_fail_the_launch(monkeypatch):
    seen = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: seen.append(fn.name)
    )
    kernels_of(90, None, activation=Activation("relu2"), gated=False)
    assert "_portable_gemm" in seen


def test_the_hazard_count_sees_a_write_to_a_pending_operand():
    loop = ["HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "MOV R5, R9", "BRA 0x0"]
    assert offline.count_operand_hazards(list(enumerate(loop)))
    loop.insert(1, "WARPGROUP.DEPBAR.LE gsb0, 0x0")
    assert not offline.count_operand_hazards(list(enumerate(loop)))


def test_a_descriptor_in_an_odd_register_is_seen():
    copies = [f"LDGSTS.E.BYPASS.128 [R3+UR0], desc[UR{index}][R4.64]" for index in (1, 14)]
    assert offline.count_odd_descriptors(list(enumerate(copies))) == 1
