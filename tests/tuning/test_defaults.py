"""Every layer has a legal config with no tuned file."""

import pytest

from moekit.measuring.workloads import SHAPES, Shape
from moekit.tuning.candidates import families
from moekit.tuning.defaults import default_config
from moekit.tuning.limits import find_fault
from tests.tuning.problems import CARDS, H100, problem

ODD = [Shape(1, 1, 64, 64), Shape(3, 2, 72, 40), Shape(5, 3, 704, 320), Shape(900, 40, 192, 448)]
COUNTS = [1, 2, 3, 8, 24, 64, 200, 1000, 4096, 131072]


@pytest.mark.parametrize("format", ["bf16", "fp32", "fp8-block", "mxfp8", "nvfp4", "int8"])
def test_defaults_and_candidates_are_legal(format):
    for shape in [SHAPES["gpt-oss-120b"], SHAPES["deepseek-v3-tp8"], *ODD]:
        for card in CARDS:
            of = problem(shape, format, card)
            for tokens in COUNTS:
                tried = [one for family in families(of, card, tokens) for one in family.covering()]
                assert tried
                for config in (default_config(of, card, tokens), *tried):
                    assert config.kernel in of.kernels
                    assert find_fault(config, of, card) is None


@pytest.mark.parametrize(("intermediate", "warps_to_a_row"), [(256, 1), (2048, 2)])
def test_one_token_shares_long_rows_of_down_even_when_blocks_abound(intermediate, warps_to_a_row):
    down = default_config(problem(Shape(64, 8, 8192, intermediate), "fp8-block"), H100, 1).down
    assert down.warps // down.blocks == warps_to_a_row


@pytest.mark.parametrize("shape", ["olmoe", "glm-4.5-air", "llama-4-scout", "granite-1b"])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "mxfp4", "int4"])
def test_quantized_models_off_the_grid_stay_on_hoppers_kernels(shape, format):
    of = problem(shape, format)
    assert "portable" not in {default_config(of, H100, tokens).kernel for tokens in COUNTS}
