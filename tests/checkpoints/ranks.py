"""What each rank runs for test_shares.py. It imports no transformers, so that ranks start fast."""

import torch
from safetensors.torch import load_file
from torch import distributed

import moekit
from tests.support import relative_error


def spread(kind):
    return moekit.Parallel(**{f"{kind}_group": distributed.group.WORLD})


def load_and_update(kind, old, new, quantize):
    """The errors against one rank, before and after an update, and this rank's share."""
    layer = moekit.load_layer(old, 1, quantize=quantize, parallel=spread(kind))
    torch.manual_seed(distributed.get_rank() if kind == "expert" else 0)
    x, errors = torch.randn(16, layer.to_logits.weight.shape[1]), []
    for folder in (old, new):
        if folder is new:
            tensors = load_file(new / "model.safetensors")
            layer.update_weights({k: v for k, v in tensors.items() if "layers.1.mlp." in k})
        errors.append(relative_error(layer(x), moekit.load_layer(folder, 1, quantize=quantize)(x)))
    layer.close()
    return max(errors), layer.experts.num_experts, layer.experts.intermediate_size


def try_to_load(kind, folder):
    try:
        moekit.load_layer(folder, 1, parallel=spread(kind)).close()
    except moekit.MoEError as error:
        return str(error)


def whole_models(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.arange(3, 11)[None] + distributed.get_rank()
    with torch.no_grad():
        expected = model(ids).logits
        loaded = moekit.load_model(folder, parallel=spread("expert"))
        patched = moekit.patch(model, parallel=spread("expert"))
        errors = [relative_error(one(ids).logits, expected) for one in (loaded, patched)]
    held = {
        one.num_experts
        for one in (*loaded.modules(), *patched.modules())
        if isinstance(one, moekit.Experts)
    }
    return max(errors), held
