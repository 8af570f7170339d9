"""One projection at a time, through a layer whose other projections pass values on unchanged."""

import pytest
import torch

import moekit
from moekit import Format, QuantizedWeight, Routing
from moekit.formats.elements import E4M3, pack_nibbles
from moekit.formats.groups import count_groups
from tests.backends.gpu import DEVICE, MARKS, config_for
from tests.kernels.support import run_with, tokens_of
from tests.support import build, random_routing, random_weight, relative_error

pytestmark = MARKS

# With this bias and no weights, the gate multiplies by exactly this, since its sigmoid is one.
OPEN = 32
EXPERTS, SIDE = 32, 256
# For each element type: how many codes it has, and those of zero and one.
CODES = {"e4m3": (256, 0, 0x38), "int8": (256, 0, 1), "e2m1": (16, 0, 2), "int4": (16, 8, 9)}
PACKED = ["fp8-channel", "mxfp8", "mxfp4", "nvfp4"]
INT4 = Format("int4", group=32, zero_points=True)


def open_gate(experts, side):
    return torch.full((experts, side), OPEN, dtype=torch.bfloat16, device=DEVICE)


def every_scale(format):
    """Each finite value of an 8-bit or 16-bit scale, or each exponent of an fp32 one; and one."""
    if format.scale_type == "ue8m0":
        return torch.arange(255).byte(), 127
    if format.scale_type == "e4m3":
        values = torch.arange(256).byte()
        return values[values % 128 != 127], 0x38
    if format.element == "int4":
        values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
        return values[values.isfinite()], 1
    return (torch.arange(1, 255).int() << 23).view(torch.float32), 1


def weight_of(format, codes, scale, zero_point):
    data = codes.byte().expand(EXPERTS, SIDE, SIDE).contiguous()
    if format.element in ("e2m1", "int4"):
        data = pack_nibbles(data)
    else:
        data = data.view(E4M3 if format.element == "e4m3" else torch.int8)
    return QuantizedWeight(
        format,
        data,
        scale,
        global_scale=torch.ones(EXPERTS, device=DEVICE) if format.name == "nvfp4" else None,
        zero_point=zero_point.byte() if format.zero_points else None,
    )


def swept_weights(format):
    """`down` pairs every code with every scale."""
    count, zero, one = CODES[format.element]
    scales, unit = every_scale(format)
    groups = (EXPERTS, *count_groups(format.group, SIDE, SIDE))
    index = torch.arange(torch.Size(groups).numel(), device=DEVICE).view(groups)
    assert index.numel() >= len(scales) * max(1, count // (format.group[1] or SIDE))
    scale, zero_point = scales.to(DEVICE)[index % len(scales)], index % 17
    codes = torch.arange(SIDE, device=DEVICE) % count
    # A NaN code is refused, and a value past bf16's range would spoil its whole row.
    sound = weight_of(format, codes, scale, zero_point).dequantize().bfloat16().isfinite()
    neutral = zero_point.clamp(max=15).repeat_interleave(32, 2) if format.zero_points else zero
    down = weight_of(format, torch.where(sound, codes, neutral), scale, zero_point)

    diagonal = torch.eye(SIDE, dtype=torch.bool, device=DEVICE)
    gate, up = (
        weight_of(
            format,
            torch.where(diagonal, code, zero),
            torch.full_like(scale, unit),
            torch.full_like(index, zero),
        )
        for code in (zero, one)
    )
    return {"gate": gate, "up": up, "down": down, "gate_bias": open_gate(EXPERTS, SIDE)}


@pytest.mark.parametrize(
    ("kernel", "format"),
    [
        *((kernel, Format("int8")) for kernel in ("portable", "portable_gemv")),
        *(
            (kernel, format)
            # "persistent" decodes nothing
            for kernel in ("portable", "portable_gemv", "gemv", "weight_only")
            for format in (*map(Format, PACKED), INT4)
        ),
        *(("w4a8", format) for format in (Format("mxfp4"), Format("int4", group=32), INT4)),
    ],
    ids=str,
)
def test_a_decoder_is_exact_for_every_code_and_finite_scale(kernel, format):
    weights = swept_weights(format)
    # With these scales, every activation's code is zero or one.
    in_fp8 = {"input_format": "fp8-tensor", "input_scale": 1 / OPEN, "down_input_scale": 1.0}
    experts = build("triton", weights, **in_fp8 if kernel == "w4a8" else {})
    # Each token reads one column of one expert's `down`.
    x = (torch.eye(SIDE, device=DEVICE) / OPEN).bfloat16().repeat(EXPERTS, 1)
    ids = torch.arange(EXPERTS, device=DEVICE).int().repeat_interleave(SIDE)[:, None]
    routing = Routing(ids, torch.ones_like(ids, dtype=torch.float32))
    found = run_with(config_for(kernel, experts, 1), experts, x, routing)
    found, expected = found.view(EXPERTS, SIDE, SIDE).mT, weights["down"].dequantize().bfloat16()
    assert expected.isfinite().all() and expected.count_nonzero() > expected.numel() / 2
    wrong = found != expected
    assert not wrong.any(), f"{wrong.sum()} values: {found[wrong][:8]} for {expected[wrong][:8]}"


@pytest.mark.parametrize(
    ("format", "rows"),
    [
        *(("fp8-block", "fp8-group128"), ("fp8-tensor", "fp8-tensor")),
        *(("fp8-channel", "fp8-token"), ("int8", "int8-token")),
        *(("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"), ("nvfp4", "nvfp4")),
    ],
)
def test_each_gemm_on_quantized_operands(format, rows):
    """Deep enough that sums kept in the tensor cores' narrow FP8 accumulators would show."""
    side, tokens = 2048, 400
    identity = torch.eye(side, device=DEVICE).bfloat16().repeat(2, 1, 1)
    nothing, identity = (moekit.quantize(values, format) for values in (0 * identity, identity))
    weight = random_weight(2, side, side, format, device=DEVICE)
    fixed = {"gate": nothing, "gate_bias": open_gate(2, side)}
    static = {"input_scale": 2**-4, "down_input_scale": 2.0} if rows == "fp8-tensor" else {}
    x, routing = tokens_of(tokens, side, DEVICE), random_routing(tokens, 2, 1, device=DEVICE)

    def outputs(**projections):
        found, exact = (
            build(name, fixed | projections, input_format=rows, **static)
            for name in ("triton", "reference")
        )
        return found(x, routing), exact(x.float(), routing)

    assert relative_error(*outputs(up=identity, down=weight)) < 1e-2

    # The first GEMM's output is rounded again, which adds its own, independent error.
    quantized = moekit.quantize_rows(x.float(), rows, scale=static.get("input_scale"))
    unrounded = build("reference", fixed | {"up": weight, "down": identity})(quantized, routing)
    ours, rounding = (relative_error(one, unrounded) for one in outputs(up=weight, down=identity))
    assert ours**2 - rounding**2 < 1e-2**2
