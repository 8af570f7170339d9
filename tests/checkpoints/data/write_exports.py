"""Writes exports.safetensors: a tiny MoE block as AutoRound and Quark export it, and its values.

The values are those that each tool rounded the weights to, before it packed them. Both are too
heavy to install for the tests. To write the file again, install `auto-round` and `amd-quark` and
run `python -m tests.checkpoints.data.write_exports`.
"""

import copy
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import tokenizers
import torch
import transformers
from auto_round import AutoRound
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.utils.llm.model_preparation import preprocess_for_quantization
from safetensors.torch import save_file

from tests.checkpoints import tiny

SIZES = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "mlp_only_layers": []}
FINER = {"model.layers.0.mlp.experts.*.down_proj": {"bits": 8}}
TEXT = list(torch.arange(3, 3 + 8 * 32).remainder(tiny.VOCABULARY).view(8, 1, 32))
AUTO_ROUND = {
    "symmetric": ("auto_round", {"bits": 4, "group_size": 32}),
    "asymmetric": ("auto_round", {"bits": 4, "group_size": 32, "sym": False}),
    "as gptq": ("auto_round:auto_gptq", {"bits": 4, "group_size": 32, "sym": False}),
    "as gptqmodel": ("auto_round:gptqmodel", {"bits": 4, "group_size": 32, "sym": False}),
    "mixed": ("auto_round", {"bits": 4, "group_size": 32, "layer_config": FINER}),
    "gptq int8": ("auto_gptq", {"bits": 8, "group_size": 32}),
    "mxfp4": ("auto_round", {"scheme": "MXFP4"}),
    "mxfp8": ("auto_round", {"scheme": "MXFP8"}),
    "nvfp4": ("auto_round", {"scheme": "NVFP4", "dataset": TEXT, "seqlen": 32, "nsamples": 8}),
}
QUARK = ("fp8", "ptpc_fp8", "int8", "mxfp4", "nvfp4", "int4_wo_32", "uint4_wo_32")


def expert_weights(model, read=lambda module: module.weight):
    return {
        name.partition(".experts.")[2]: read(module).detach().float().clone()
        for name, module in model.named_modules()
        if ".experts." in name and name.endswith("_proj")
    }


def auto_round(model, folder, format, settings):
    vocabulary = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    rounding, packing = (
        AutoRound(copy.deepcopy(model), tokenizer, iters=0, disable_opt_rtn=True, **settings)
        for _ in range(2)
    )
    packing.quantize_and_save(folder, format=format)
    return expert_weights(rounding.quantize()[0])


def quark(model, folder, scheme):
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get("qwen3_moe").get_config(scheme))
    text = torch.utils.data.DataLoader(torch.cat(TEXT), batch_size=8)
    model = quantizer.quantize_model(model, text)
    values = expert_weights(model, lambda module: module.get_quant_weight(module.weight))
    export_safetensors(quantizer.freeze(model), folder)
    return values


def main():
    fixture, metadata = {}, {name: version(name) for name in ("auto-round", "amd-quark")}
    cases = {f"auto-round {name}": (auto_round, *rest) for name, rest in AUTO_ROUND.items()}
    cases |= {f"quark {scheme}": (quark, scheme) for scheme in QUARK}
    for case, (export, *arguments) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            source = tiny.saved(tiny.tiny_model("qwen3", **SIZES).bfloat16(), Path(folder, "in"))
            model = transformers.AutoModelForCausalLM.from_pretrained(source)
            values = export(model, f"{folder}/out", *arguments)
            config, tensors = tiny.read_checkpoint(
                next(Path(folder, "out").rglob("config.json")).parent
            )
        metadata[case] = json.dumps(config)
        fixture |= {
            f"{case}/stored/{name}": one for name, one in tensors.items() if ".mlp." in name
        }
        # A few rows show as much as all would.
        fixture |= {f"{case}/expected/{name}": one[:9].bfloat16() for name, one in values.items()}
    save_file(fixture, Path(__file__).with_name("exports.safetensors"), metadata)


if __name__ == "__main__":
    main()
