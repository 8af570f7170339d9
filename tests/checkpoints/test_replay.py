"""The whole-model calls of an RL loop: recording, replay, expert load and updates."""

import pytest
import torch

import moekit
from moekit import MoEError
from tests.checkpoints import tiny
from tests.checkpoints.shrunk import any_model
from tests.support import ThroughOneBuffer, relative_error

ROWS = ["deepseek-v3", "deepseek-v4", "gpt-oss", "llama-4", "olmoe"]


@pytest.mark.parametrize("family", [*ROWS, "gemma4_text"])
def test_a_replay_reproduces_a_pass_and_overrides_the_router(family):
    model = moekit.patch(any_model(family))
    with moekit.record_routing(model) as record:
        expected = tiny.logits(model)
    layers = tiny.moekit_layers(model)
    assert record.ids.shape == (2, 16, len(layers), layers[0].router.top_k)
    for weights in (record.weights, None) if family in ROWS else (record.weights,):
        with moekit.replay_routing(model, record.ids, weights):
            assert relative_error(tiny.logits(model), expected) < 1e-5
    others = (record.ids + 1) % layers[0].router.num_experts
    with (
        moekit.record_routing(model) as second,
        moekit.replay_routing(model, others, record.weights),
    ):
        assert relative_error(tiny.logits(model), expected) > 1e-3
    assert torch.equal(second.ids, others)
    assert torch.equal(tiny.logits(model), expected)


def test_ids_alone_are_weighed_by_the_present_logits_and_holes_get_no_share():
    model = moekit.patch(tiny.tiny_model("mixtral"))
    ids = torch.tensor([3, 0]).repeat(2, 16, 2, 1)
    ids[0, 0, 0, 1] = -1
    seen = []
    tiny.moekit_layers(model)[0].to_logits.register_forward_hook(lambda *call: seen.append(call[2]))
    with moekit.replay_routing(model, ids), moekit.record_routing(model) as record:
        tiny.logits(model)
    expected = seen[0][:, [3, 0]].softmax(1)
    expected[0] = torch.tensor([1.0, 0.0])
    assert relative_error(record.weights[:, :, 0].flatten(0, 1), expected) < 1e-6


def test_a_generation_s_record_replays_as_one_pass():
    model = moekit.patch(tiny.tiny_model("olmoe"))
    prompt = torch.randint(3, tiny.VOCABULARY, (2, 5))
    with moekit.record_routing(model) as steps:
        tokens = model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    with moekit.record_routing(model) as whole, torch.no_grad():
        model(tokens[:, :-1])
    assert torch.equal(steps.ids, whole.ids)
    counts = [[int((steps.ids[:, :, layer] == e).sum()) for e in range(8)] for layer in (0, 1)]
    assert steps.expert_load().tolist() == counts


def test_a_routing_that_does_not_fit_is_refused():
    model = moekit.patch(tiny.tiny_model("olmoe"))
    for shape in ((2, 15, 2, 2), (2, 17, 2, 2), (1, 32, 2, 2), (2, 16, 3, 2), (2, 16, 2, 1)):
        with pytest.raises(MoEError, match="ids has"):
            with moekit.replay_routing(model, torch.zeros(shape, dtype=torch.int32)):
                tiny.logits(model)
    hosted = moekit.patch(any_model("qwen2_moe"))
    with pytest.raises(MoEError, match="pass weights too"):
        moekit.replay_routing(hosted, torch.zeros(2, 16, 2, 2, dtype=torch.int32)).__enter__()


def test_a_pass_after_one_that_raised_is_refused_and_not_run_on_later_tokens():
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    model = moekit.patch(tiny.tiny_model("olmoe"))
    with moekit.replay_routing(model, torch.zeros(2, 32, 2, 2, dtype=torch.int32)):
        with model.model.layers[1].register_forward_pre_hook(run_out_of_memory):
            with pytest.raises(torch.OutOfMemoryError):
                tiny.logits(model)
        with pytest.raises(MoEError, match="token 32 of ids and another token 16"):
            tiny.logits(model)


@pytest.mark.parametrize("family", ["gpt-oss", "llama-4", "minimax_m3_vl_text", "phimoe"])
def test_an_update_gives_the_trainer_s_model(family, tmp_path):
    old, new = any_model(family), any_model(family, seed=1)
    published = tiny.read_checkpoint(tiny.saved(new, tmp_path / "new"))[1]
    loaded = moekit.load_model(tiny.saved(old, tmp_path / "old"))
    shuffled = dict(sorted(published.items(), key=lambda pair: pair[0][::-1]))
    moekit.update_weights(loaded, ThroughOneBuffer(shuffled))
    moekit.update_weights(moekit.patch(old), iter(ThroughOneBuffer(new.state_dict()).items()))
    for model in (loaded, old):
        assert relative_error(tiny.logits(model), tiny.logits(new)) < 1e-4


def test_an_update_that_would_be_lost_is_refused():
    model = moekit.patch(tiny.tiny_model("olmoe"))
    for tensors, cause in (
        ({"model.nrom.weight": torch.ones(64)}, "nrom.weight is unexpected"),
        ({"model.norm.weight": torch.ones(1)}, "has shape"),
    ):
        with pytest.raises(MoEError, match=cause):
            moekit.update_weights(model, tensors)
    with pytest.warns(UserWarning, match="no tensor"):
        moekit.update_weights(model, iter(()))
