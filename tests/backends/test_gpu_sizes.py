"""Memory and results at the sizes of real models and of long prompts."""

import gc

import pytest
import torch

from moekit import QuantizedWeight
from moekit.backends.interface import WORKSPACE_CEILING
from moekit.experts import description_of
from moekit.measuring.accuracy import exact_output
from moekit.measuring.workloads import SHAPES, STANDARD, Workload, random_layer
from tests.backends.gpu import DEVICE, MARKS, with_workspace
from tests.support import relative_error

pytestmark = MARKS


@pytest.fixture(autouse=True)
def _give_memory_back():
    """To the other processes that test on this GPU."""
    yield
    torch.cuda.empty_cache()


def batch(shape, tokens, skew=0):
    x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=DEVICE)
    logits = torch.randn(tokens, shape.experts, device=DEVICE)
    return x, logits + skew * torch.randn(shape.experts, device=DEVICE)


@pytest.mark.parametrize(("shape", "format"), [one for one in STANDARD if one[1] != "bf16"])
def test_a_layer_takes_little_more_than_its_packed_weights(shape, format):
    workload = Workload.named(SHAPES[shape], format)
    outline = description_of(random_layer(workload, torch.device("meta")).experts)
    weights = (outline.gate, outline.up, outline.down)
    packed = sum(weight.nbytes for weight in weights if isinstance(weight, QuantizedWeight))
    x, logits = batch(workload.shape, 1)
    gc.collect()  # or an earlier test's layer could be freed midway
    before = torch.cuda.memory_allocated()
    layer = random_layer(workload, torch.device(DEVICE))
    found = layer(x, logits=logits)  # a backend makes what it keeps at its first call
    taken = torch.cuda.memory_allocated() - before
    print(f"{shape} {format}: {taken / packed:.4f} of {packed} bytes")
    assert 0.99 * packed <= taken <= 1.1 * packed
    assert relative_error(found, exact_output(layer, (x, logits))) < 1e-2


@pytest.mark.parametrize(("format", "bound"), [("bf16", 1e-2), ("fp8-block", 6e-2), ("int4", 1e-2)])
def test_131072_tokens_are_right_within_the_workspace_ceiling(format, bound):
    shape = SHAPES["qwen3-30b"]
    layer = random_layer(Workload.named(shape, format), torch.device(DEVICE))
    for tokens, skew in ((8192, 50), (131072, 0), (131072, 50)):
        x, logits = batch(shape, tokens, skew)
        found, workspace = with_workspace(lambda x=x, logits=logits: layer(x, logits=logits))
        promised = layer.workspace_bytes(tokens)
        print(f"{format}, {tokens} tokens: {workspace >> 20} of {promised >> 20} MiB")
        assert 0 < workspace <= promised < 1.05 * WORKSPACE_CEILING
        assert found.isfinite().all() and found.any(1).all()
        some = torch.linspace(0, tokens - 1, 300, device=DEVICE).long()
        assert relative_error(found[some], exact_output(layer, (x[some], logits[some]))) < bound
