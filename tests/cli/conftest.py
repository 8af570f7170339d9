import pytest
import tokenizers
import transformers

from moekit import cli
from tests.checkpoints import tiny


@pytest.fixture
def moekit_command(capsys):
    """Runs a command line, and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = cli.run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(moekit_command):
    """Runs a command line that must fail with one line, and gives that line."""

    def run(*arguments):
        status, out, error = moekit_command(*arguments)
        assert status != 0 and not out
        assert error.startswith("moekit: error: ") and error.count("\n") == 1
        return error

    return run


@pytest.fixture
def folder(tmp_path):
    """A tiny model, with a tokenizer of one token a character."""
    path = tiny.saved(tiny.tiny_model("qwen3"), tmp_path / "model")
    symbols = ["<pad>", "<s>", "</s>", "\n", "\r", *map(chr, range(32, 123))]
    model = tokenizers.models.BPE(
        {symbol: id for id, symbol in enumerate(symbols)}, [], unk_token="?"
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path
