import itertools

import pytest
import torch

from moekit import MoEError
from moekit.formats import scales

FINITE = torch.arange(255, dtype=torch.uint8)


def test_every_ue8m0_byte_decodes_to_its_power_of_two(device):
    assert scales.decode_ue8m0(FINITE.to(device)).tolist() == [2.0 ** (e - 127) for e in range(255)]
    assert scales.decode_ue8m0(torch.tensor(255, dtype=torch.uint8, device=device)).isnan()


def test_ue8m0_rounds_up():
    exponents = FINITE[2:254]
    powers = scales.decode_ue8m0(exponents)
    assert torch.equal(scales.encode_ue8m0(powers), exponents)
    assert torch.equal(scales.encode_ue8m0(powers.nextafter(powers / 2)), exponents)
    assert torch.equal(scales.encode_ue8m0(powers.nextafter(powers * 2)), exponents + 1)


def test_ue8m0_keeps_finite_scales_finite_and_not_zero():
    values = torch.tensor([0, 1e-45, 3e38, torch.inf, torch.nan])
    assert scales.encode_ue8m0(values).tolist() == [1, 1, 254, 255, 255]


def test_packing_puts_the_first_group_in_the_low_byte():
    exponents = torch.tensor([[1, 2, 3, 0x84, 5]], dtype=torch.uint8)
    assert scales.pack_ue8m0(exponents).tolist() == [[0x84030201 - 2**32, 5]]


@pytest.mark.parametrize("shape", [(7,), (3, 8), (2, 3, 5), (5, 1), (0, 4), (4, 0), (1, 4)])
@pytest.mark.parametrize("column_major", [False, True])
def test_unpacking_inverts_packing(shape, column_major):
    def laid_out(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1) if column_major else tensor

    exponents = torch.randint(256, shape, dtype=torch.uint8)
    words = scales.pack_ue8m0(laid_out(exponents))
    assert torch.equal(scales.unpack_ue8m0(laid_out(words), shape[-1]), exponents)


def test_swizzle_moves_each_scale_to_its_place_and_pads_with_zeros():
    rows, columns, padded_columns = 130, 6, 8
    scale = torch.arange(1, rows * columns + 1).view(rows, columns)
    expected = [0] * (256 * padded_columns)
    for row, column in itertools.product(range(rows), range(columns)):
        tile = row // 128 * (padded_columns // 4) + column // 4
        place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
        expected[place] = row * columns + column + 1
    assert scales.swizzle(scale).flatten().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (3, 200, 9), (0, 4)])
def test_unswizzle_inverts_swizzle(shape, dtype):
    scale = torch.randint(1, 127, shape, dtype=torch.uint8)
    swizzled = scales.swizzle(scale.view(dtype))
    assert swizzled.dtype == dtype
    assert swizzled.view(torch.uint8).count_nonzero() == scale.numel()
    assert torch.equal(scales.unswizzle(swizzled, *shape[-2:]).view(torch.uint8), scale)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scales.encode_ue8m0(FINITE), "scale has dtype uint8"),
        (lambda: scales.decode_ue8m0(torch.ones(2)), "exponents has dtype float32"),
        (lambda: scales.pack_ue8m0(FINITE[0]), r"exponents has shape \[\]"),
        (lambda: scales.unpack_ue8m0(torch.ones(2, 2).int(), 9), r"words has shape \[2, 2\]"),
        (lambda: scales.unpack_ue8m0(torch.ones(()).int(), 4), r"words has shape \[\]"),
        (lambda: scales.unpack_ue8m0(torch.ones(2, 0).int(), -1), "count is -1"),
        (lambda: scales.swizzle(FINITE), r"scale has shape \[255\]"),
        (lambda: scales.unswizzle(torch.ones(128, 4), 129, 4), "swizzled has shape"),
        (lambda: scales.unswizzle([[1]], 1, 1), "swizzled is a list"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(MoEError, match=message):
        call()
