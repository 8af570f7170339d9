"""A real checkpoint, end to end."""

import pytest
import torch
import transformers

import moekit
from tests.checkpoints.tiny import GRANITE

pytestmark = pytest.mark.model


@torch.no_grad()
def test_patched_granite_matches_transformers_in_fp32():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    with open("LICENSE") as file:
        ids = tokenizer(" ".join(file.read().split()), return_tensors="pt").input_ids[:, :256]
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = model(ids).logits[0].log_softmax(-1)
    moekit.patch(model)
    assert sum(isinstance(module, moekit.MoE) for module in model.modules()) == 24
    found = model(ids).logits[0].log_softmax(-1)
    divergence = float((expected.exp() * (expected - found)).sum(-1).mean())
    print(f"KL {divergence:.2e}")
    assert len(found) == 256 and divergence < 1e-3
