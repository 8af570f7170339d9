"""Formats, and weights made from tensors that were packed elsewhere."""

import pytest
import torch

from moekit import Format, MoEError, QuantizedRows, QuantizedWeight
from moekit.formats.weights import check_values
from tests.support import WEIGHT_FORMATS, random_weight

E4M3 = torch.float8_e4m3fn
FP8 = torch.ones(2, 4, 64).to(E4M3)
NIBBLES = torch.full((2, 4, 32), 0x22, dtype=torch.uint8)


def test_formats_are_equal_when_their_tensors_are_interchangeable():
    assert Format("fp8-token") == Format("fp8-channel")
    assert Format("int4", group=128) == Format("int4") != Format("int4", group=32)
    # The same values, but one holds its scales as bytes and the other as fp32.
    assert Format("mxfp8") != Format("fp8-group32", scale_type="ue8m0")


def test_a_format_prints_its_variations():
    format = Format("int4", group=32, zero_points=True)
    assert repr(format) == "Format('int4', group=32, zero_points=True)"
    assert str(format) == "int4 (group=32, zero_points=True)"


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_packed_tensors_are_borrowed(format):
    source = random_weight(2, 130, 160, format)
    extras = {"global_scale": source.global_scale, "zero_point": source.zero_point}
    weight = QuantizedWeight(format, source.data, source.scale, **extras)
    assert weight.data.data_ptr() == source.data.data_ptr()
    assert weight.scale.data_ptr() == source.scale.data_ptr()
    assert torch.equal(weight.dequantize(), source.dequantize())


@pytest.mark.parametrize("format", ["mxfp8", "fp8-group32"])
def test_e8m0_scales_are_reinterpreted_not_converted(format):
    scale = torch.full((2, 4, 2), 0.25).to(torch.float8_e8m0fnu)
    assert QuantizedWeight(format, FP8, scale).dequantize().eq(0.25).all()


def test_scales_may_leave_out_trailing_ones():
    per_expert = QuantizedWeight("fp8-tensor", FP8, torch.tensor([2.0, 3.0]))
    assert per_expert.dequantize()[:, 0, 0].tolist() == [2, 3]
    per_row = QuantizedWeight("fp8-channel", FP8, torch.arange(8.0).view(2, 4))
    assert per_row.dequantize()[1, :, 0].tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4_by_name_reads_its_group_from_the_scales(group):
    source = random_weight(1, 8, 256, Format("int4", group=group, zero_points=True))
    words = source.data.view(torch.int32)
    weight = QuantizedWeight("int4", words, source.scale, zero_point=source.zero_point)
    assert weight.format == source.format
    assert torch.equal(weight.dequantize(), source.dequantize())


def packed(format, data, scale, **extras):
    return lambda: check_values("up", QuantizedWeight(format, data, scale, **extras))


def full(value, *shape, dtype=torch.uint8):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Format("fp8"), "format is 'fp8'"),
        (lambda: Format("nvfp4", group=32), "only int4, int8 and fp8-block"),
        (lambda: Format("int4", group=48), "group=48"),
        (lambda: Format("int8", scale_type="ue8m0"), "scale_type of int8"),
        (lambda: Format("int8", zero_points=True), "has no zero points"),
        (packed("fp8-tensor", FP8.float(), torch.ones(2)), "data has dtype float32"),
        (packed("fp8-tensor", FP8[0, 0], torch.ones(2)), "expected a matrix"),
        (packed("fp8-tensor", FP8, None), "scale is a NoneType"),
        (packed("fp8-tensor", FP8, torch.ones(2, device="meta")), "scale is on meta"),
        (packed("fp8-tensor", FP8, torch.ones(2), global_scale=1.0), "has no global_scale"),
        (packed("fp8-channel", FP8, torch.ones(4, 2)), r"\[4, 2\]; expected \[2, 4, 1\]"),
        (packed("fp8-tensor", full(0x7F, 1, 4, 4), torch.ones(1)), "expert 0: its data holds NaN"),
        (packed("mxfp8", full(0xFF, 1, 1, 32), full(127, 1, 1, 1)), "its data holds NaN"),
        (packed("mxfp4", NIBBLES, torch.ones(2, 4, 2)), "scale has dtype float32"),
        (packed("mxfp4", NIBBLES, full(255, 2, 4, 2)), "byte 255"),
        (packed("mxfp4", NIBBLES, full(0, 2, 4, 2)), "erases non-zero codes"),
        (packed("mxfp4", NIBBLES, full(127, 2, 4, 2), columns=62), "not 62 columns"),
        (packed("nvfp4", NIBBLES, FP8[..., :4]), "needs a global_scale"),
        (packed("nvfp4", NIBBLES, FP8[..., :4], global_scale=0.0), "global_scale is 0"),
        (packed("nvfp4", NIBBLES, full(0x7F, 2, 4, 4), global_scale=1.0), "scale holds nan"),
        (packed("int8", FP8.char(), torch.ones(2, 4), zero_point=full(0, 2, 4)), "no zero points"),
        (packed(Format("int4", zero_points=True), NIBBLES, torch.ones(2, 4)), "needs a zero_point"),
        (packed("int4", NIBBLES, torch.ones(2, 4), zero_point=full(17, 2, 4)), "holds 17"),
        (packed("int4", NIBBLES, torch.ones(2, 4), zero_point=full(8, 2, 4).int()), "eight to a"),
        (lambda: QuantizedRows("fp8-token", FP8, torch.ones(2), dtype=torch.half), "tokens, hid"),
        (lambda: QuantizedRows("fp8-token", FP8[0], torch.ones(4), dtype=E4M3), "dtype is"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(MoEError, match=message):
        call()
