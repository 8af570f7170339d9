"""The decoders against compressed-tensors', on the same bytes.

It rounds what it decodes to bfloat16 for the MX and FP4 formats; there, so does the comparison.
"""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from moekit import Format, QuantizedWeight
from tests.support import random_weight

E4M3 = torch.float8_e4m3fn
BYTES = torch.arange(256, dtype=torch.uint8)
FINITE_E4M3 = BYTES[BYTES & 0x7F != 0x7F].view(E4M3)

# Its preset, and the compressor that writes it.
SCHEMES = {
    Format("fp8-tensor"): ("FP8", "float-quantized"),
    Format("fp8-channel"): ("FP8_DYNAMIC", "float-quantized"),
    Format("fp8-block"): ("FP8_BLOCK", "float-quantized"),
    Format("mxfp8"): ("MXFP8A16", "mxfp8-quantized"),
    Format("mxfp4"): ("MXFP4A16", "mxfp4-pack-quantized"),
    Format("nvfp4"): ("NVFP4A16", "nvfp4-pack-quantized"),
    Format("int8"): ("W8A8", "int-quantized"),
    Format("int4"): ("W4A16", "pack-quantized"),
    Format("int4", zero_points=True): ("W4A16_ASYM", "pack-quantized"),
    Format("int4", group=32): ("W4A16", "pack-quantized"),
    Format("int4", group=64, zero_points=True): ("W4A16_ASYM", "pack-quantized"),
}


def compressor_and_scheme(format):
    preset, compressor = SCHEMES[format]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if format.name == "int4":
        scheme.weights.group_size = format.group[1]
    return BaseCompressor.get_value_from_registry(compressor), scheme


def write(weight, format):
    compressor, scheme = compressor_and_scheme(format)
    height, width = (size or whole for size, whole in zip(format.group, weight.shape, strict=True))
    groups = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    overall = generate_gparam(weight.min(), weight.max()) if format.name == "nvfp4" else None
    scale, zero_point = calculate_qparams(
        groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, global_scale=overall
    )
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    if overall is not None:
        state["weight_global_scale"] = overall
    return compressor.compress(state, scheme)


def assert_decoders_agree(state, format):
    compressor, scheme = compressor_and_scheme(format)
    expected = compressor.decompress(state, scheme)["weight"]
    overall = state.get("weight_global_scale")
    found = QuantizedWeight(
        format,
        state.get("weight_packed", state.get("weight")),
        state["weight_scale"],
        global_scale=None if overall is None else 1 / overall,
        zero_point=state.get("weight_zero_point"),
    ).dequantize()
    assert found.dtype == torch.float32
    assert expected.count_nonzero() > expected.numel() // 2
    assert torch.equal(found.to(expected.dtype), expected)


def sweep(codes, scales):
    """A row of every code for each scale: the data, and a column of scales."""
    return codes.repeat(len(scales), 1), scales[:, None]


def every_positive_finite(dtype):
    values = torch.arange(1, 2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("format", SCHEMES, ids=str)
def test_what_it_wrote_decodes_to_the_same_values(format, dtype):
    weight = random_weight(1, 256, 384, dtype=dtype)[0]
    assert_decoders_agree(write(weight, format), format)


def test_every_mxfp4_byte_at_every_finite_scale():
    data, scale = sweep(BYTES, BYTES[:255])
    state = {"weight_packed": data, "weight_scale": scale.repeat(1, 16)}
    assert_decoders_agree(state, Format("mxfp4"))


def test_every_mxfp8_code_at_every_finite_scale():
    data, scale = sweep(torch.cat([FINITE_E4M3, FINITE_E4M3[:2]]), BYTES[:255])
    assert_decoders_agree({"weight": data, "weight_scale": scale.repeat(1, 8)}, Format("mxfp8"))


@pytest.mark.parametrize("overall", [1.0, 2.0**-10, 2.0**14])
def test_every_nvfp4_byte_at_every_finite_scale(overall):
    data, scale = sweep(BYTES, FINITE_E4M3)
    state = {
        "weight_packed": data,
        "weight_scale": scale.repeat(1, 32),
        "weight_global_scale": torch.tensor([overall]),
    }
    assert_decoders_agree(state, Format("nvfp4"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("format", "codes"), [("fp8-channel", FINITE_E4M3), ("int8", BYTES.view(torch.int8))]
)
def test_every_8_bit_code_at_every_finite_16_bit_scale(format, codes, dtype):
    # In fp32, where neither side rounds: the products have at most 19 significant bits.
    data, scale = sweep(codes, every_positive_finite(dtype).float())
    assert_decoders_agree({"weight": data, "weight_scale": scale}, Format(format))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_int4_code_at_every_finite_scale(dtype):
    nibbles = torch.arange(32, dtype=torch.uint8) % 16
    words = (nibbles[0::2] | nibbles[1::2] << 4).view(torch.int32)
    data, scale = sweep(words, every_positive_finite(dtype))
    shape = torch.tensor([len(data), 32])
    state = {"weight_packed": data, "weight_scale": scale, "weight_shape": shape}
    assert_decoders_agree(state, Format("int4", group=32))


def test_every_int4_byte_at_every_zero_point():
    # Eight rows share a word, the first in its low nibble: these are zero points 0 to 15.
    zero_point = torch.tensor([[0x76543210], [0xFEDCBA98 - 2**32]], dtype=torch.int32)
    state = {
        "weight_packed": BYTES.view(torch.int32).repeat(16, 1),
        "weight_scale": torch.rand(16, 4) + 0.5,
        "weight_zero_point": zero_point.repeat(1, 4),
        "weight_shape": torch.tensor([16, 512]),
    }
    assert_decoders_agree(state, Format("int4", zero_points=True))
