"""Every layer has a legal config with no tuned file."""

import pytest

from moekit.backends.triton.schedule import Schedule
from moekit.backends.triton.variants import KERNELS
from moekit.measuring.workloads import SHAPES, Shape
from moekit.tuning.search import search_spaces
from tests.tuning.problems import GPUS, H100, call

ODD = [Shape(1, 1, 64, 64), Shape(3, 2, 72, 40), Shape(5, 3, 704, 320), Shape(900, 40, 192, 448)]
COUNTS = [1, 2, 3, 8, 24, 64, 200, 1000, 4096, 131072]


def untuned(*arguments):
    schedule = Schedule(call(*arguments))
    schedule.forget_file()
    return schedule


@pytest.mark.parametrize(
    ("format", "input_format"),
    [
        *((format, "auto") for format in ("bf16", "fp32", "fp8-block", "mxfp8", "nvfp4", "int8")),
        *(("int4", "fp8-token"), ("mxfp4", "fp8-group128")),
    ],
)
def test_defaults_and_candidates_are_legal(format, input_format):
    for shape in [SHAPES["gpt-oss-120b"], SHAPES["deepseek-v3-tp8"], *ODD]:
        for gpu in GPUS:
            schedule = untuned(shape, format, gpu, input_format)
            of = schedule.problem
            for tokens in COUNTS:
                spaces = search_spaces(of, KERNELS, tokens)
                tried = [one for space in spaces for one in space.covering()]
                assert tried
                for config in (schedule.config(tokens), *tried):
                    assert config.kernel in of.kernels
                    assert KERNELS[config.kernel].config_fault(of, config) is None


@pytest.mark.parametrize(("intermediate", "warps_to_a_row"), [(256, 1), (2048, 2)])
def test_one_token_shares_long_rows_of_down_even_when_blocks_abound(intermediate, warps_to_a_row):
    down = untuned(Shape(64, 8, 8192, intermediate), "fp8-block").config(1).down
    assert down.num_warps // down.warps_n == warps_to_a_row


def test_narrow_outputs_with_many_routes_still_fill_the_gpu():
    schedule = untuned(Shape(512, 22, 1024, 1344, "relu2", gated=False), "nvfp4")
    down = schedule.config(1).down
    programs = 1024 // (down.block_n * down.warps_n * down.blocks_per_warp)
    assert programs >= schedule.problem.gpu.num_sms
    assert programs * down.num_warps >= 13 * schedule.problem.gpu.num_sms


@pytest.mark.parametrize(("intermediate", "kernel"), [(384, "gemv"), (1536, "weight_only")])
def test_a_few_tokens_are_grouped_only_if_their_experts_are_large(intermediate, kernel):
    assert untuned(Shape(128, 8, 4096, intermediate), "nvfp4").config(4).kernel == kernel


@pytest.mark.parametrize(
    ("intermediate", "format"), [(1440, "mxfp4"), (928, "nvfp4"), (672, "fp8-tensor")]
)
def test_a_tensor_parallel_share_may_end_with_half_a_block(intermediate, format):
    assert untuned(Shape(128, 4, 2880, intermediate), format).config(32).kernel == "weight_only"


@pytest.mark.parametrize("shape", ["olmoe", "glm-4.5-air", "llama-4-scout", "granite-1b"])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "mxfp4", "int4"])
def test_quantized_models_off_the_grid_stay_on_hoppers_kernels(shape, format):
    schedule = untuned(shape, format)
    assert "portable" not in {schedule.config(tokens).kernel for tokens in COUNTS}


@pytest.mark.parametrize(
    ("format", "input_format", "kernel"),
    [
        *(("int4", "fp8-token", "w4a8"), ("mxfp4", "fp8-group128", "w4a8")),
        *(("nvfp4", "fp8-token", "portable"), ("mxfp4", "fp8-group32", "portable")),
    ],
)
def test_which_4_bit_layers_get_the_fp8_tensor_cores(format, input_format, kernel):
    schedule = untuned("gpt-oss-120b", format, H100, input_format)
    assert {schedule.config(tokens).kernel for tokens in COUNTS[5:]} == {kernel}


def test_4_bit_weights_get_fp8_activations_only_by_name():
    assert "w4a8" not in untuned("qwen3-30b", "int4").problem.kernels
