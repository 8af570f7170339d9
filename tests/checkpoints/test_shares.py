"""A rank reads only its own experts and its own slice."""

import pytest
import torch

import moekit
from tests.checkpoints import ranks, shrunk, tiny, writers
from tests.checkpoints.test_updates import block_of, two_checkpoints
from tests.parallel.world import World
from tests.support import relative_error


@pytest.fixture(scope="module")
def world():
    yield (world := World(2))
    world.stop()


@pytest.mark.parametrize("kind", ["expert", "tensor"])
@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "NVFP4A16", "W4A16_ASYM"])
def test_packed_weights_are_cut_on_scale_groups(kind, preset, world, tmp_path):
    folders = [tmp_path / "old", tmp_path / "new"]
    for seed, folder in enumerate(folders):
        written = writers.compressed_qwen(folder, preset, seed=seed, moe_intermediate_size=384)
        tiny.write_checkpoint(folder, *written[:2])
    errors, experts, widths = zip(
        *world.run(ranks.load_and_update, kind, *folders, None), strict=True
    )
    assert max(errors) < 1e-5
    if kind == "expert":
        assert (experts, widths) == ((2, 2), (384, 384))
    else:
        assert widths == ((256, 128) if preset in ("FP8_BLOCK", "W4A16_ASYM") else (192, 192))


@pytest.mark.parametrize("kind", ["expert", "tensor"])
@pytest.mark.parametrize(
    ("family", "quantize"),
    [("gpt-oss", None), ("gpt-oss", "mxfp4"), ("deepseek-v3", "int8"), ("qwen3-next", "fp8-block")],
)
def test_ranks_agree_with_one_process(kind, family, quantize, world, tmp_path):
    folders = two_checkpoints(family, tmp_path)
    for error, _, _ in world.run(ranks.load_and_update, kind, *folders, quantize):
        assert error < 1e-5


@pytest.mark.parametrize("kind", ["expert", "tensor"])
def test_a_rank_does_not_read_another_s_values(kind, world, tmp_path):
    config, stored, _ = writers.compressed_qwen(tmp_path, "FP8_BLOCK")
    stored["model.layers.1.mlp.experts.3.up_proj.weight_scale"][1] = torch.nan
    first, second = world.run(
        ranks.try_to_load, kind, tiny.write_checkpoint(tmp_path, config, stored)
    )
    assert first is None and "experts.3.up_proj.weight_scale" in second


def test_every_rank_refuses_a_missing_tensor(world, tmp_path):
    config, tensors = writers.wide_qwen(tmp_path)
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    tiny.write_checkpoint(tmp_path, config, tensors)
    assert all("is missing" in one for one in world.run(ranks.try_to_load, "expert", tmp_path))


@pytest.mark.parametrize("model_type", ["granitemoe", "granitemoeshared"], ids=["row", "no row"])
def test_whole_models_spread_over_ranks(model_type, world, tmp_path):
    model = shrunk.shrunk_model(model_type, num_local_experts=8)
    for error, held in world.run(ranks.whole_models, tiny.saved(model, tmp_path)):
        assert error < 1e-5 and held == {4}


def test_experts_can_be_loaded_partly_onto_the_cpu(tmp_path, device):
    old, new = two_checkpoints("gpt-oss", tmp_path)
    layer = moekit.load_layer(old, 1, quantize="int4", device=device, gpu_experts=3)
    assert layer.placement() == ((0, 1, 2), (3, 4, 5, 6, 7))
    assert layer.experts.up_weight.is_cpu and layer.spread.gpu.up_weight.device.type == device
    layer.update_weights(block_of(tiny.read_checkpoint(new)[1]))
    x = torch.randn(16, 64)
    assert relative_error(layer(x.to(device)), moekit.load_layer(new, 1, quantize="int4")(x)) < 1e-4
