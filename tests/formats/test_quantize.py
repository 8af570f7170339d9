import pytest
import torch

from moekit import Format, MoEError, QuantizedRows, quantize, quantize_rows
from moekit.formats.scales import pack_ue8m0
from moekit.options import ROW_FORMATS
from tests.support import WEIGHT_FORMATS, random_weight, relative_error

# Rounding Gaussian values to nearest: the error lies in these ranges, and truncating doubles it.
ERRORS = {
    "e4m3": (0.02, 0.03),
    "e2m1": (0.08, 0.125),
    "int8": (0.005, 0.008),
    "int4": (0.07, 0.125),
}


@pytest.mark.parametrize("shape", [(2, 256, 256), (3, 130, 161), (129, 200)], ids=str)
@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_weights_round_to_nearest(format, shape):
    weight = torch.randn(shape)
    quantized = quantize(weight, format)
    least, most = ERRORS[quantized.format.element]
    assert quantized.shape == shape
    assert least < relative_error(quantized.dequantize(), weight) < most


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_rows_round_to_nearest(format, device):
    x = torch.randn(64, 201, dtype=torch.bfloat16, device=device)
    rows = quantize_rows(x, format)
    least, most = ERRORS[rows.format.element]
    assert (rows.shape, rows.dtype) == (x.shape, x.dtype)
    assert least < relative_error(rows.dequantize(), x) < most


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_an_outlier_coarsens_only_its_own_expert(format):
    weight = random_weight(2, 40, 160)
    before = quantize(weight, format).dequantize()
    weight[1, 3, 5] = 6144
    after = quantize(weight, format).dequantize()
    assert torch.equal(after[0], before[0])
    assert after[1, 3, 5] == pytest.approx(6144, rel=0.07)


@pytest.mark.parametrize(
    ("format", "nbytes"),
    [
        ("fp8-tensor", 65536 + 4),
        ("fp8-channel", 65536 + 4 * 256),
        ("fp8-block", 65536 + 4 * 4),
        ("mxfp8", 65536 + 2048),
        ("mxfp4", 32768 + 2048),
        ("nvfp4", 32768 + 4096 + 4),
        ("int8", 65536 + 4 * 256),
        (Format("int8", group=32), 65536 + 4 * 2048),
        ("int4", 32768 + 2 * 512),
        (Format("int4", group=32, zero_points=True), 32768 + 3 * 2048),
    ],
    ids=str,
)
def test_nbytes_counts_codes_and_scales(format, nbytes):
    assert quantize(random_weight(1, 256, 256), format).nbytes == nbytes


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_strides_do_not_change_the_codes(format):
    weight = random_weight(2, 131, 70).transpose(1, 2)
    expected = quantize(weight.contiguous(), format).dequantize()
    assert torch.equal(quantize(weight, format).dequantize(), expected)


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_meta_weights_get_the_shapes_of_real_ones(format):
    weight = random_weight(2, 40, 70)
    planned, real = quantize(weight.to("meta"), format), quantize(weight, format)
    assert (planned.scale.shape, planned.nbytes) == (real.scale.shape, real.nbytes)


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_zero_weights_stay_exactly_zero(format):
    assert not quantize(torch.zeros(1, 4, 128), format).dequantize().any()


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("format", ROW_FORMATS)
def test_zero_rows_stay_exactly_zero(format, tokens, device):
    x = torch.zeros(tokens, 128, device=device)
    assert torch.equal(quantize_rows(x, format).dequantize(), x)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("format", ROW_FORMATS)
def test_a_row_that_is_not_finite_stays_so_and_spares_the_others(format, value, device):
    x = torch.randn(3, 160, device=device)
    x[1] = 0
    expected = quantize_rows(x, format).dequantize()
    x[1, 7] = value
    found = quantize_rows(x, format).dequantize()
    assert not found[1, 7].isfinite()
    assert torch.equal(found[::2], expected[::2])


def test_fp8_scales_are_the_maximum_over_448():
    x = torch.cat([torch.full((1, 128), 896.0), torch.full((1, 3), -7.0)], 1)
    rows = quantize_rows(x, "fp8-group128")
    assert rows.scale.tolist() == [[2, 1 / 64]]
    assert rows.data.float().abs().eq(448).all()


@pytest.mark.parametrize(("format", "largest"), [("mxfp8", 448.0), ("mxfp4", 6.0)])
def test_microscaling_rounds_scales_up_so_that_nothing_saturates(format, largest):
    weight = torch.tensor([[largest], [largest * 1.01], [largest / 2]]).repeat(1, 32)
    assert quantize(weight, format).scale.flatten().tolist() == [127, 128, 126]


def test_nvfp4_rounds_elements_against_the_scale_as_stored():
    # 6.36 / 6 is stored as 1, against which 2.55 is nearer to 3; against 1.06, nearer to 2.
    x = torch.tensor([[6.36, 2.55] * 8])
    assert quantize_rows(x, "nvfp4", scale=1.0).dequantize()[0, :2].tolist() == [6, 3]


def test_a_static_scale_is_used_and_saturates():
    rows = quantize_rows(torch.tensor([[1.0, -1e4]]), "fp8-tensor", scale=0.5)
    assert rows.dequantize().tolist() == [[1, -224]]


def test_rows_take_column_major_scales_packed_four_to_a_word():
    rows = quantize_rows(torch.randn(5, 160), "mxfp8")
    words = pack_ue8m0(rows.scale).T.contiguous().T
    for format in ("mxfp8", "fp8-group32"):
        packed = QuantizedRows(format, rows.data, words, dtype=torch.bfloat16)
        assert torch.equal(packed.dequantize(), rows.dequantize())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(4), "int8"), r"weight has shape \[4\]"),
        (lambda: quantize(torch.ones(2, 2).int(), "int8"), "weight has dtype int32"),
        (lambda: quantize(torch.ones(2, 2), "nvpf4"), "did you mean 'nvfp4'"),
        (lambda: quantize(torch.tensor([[[1]], [[torch.inf]]]), "int8"), "expert 1 holds NaN"),
        (lambda: quantize_rows(torch.ones(1, 2, 2), "mxfp8"), r"x has shape \[1, 2, 2\]"),
        (lambda: quantize_rows(torch.ones(2, 2), "fp8-block"), "is for weights"),
        (lambda: quantize_rows(torch.ones(2, 2), Format("int8", group=32)), "is for weights"),
        (lambda: quantize_rows(torch.ones(2, 2), "mxfp8", scale=1.0), "no static scale"),
        (lambda: quantize_rows(torch.ones(2, 2), "fp8-tensor", scale=0.0), "scale is 0"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(MoEError, match=message):
        call()
