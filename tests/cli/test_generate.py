import io
import re
import sys

import pytest
import transformers


def transformers_answer(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(ids, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(("flags", "prompt"), [([], "Q: Hello A:"), (["--raw"], "Hello")])
def test_it_prints_the_answer_the_speed_and_the_backend(flags, prompt, folder, moekit_command):
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    arguments = ("--max-new-tokens", 8, "--device", "cpu", *flags)
    status, out, error = moekit_command("generate", folder, "Hello", *arguments)
    answer, _, figures = out.rpartition("\n\n")
    assert (status, error) == (0, "")
    assert answer == transformers_answer(folder, prompt) != ""
    assert re.fullmatch(r"8 tokens, [\d.]+ tokens/s .*; backend: cpu \(float32 on cpu\)\n", figures)


def test_it_quantizes_on_request(folder, moekit_command):
    out = moekit_command("generate", folder, "Hi", "--max-new-tokens", 1, "--quantize", "mxfp4")[1]
    assert "1 token, " in out and "(mxfp4 on " in out


def test_a_folder_without_a_tokenizer_is_refused(folder, refused):
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer" in refused("generate", folder, "Hi")


@pytest.mark.gpu
def test_experts_split_between_gpu_and_cpu_give_the_same_answer(folder, moekit_command):
    out = moekit_command("generate", folder, "Hello", "--max-new-tokens", 8, "--gpu-experts", 3)[1]
    answer, _, figures = out.rpartition("\n\n")
    assert answer == transformers_answer(folder, "Hello")
    assert "on cpu" in figures and "on cuda" in figures


def test_files_saved_with_a_byte_order_mark_give_the_same_answer(folder, moekit_command):
    expected = transformers_answer(folder, "Hello")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    out = moekit_command("generate", folder, "Hello", "--max-new-tokens", 8, "--device", "cpu")[1]
    assert out.rpartition("\n\n")[0] == expected


def answer_of(moekit_command, folder, *arguments):
    status, out, _ = moekit_command("generate", folder, *arguments, "--max-new-tokens", 8)
    assert status == 0
    return out.rpartition("\n\n")[0]


def test_sampling_follows_the_seed_and_its_limits(folder, moekit_command):
    def sampled(*flags):
        return answer_of(moekit_command, folder, "Hello", "--temperature", 50, *flags)

    assert sampled("--seed", 1) == sampled("--seed", 1) != sampled("--seed", 2)
    assert sampled("--top-k", 1) == sampled("--top-p", 0) == transformers_answer(folder, "Hello")


def test_without_a_prompt_it_reads_stdin(folder, moekit_command, refused, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfHello\r\n")))
    assert answer_of(moekit_command, folder) == transformers_answer(folder, "Hello")
    assert "stdin is empty" in refused("generate", folder)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9")))
    assert "stdin holds bytes that are not text" in refused("generate", folder)


def test_on_a_terminal_it_holds_a_conversation(folder, moekit_command, monkeypatch):
    template = "{% for one in messages %}{{ one.role }}:{{ one.content }};{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    first = transformers_answer(folder, "user:Hi;")
    second = transformers_answer(folder, f"user:Hi;assistant:{first};user:More;")
    out = answer_of(moekit_command, folder)
    assert out.startswith(f"\n> {first}\n") and f"> {second}\n" in out
