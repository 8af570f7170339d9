"""What every command has in common."""

import io
import json
import subprocess
import sys

import pytest
import torch
import transformers

import moekit
from moekit import cli


@pytest.mark.parametrize("command", [command.__name__ for command in cli.COMMANDS])
def test_help_has_an_example(command, moekit_command):
    status, out, _ = moekit_command(command, "--help")
    assert status == 0 and f"moekit {command}" in " ".join(out.split()).partition("Example:")[2]


def test_the_version_and_the_commands_are_listed(moekit_command):
    assert moekit_command("--version")[:2] == (0, f"moekit {moekit.__version__}\n")
    status, out, _ = moekit_command()
    assert status == 0 and all(command.__name__ in out for command in cli.COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["genrate"], "genrate"),
        (["generate"], "MODEL"),
        (["generate", "{}", " "], "PROMPT is empty"),
        (["generate", "{}", "caf\udce9"], "expected UTF-8"),
        (["generate", "{}", "Hi", "--max-new-tokens", "0"], "max-new-tokens"),
        (["generate", "{}", "Hi", "--quantize", "nvfp"], "did you mean 'nvfp4'"),
        (["generate", "{}", "Hi", "--backend", "fast"], "backend is 'fast'"),
        (["generate", "{}", "Hi", "--device", "gpu"], "device is 'gpu'"),
        (["generate", "{}", "Hi", "--device", "cpu", "--gpu-experts", "2"], "needs a GPU"),
        (["generate", "{}/absent", "Hi"], "does not exist"),
        (["inspect", "{}/config.json"], "is a file"),
        (["inspect", "{}", "--colour"], "--colour"),
        (["check", "{}"], "--quantize"),
        (["check", "{}", "--quantize", "int4", "--text", "{}/absent"], "cannot read"),
        (["check", "{}", "--quantize", "int4", "--text", "{}/model.safetensors"], "UTF-8"),
        (["check", "{}", "--original", "{}", "--group", "32"], "need --quantize"),
        (["inspect", "~nouser/model"], "does not exist"),
        (["quantize", "{}", "~nouser/out", "--format", "int8"], "unknown user"),
        (["quantize", "{}", "{}-out", "--format", "fp8-token"], "--format is 'fp8-token'"),
        (["quantize", "{}", "{}/config.json/out", "--format", "int8"], "config.json"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, folder, refused):
    assert cause in refused(*(argument.format(folder) for argument in arguments))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"hidden_act": "SILU"}, "SILU"),
        ("generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
        ("tokenizer_config.json", {"model_max_length": "n/a"}, "tokenizer_config.json"),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "chat template"),
    ],
)
def test_a_value_that_transformers_trips_on_gets_one_line(file, change, cause, folder, refused):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in refused("generate", folder, "Hi")


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_running_out_of_memory_gets_one_line(allocate, folder, refused, monkeypatch):
    monkeypatch.setattr(moekit.MoE, "forward", lambda *_, **__: allocate(2**60))
    assert "out of memory: " in refused("generate", folder, "Hi")


@pytest.mark.parametrize("command", ["generate", "check"])
def test_a_token_beyond_the_vocabulary_gets_one_line(command, folder, refused):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["the"])
    tokenizer.save_pretrained(folder)
    rest = ["the"] if command == "generate" else ["--quantize", "int8"]
    assert "but the model's vocab_size is 96" in refused(command, folder, *rest)


def test_a_character_that_the_terminal_lacks_is_escaped(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli.run(["quantize", str(folder), f"{folder}-\u6a21", "--format", "int8"]) == 0
    terminal.flush()
    assert rb"model-\u6a21" in terminal.buffer.getvalue()


def test_ctrl_c_stops_cleanly(folder, moekit_command, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(moekit.MoE, "forward", interrupt)
    status, _, error = moekit_command("generate", folder, "Hi")
    assert (status, error.strip()) == (130, "moekit: stopped")


def test_ctrl_c_stops_cleanly_while_torch_is_imported():
    program = """
import runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "torch":
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
runpy.run_module("moekit", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.strip()) == (130, "", "moekit: stopped")
