"""Each element type against its definition, written out."""

import pytest
import torch

from moekit.formats.elements import E4M3, decode_e2m1, decode_e4m3, encode_e2m1, encode_e4m3

E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def e4m3_value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return -size if code >> 7 else size


def test_every_finite_e4m3_code_decodes_and_encodes_back(device):
    codes = [code for code in range(256) if code & 0x7F != 0x7F]
    values = decode_e4m3(torch.tensor(codes, dtype=torch.uint8, device=device).view(E4M3))
    assert values.tolist() == [e4m3_value(code) for code in codes]
    assert encode_e4m3(values).view(torch.uint8).tolist() == codes


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_the_e4m3_nan_codes_decode_to_nan(code):
    one, other = decode_e4m3(torch.tensor([0x38, code], dtype=torch.uint8).view(E4M3))
    assert one == 1 and other.isnan()


def test_e4m3_saturates_finite_values_and_keeps_the_others_visible(device):
    values = torch.tensor([449, 465, -1e30, torch.inf, -torch.inf, torch.nan], device=device)
    found = encode_e4m3(values).float()
    assert found[:3].tolist() == [448, 448, -448]
    assert found[3:].isnan().all()


def test_every_e2m1_byte_decodes_low_nibble_first_and_encodes_back(device):
    data = torch.arange(256, dtype=torch.uint8, device=device)
    values = decode_e2m1(data, 512)
    assert values.view(256, 2).tolist() == [
        [E2M1_VALUES[byte & 15], E2M1_VALUES[byte >> 4]] for byte in range(256)
    ]
    assert torch.equal(encode_e2m1(values), data)


@pytest.mark.parametrize("sign", [1, -1])
def test_e2m1_rounds_to_nearest_with_ties_to_the_even_code(sign):
    def rounded(values):
        return (sign * decode_e2m1(encode_e2m1(sign * values), len(values))).tolist()

    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert rounded(ties) == [0, 1, 1, 2, 2, 4, 4]
    assert rounded(ties.nextafter(ties - 1)) == E2M1_VALUES[:7]
    assert rounded(ties.nextafter(ties + 1)) == E2M1_VALUES[1:8]
    assert rounded(torch.tensor([7, 1e30])) == [6, 6]
