import pytest
import torch

import moekit
from moekit import Format
from moekit.backends.elementwise import quantize_on_device
from moekit.kernels.launcher import Launcher
from moekit.kernels.quantize import quantize_rows
from moekit.kernels.shuffle import shuffle_rows
from tests.kernels.support import tokens_of

FORMATS = [
    *(Format(name) for name in ("fp8-tensor", "fp8-token", "fp8-group128", "fp8-group32")),
    *(Format(name) for name in ("mxfp8", "nvfp4", "int8-token")),
    Format("fp8-group128", scale_type="ue8m0"),
]


def assert_same(x, format, static=None):
    found, expected = (
        quantize_rows(Launcher(), x, format, static, x.dtype),
        moekit.quantize_rows(x, format, scale=static),
    )
    finite = x.isfinite().all(1)
    assert torch.equal(
        found.data.view(torch.uint8)[finite], expected.data.view(torch.uint8)[finite]
    )
    rows = finite if format.group[0] else slice(None)
    assert torch.equal(found.scale.float()[rows], expected.scale.float()[rows])
    assert torch.equal(found.dequantize().isfinite().all(1), finite)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("width", "dtype"), [(256, torch.bfloat16), (203, torch.float32)])
def test_codes_and_scales_are_the_references(format, width, dtype, device):
    x = tokens_of(40, width, device, dtype)
    x[1], x[2], x[3] = 0, x[2] * 1e-12, x[3] * 1e4
    x[4, 7], x[5, -1], x[6, 0] = torch.nan, torch.inf, -torch.inf
    assert_same(x, format)


@pytest.mark.parametrize("name", ["fp8-tensor", "nvfp4"])
@pytest.mark.parametrize("scale", [1, 3, 1.9999999])
def test_static_scales_round_and_saturate_like_the_reference(name, scale, device):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    assert_same(every.view(-1, 128), Format(name), torch.full((), float(scale), device=device))


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-group128", "nvfp4"])
def test_outside_backends_quantize_strided_rows_with_the_kernel(name, device, monkeypatch):
    monkeypatch.setattr("moekit.backends.elementwise.has_triton", lambda _: True)
    x = tokens_of(5, 160, device, torch.bfloat16)[:, ::2]
    scale = None if name == "fp8-group128" else torch.full((), 0.01, device=device)
    expected = moekit.quantize_rows(x, name, scale=scale).dequantize()
    assert torch.equal(quantize_on_device(x, Format(name), scale).dequantize(), expected)


@pytest.mark.parametrize(
    ("order", "first_eight"),
    [("consecutive", [0, 1, 2, 3, 16, 17, 18, 19]), ("alternate", [0, 2, 4, 6, 16, 18, 20, 22])],
)
def test_codes_are_shuffled_alike_whether_they_are_made_or_given(order, first_eight, device):
    columns = torch.arange(192, device=device).byte().repeat(3, 1)
    places = shuffle_rows(Launcher(), columns, order)[0].long()
    assert places[:8].tolist() == first_eight and torch.equal(places.sort()[0], columns[0].long())
    x, format = tokens_of(5, 192, device), Format("fp8-group128")
    found = quantize_rows(Launcher(), x, format, None, x.dtype, order)
    expected = moekit.quantize_rows(x, format)
    assert torch.equal(found.data.view(torch.uint8), expected.data.view(torch.uint8)[:, places])
    assert torch.equal(found.scale, expected.scale)
