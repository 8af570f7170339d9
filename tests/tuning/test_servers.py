"""The tuned files of vLLM and SGLang."""

import json

import pytest

from moekit.backends.triton.variants import KERNELS
from moekit.kernels.gemm.tile import Tile
from moekit.tuning import files
from moekit.tuning.records import Gpu, KernelConfig
from tests.tuning.problems import problem

pytestmark = pytest.mark.filterwarnings("error:ignoring the tuned file")
H800 = Gpu("NVIDIA H800", 90, 132, 227 << 10)
NEXT = problem("qwen3-next-tp4", "fp8-block", H800)
SGLANG = "E=512,N=128,device_name=NVIDIA_H800,dtype=fp8_w8a8,block_shape=[128, 128].json"


def entry(tokens, rows, depth, stages=4, warps=4):
    sizes = {"BLOCK_SIZE_M": tokens, "BLOCK_SIZE_N": rows, "BLOCK_SIZE_K": depth}
    return sizes | {"GROUP_SIZE_M": 1, "num_warps": warps, "num_stages": stages}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    "name", [SGLANG.replace(", ", ","), f"triton_3_4_0/{SGLANG}", f"configs/triton_3_4_0/{SGLANG}"]
)
def test_both_spellings_give_tiles_for_the_portable_kernel(user, name):
    content = {
        "triton_version": "3.4.0",
        "1": entry(16, 64, 128),
        "4096": entry(128, 256, 128, 4, 8),
    }
    path = write(user / name, content)
    assert files.find(NEXT, KERNELS) == (
        str(path),
        {
            1: KernelConfig("portable", 16, Tile(32, 128, 4, 4), Tile(64, 128, 4, 4)),
            4096: KernelConfig("portable", 128, Tile(128, 128, 4, 8), Tile(256, 128, 4, 8)),
        },
    )


@pytest.mark.parametrize(
    ("format", "tag"),
    [
        ("bf16", "N=1024,device_name=NVIDIA_H800"),
        ("fp8-tensor", "N=1024,device_name=NVIDIA_H800,dtype=fp8_w8a8"),
        ("fp8-channel", "N=1024,device_name=NVIDIA_H800,dtype=fp8_w8a8,per_channel_quant=True"),
        ("int8", "N=1024,device_name=NVIDIA_H800,dtype=int8_w8a16"),
        ("int4", "N=512,device_name=NVIDIA_H800,dtype=int4_w4a16,block_shape=[0, 128]"),
    ],
)
def test_a_file_serves_only_its_format(user, format, tag):
    path = write(user / f"E=64,{tag}.json", {"1": entry(16, 64, 128)})
    assert files.find(problem("olmoe", format, H800), KERNELS).source == str(path)
    assert files.find(problem("olmoe", "fp8-block", H800), KERNELS) == files.UNTUNED


def test_this_tritons_folder_comes_first_and_then_the_newest(user):
    order = ["triton_3_6_0", "triton_3_10_0", "triton_3_4_0", "."]
    for path in [write(user / folder / SGLANG, {"1": entry(16, 64, 128)}) for folder in order]:
        assert files.find(NEXT, KERNELS).source == str(path)
        path.unlink()


def test_a_down_file_tiles_the_second_gemm(user):
    write(user / SGLANG, {"8": entry(16, 64, 128)})
    write(user / SGLANG.replace(".json", "_down.json"), {"1": entry(16, 256, 64, 2)})
    assert files.find(NEXT, KERNELS).entries[8].down == Tile(256, 64, 2, 4)


@pytest.mark.parametrize(
    "content", [{}, {"1": []}, {"1": {"BLOCK_SIZE_M": 16}}, {"1": entry(24, 64, 128)}], ids=str
)
def test_a_broken_file_is_named_and_passed_over(user, content):
    write(user / SGLANG, content)
    with pytest.warns(UserWarning, match="ignoring the tuned file .*device_name=NVIDIA_H800"):
        assert not files.find(NEXT, KERNELS).source.startswith(str(user))
