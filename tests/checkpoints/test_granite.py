"""A real checkpoint, end to end."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import moekit
from moekit.cli.check import SAMPLE
from tests.checkpoints.tiny import GRANITE

pytestmark = pytest.mark.model


@torch.no_grad()
def test_patched_granite_matches_transformers_in_fp32():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    ids = tokenizer(SAMPLE.read_text(), return_tensors="pt").input_ids[:, :256]
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = model(ids).logits[0].log_softmax(-1)
    moekit.patch(model)
    assert sum(isinstance(module, moekit.MoE) for module in model.modules()) == 24
    found = model(ids).logits[0].log_softmax(-1)
    divergence = float((expected.exp() * (expected - found)).sum(-1).mean())
    print(f"KL {divergence:.2e}")
    assert len(found) == 256 and divergence < 1e-3


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite") / "nvfp4"
    run("-m", "moekit", "quantize", GRANITE, folder, "--format", "nvfp4")
    yield folder
    shutil.rmtree(folder)


def test_granite_in_nvfp4_answers_correctly(nvfp4):
    question = "What is the capital of France?"
    out = run("-m", "moekit", "generate", nvfp4, question, "--max-new-tokens", "10")
    assert "Paris" in out and "nvfp4" in out


# ru_maxrss would count the test's own process, from which this one is forked.
MEASURE = """
import pathlib, re, sys
import moekit

model = moekit.load_model(sys.argv[1])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
sizes = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
print(1024 * int(peak), sum(sizes.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(torch.version.cuda is not None, reason="CUDA's libraries take most of the 1 GB")
def test_loading_never_holds_the_experts_unpacked_or_twice(nvfp4):
    peak, size = map(int, run("-c", MEASURE, nvfp4).split())
    print(f"peak {peak / 1e9:.2f} GB, model {size / 1e9:.2f} GB")
    unpacked_layer = 32 * 3 * 512 * 1024 * 2
    assert size < 1.01 * (nvfp4 / "model.safetensors").stat().st_size
    assert peak < size + unpacked_layer + 1e9


@torch.no_grad()
def test_quantized_granite_stays_close_to_the_original():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    ids = tokenizer(SAMPLE.read_text(), return_tensors="pt").input_ids[:, :1024]

    def predict(format):
        model = moekit.load_model(GRANITE, dtype=torch.float32, quantize=format)
        return model(ids, use_cache=False).logits[0].log_softmax(-1)

    expected = predict(None)
    for format, limit in {"fp8-block": 0.012, "nvfp4": 0.07, "mxfp4": 0.11}.items():
        divergence = float((expected.exp() * (expected - predict(format))).sum(-1).mean())
        print(f"{format}: KL {divergence:.4f} on {len(expected)} tokens")
        assert len(expected) > 950 and 0 < divergence < limit
