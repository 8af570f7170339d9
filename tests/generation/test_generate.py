"""`generate` against transformers' own loop. On a CPU, a trace stands in for the CUDA graph."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import moekit
from moekit import MoEError, generation
from moekit.generation import step
from tests.checkpoints import tiny
from tests.support import on_devices, relative_error

STEPS = 12
# A window that the generation passes.
CHANGES = {"gpt-oss": {"sliding_window": 8}, "mixtral": {"sliding_window": 8}}
CAPTURED = ("qwen3", "qwen3-next", "deepseek-v3", "glm-4.5", "granite", "mixtral", "olmoe")


class Trace(TorchDispatchMode):
    """As a graph does, it repeats operators on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        schema = zip(operator._schema.arguments, arguments, strict=False)
        written = [one for slot, one in schema if slot.alias_info and slot.alias_info.is_write]
        self.overwritten += [(one, one.clone()) for one in written]
        output = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, output))
        return output

    def replay(self):
        now = {}

        def current(value):
            return now.get(id(value), value)

        for operator, *inputs, output in self.calls:
            arguments, keywords = tree_map(current, inputs)
            results = zip(
                tree_leaves(output), tree_leaves(operator(*arguments, **keywords)), strict=True
            )
            now |= {id(old): new for old, new in results if isinstance(old, torch.Tensor)}


def traced(run, device):
    with pytest.MonkeyPatch.context() as patches:
        # This makes the experts one operator, and keeps transformers from looking at masks' values.
        patches.setattr(torch.compiler, "is_compiling", lambda: True)
        try:
            with Trace() as trace:
                run()
        except RuntimeError as error:
            raise step.NotCapturableError(f"it cannot be captured ({error})") from error
    for tensor, values in reversed(trace.overwritten):  # a capture runs nothing
        tensor.copy_(values)
    return trace.replay


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(generation, "can_capture", lambda device: True)
        monkeypatch.setattr(step, "capture", traced)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moekit generates eagerly")
        yield


def patched(family, device="cpu"):
    return moekit.patch(tiny.tiny_model(family, **CHANGES.get(family, {})).to(device))


def prompt(device="cpu", batch=1, tokens=5):
    return torch.randint(3, tiny.VOCABULARY, (batch, tokens), device=device)


def both(model, ids, **arguments):
    """Each loop's sequences and logits: moekit's, and then transformers'."""
    for run in (
        lambda **more: moekit.generate(model, ids, **more),
        lambda **more: model.generate(ids, **more),
    ):
        seen = []
        torch.manual_seed(1)
        sequences = run(
            logits_processor=[lambda _, scores, seen=seen: seen.append(scores.clone()) or scores],
            **{"max_new_tokens": STEPS, "eos_token_id": None} | arguments,
        )
        yield sequences, torch.stack(seen)


def assert_same(model, ids, **arguments):
    (sequences, logits), (expected, eager) = both(model, ids, **arguments)
    assert torch.equal(sequences, expected)
    assert max(map(relative_error, logits, eager)) < 1e-4
    return sequences


@pytest.mark.parametrize(("device", "family"), on_devices(*CAPTURED, gpu=CAPTURED))
def test_the_captured_steps_logits_are_the_eager_steps(device, family):
    assert assert_same(patched(family, device), prompt(device)).shape == (1, 5 + STEPS)


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {*CAPTURED}))
def test_any_other_family_gives_the_same_tokens_captured_or_not(family):
    with warnings.catch_warnings(action="ignore"):
        assert_same(patched(family), prompt())


def test_a_padded_batch_whose_rows_end_apart(device):
    model, ids = patched("qwen3", device), prompt(device, 3)
    mask = torch.arange(5, device=device) >= torch.tensor([[0], [2], [4]], device=device)
    free = model.generate(ids, attention_mask=mask.long(), max_new_tokens=STEPS, eos_token_id=None)
    ends = free[[0, 1, 2], [6, 8, 10]].tolist()
    sequences = assert_same(model, ids, attention_mask=mask.long(), eos_token_id=ends)
    assert sequences.shape[1] <= 11 and (sequences[:, -1] == 0).any()


def test_sampling_one_token_of_prompt_and_a_streamer():
    model, ids, heard = patched("qwen3"), prompt(tokens=1), []
    settings = {"do_sample": True, "temperature": 3.0, "top_k": 9, "repetition_penalty": 1.3}
    assert_same(model, ids, **settings)
    streamer = type("Streamer", (), {"put": heard.append, "end": lambda _: heard.append(None)})()
    sequences = moekit.generate(model, ids, streamer=streamer, max_new_tokens=3, eos_token_id=None)
    assert heard.pop() is None
    assert torch.equal(torch.cat([one.flatten() for one in heard]), sequences[0])


def test_what_a_graph_cannot_serve_runs_eagerly_and_says_why(device):
    model, ids = patched("qwen3", device), prompt(device)
    with pytest.warns(UserWarning, match="eagerly: it decodes by beam_search"):
        assert_same(model, ids, num_beams=2)
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) * (x.sum().item() != 0)
    with pytest.warns(UserWarning, match="eagerly: .*cannot be captured .*synchroniz"):
        assert_same(model, ids, do_sample=True)
    del model.model.norm.forward
    assert_same(model, ids)


def test_a_hook_sees_every_step_and_the_hosts_own_do_not_count(device):
    model, ids = patched("qwen3", device), prompt(device)
    with moekit.record_routing(model) as record, pytest.warns(UserWarning, match="forward hook"):
        moekit.generate(model, ids, max_new_tokens=STEPS, eos_token_id=None)
    assert record.ids.shape[1] == ids.shape[1] + STEPS - 1
    model(ids, output_hidden_states=True)  # which leaves transformers' hooks on the layers
    assert_same(model, ids)


def test_a_cache_that_counts_on_the_host_is_not_replayed(monkeypatch):
    layer = step.import_transformers().cache_utils.StaticLayer
    update = layer.update

    def counting(cache, *arguments, **keywords):
        cache.count = getattr(cache, "count", 0) + 1
        return update(cache, *arguments, **keywords)

    monkeypatch.setattr(layer, "update", counting)
    with pytest.warns(UserWarning, match="its cache updates count of StaticLayer 0 on the host"):
        assert_same(patched("qwen3"), prompt())


def test_a_module_that_cannot_generate_is_refused():
    with pytest.raises(MoEError, match="model is a Identity"):
        moekit.generate(torch.nn.Identity(), prompt())
