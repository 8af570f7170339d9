"""The checkpoints that `engine.py` checks, and how far the engines' logprobs are from fp32.

It writes the checkpoints, waits for its stdin to close, and scores what the jobs left.
"""

import copy
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from engine_models import config_of, randomize
from engine_records import Records
from safetensors.torch import load_file, save_file

import moekit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A format, and the tensors of a checkpoint or a model that have it.
_QUANTIZED = {"fp8": ("fp8-block", "_proj"), "int4": ("int4", ".experts.")}


def write_plain(folder: Path, name: str) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**config_of(name, small=True, quantized=False))
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        )
    randomize(model)
    for key, weight in model.named_parameters():
        if key.endswith(".experts.down_proj"):  # so that the experts dominate, unevenly
            weight *= torch.rand(len(weight), 1, 1, device=DEVICE) * 4 + 2
    model.save_pretrained(folder)
    return model.eval()


def write_quantized(folder: Path, name: str, plain: Path) -> None:
    format, marker = _QUANTIZED[name]
    tensors = load_file(plain / "model.safetensors", device=DEVICE)
    for key in [key for key in tensors if marker in key]:
        packed = moekit.quantize(tensors.pop(key), format)
        if name == "fp8":
            tensors |= {key: packed.data, f"{key}_scale_inv": packed.scale}
        else:
            tensors[f"{key}_packed"] = packed.data.view(torch.int32)
            tensors[f"{key}_scale"] = packed.scale
            tensors[f"{key}_shape"] = torch.tensor(packed.shape)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(name, small=True)))


def in_fp32(plain: torch.nn.Module, name: str) -> torch.nn.Module:
    """With the values that the checkpoint's codes stand for."""
    model = copy.deepcopy(plain)
    if name in _QUANTIZED:
        format, marker = _QUANTIZED[name]
        for key, weight in model.named_parameters():
            if marker in key:
                weight.data = moekit.quantize(weight.data, format).dequantize()
    return model.float()


def errors(model: torch.nn.Module, batches: list[dict[str, Any]]) -> dict[str, list[float]]:
    """The mean absolute difference of logprobs and its standard error, by the kind of step."""
    differences = defaultdict(list)
    for batch in batches:
        ids, found = (torch.tensor(batch[key], device=DEVICE) for key in ("ids", "logprobs"))
        exact = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        # The prefill gives the first new token too.
        prefill, decode = (found - exact).abs().tensor_split([batch["prompt_length"]], 1)
        differences["prefill"].append(prefill.flatten())
        differences[f"decode {len(ids)}"].append(decode.flatten())
    joined = {kind: torch.cat(parts) for kind, parts in differences.items()}
    return {
        kind: [round(float(value), 4) for value in (each.mean(), each.std() / len(each) ** 0.5)]
        for kind, each in joined.items()
    }


def score(records: Records, name: str, model: torch.nn.Module) -> None:
    paths = sorted(records.work.glob(f"*:{name}:*.rows"))
    for path in paths:
        records.note(path.stem, to_fp32=errors(model, json.loads(path.read_text())))
    for key, weight in model.named_parameters():
        if key.endswith(".experts.down_proj"):
            weight.copy_(weight.roll(1, 0))
    for path in paths[:1]:  # what a broken layer would score
        wrong = errors(model, json.loads(path.read_text())[:1])
        records.note(f"control:{name}", wrong_experts=wrong)


@torch.no_grad()
def main(records: Records, names: list[str]) -> None:
    bases = {name: "bf16" if name in _QUANTIZED else name for name in names}
    plain: dict[str, torch.nn.Module] = {}
    try:
        for name, base in bases.items():
            if base not in plain:
                plain[base] = write_plain(records.work / base, base)
            if name in _QUANTIZED:
                write_quantized(records.work / name, name, records.work / base)
            records.mark(f"{name} written")
    finally:
        for name in names:  # so that no job waits in vain
            records.mark(f"{name} written")
    torch.cuda.empty_cache()
    sys.stdin.read()
    for name, base in bases.items():
        score(records, name, in_fp32(plain[base], name))


if __name__ == "__main__":
    main(Records(*map(Path, sys.argv[1:3])), sys.argv[3:])
