"""Eight of the experts in Granite's layer 5, with the inputs that real text gives them.

For a machine with no network, record them elsewhere and name the file in MOEKIT_TEST_GRANITE:

    python -m tests.backends.granite FILE
"""

import sys

import torch
from safetensors.torch import save_file
from torch.nn import functional

from moekit.cli.check import SAMPLE

LAYER, KEPT, TOKENS = 5, 8, 768


@torch.no_grad()
def record():
    """From transformers alone. `peaks` holds each token's largest input to a down projection."""
    import transformers

    from tests.checkpoints.tiny import GRANITE

    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = tokenizer(SAMPLE.read_text(), return_tensors="pt").input_ids[:, :TOKENS]
    model = transformers.AutoModel.from_pretrained(
        GRANITE, dtype=torch.float32, num_hidden_layers=LAYER + 1
    )
    experts, seen = model.layers[LAYER].block_sparse_moe.experts, []
    experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    model(text, use_cache=False)
    x, ids, weights = seen

    gate, up = experts.gate_up_proj.chunk(2, 1)
    peaks = torch.zeros(len(x), len(up))
    for expert in range(len(up)):
        routed = (ids == expert).any(1)
        hidden = functional.silu(x[routed] @ gate[expert].T) * (x[routed] @ up[expert].T)
        peaks[routed, expert] = hidden.abs().amax(1)
    kept = peaks.amax(0).topk(KEPT).indices
    expert_map = torch.full((len(up),), -1).index_put((kept,), torch.arange(KEPT))
    matrices = {"gate": gate, "up": up, "down": experts.down_proj}
    return {
        **{name: matrix[kept].bfloat16() for name, matrix in matrices.items()},
        **{"x": x.bfloat16(), "ids": ids.contiguous(), "weights": weights},
        **{"expert_map": expert_map, "peaks": peaks[:, kept].amax(1)},
    }


if __name__ == "__main__":
    save_file(record(), sys.argv[1])
