import json
import math
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional

import moekit
from moekit.cli import check, common
from tests.checkpoints import tiny

TEXT = "The quick brown fox\njumps over the lazy dog.\n"


def measure(moekit_command, folder, data, *more):
    (path := folder.parent / "text.txt").write_bytes(data)
    arguments = ("--quantize", "mxfp4", "--text", path, "--device", "cpu", "--json", *more)
    status, out, error = moekit_command("check", folder, *arguments)
    assert (status, error) == (0, "")
    return json.loads(out)


@torch.no_grad()
def test_its_figures_match_a_direct_computation(folder, moekit_command):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    before = model(ids, labels=ids)
    after = moekit.patch(model, quantize="mxfp4")(ids, labels=ids)
    original, rounded = (output.logits[0, :-1].log_softmax(-1) for output in (before, after))
    divergence = functional.kl_div(rounded, original, log_target=True, reduction="batchmean")
    assert measure(moekit_command, folder, TEXT.encode()) == {
        "version": 1,
        "format": "mxfp4",
        "tokens": len(TEXT),
        "kl_divergence": pytest.approx(float(divergence), rel=1e-2),
        "top1_agreement": pytest.approx(
            float((original.argmax(1) == rounded.argmax(1)).float().mean())
        ),
        "perplexity": pytest.approx(math.exp(after.loss), rel=1e-5),
        "original_perplexity": pytest.approx(math.exp(before.loss), rel=1e-5),
        "expert_bytes": 8 * 3 * 64 * 32 * 17 // 32,
        "original_expert_bytes": 8 * 3 * 64 * 32 * 4,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding, folder, moekit_command):
    windows = TEXT.replace("\n", "\r\n").encode(encoding)
    assert measure(moekit_command, folder, windows) == measure(
        moekit_command, folder, TEXT.encode()
    )


def test_long_text_runs_in_windows_and_says_what_it_left_out(folder, moekit_command, monkeypatch):
    monkeypatch.setattr(check, "WINDOW", 16)
    assert measure(moekit_command, folder, TEXT.encode(), "--max-tokens", 40)["tokens"] == 40
    out = moekit_command("check", folder, "--quantize", "int8", "--max-tokens", 20)[1]
    assert "20 of " in out and "KL divergence" in out


@pytest.mark.parametrize(("data", "cause"), [(b" \n", "empty"), (b"a", "at least 2")])
def test_too_little_text_is_refused(data, cause, folder, refused):
    (path := folder.parent / "text.txt").write_bytes(data)
    assert cause in refused("check", folder, "--quantize", "int8", "--text", path)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        (("int4", "--group", 32, "--zero-points"), "int4 (group=32, zero_points=True)"),
        (("int4",), "int4 (group=32)"),
    ],
)
def test_a_saved_checkpoint_measures_as_its_format_did(variant, name, folder, moekit_command):
    out = folder.parent / "out"
    moekit_command("quantize", folder, out, "--format", *variant)
    flags = ("--max-tokens", 40, "--device", "cpu", "--json")
    planned = json.loads(moekit_command("check", folder, "--quantize", *variant, *flags)[1])
    saved = json.loads(moekit_command("check", out, "--original", folder, *flags)[1])
    assert planned["format"] == name and planned["kl_divergence"] > 0
    assert saved == pytest.approx(planned)


def test_another_model_is_not_taken_for_the_original(folder, refused):
    other = tiny.saved(tiny.tiny_model("qwen3", hidden_size=32), folder.parent / "other")
    assert "hidden_size of 32" in refused("check", other, "--original", folder)


def test_only_the_beginning_of_a_long_text_is_tokenized(folder, moekit_command, monkeypatch):
    expected = measure(moekit_command, folder, TEXT.encode(), "--max-tokens", 40)
    monkeypatch.setattr(check, "FIRST_READ", 16)
    monkeypatch.setattr(common, "tokenize", tokenize := mock.Mock(wraps=common.tokenize))
    assert measure(moekit_command, folder, TEXT.encode() * 10**4, "--max-tokens", 40) == expected
    assert max(len(call.args[1]) for call in tokenize.call_args_list) < 1000
