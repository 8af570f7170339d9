"""Time Granite's 24 MoE blocks on the CPU: moekit against transformers' own implementations.

    python benchmarks/cpu.py [--dtype bfloat16] [--quantize fp8-block int4]

docs/cpu.md gives the method and the results.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parent.parent / "LICENSE"
PREFILL_TOKENS = 256
# One thread's CPU time is its time on an idle machine, so other processes do not disturb it.
clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
Block = Callable[[torch.Tensor], torch.Tensor]


def load(dtype: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer.block_sparse_moe for layer in model.model.layers]


def text_tokens() -> torch.Tensor:
    words = " ".join(TEXT.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt").input_ids
    return tokens[:, :PREFILL_TOKENS]


def record_inputs(model: torch.nn.Module) -> list[torch.Tensor]:
    """What each block receives on real text, so that the routing is as uneven as in use."""
    inputs: list[torch.Tensor] = []
    hooks = [
        block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        for block in blocks_of(model)
    ]
    model(text_tokens())
    for hook in hooks:
        hook.remove()
    return inputs


def through_transformers(block: torch.nn.Module, implementation: str) -> Block:
    def run(x: torch.Tensor) -> torch.Tensor:
        block.experts.config._experts_implementation_internal = implementation
        return block(x)

    return run


def whole(model: torch.nn.Module, blocks: list[Block], cache: Cache | None = None) -> Block:
    """A step of the model with these blocks. The cache keeps its length."""

    def run(tokens: torch.Tensor) -> torch.Tensor:
        for layer, block in zip(model.model.layers, blocks, strict=True):
            layer.block_sparse_moe = block
        logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
        if cache is not None:
            cache.crop(-tokens.shape[1])
        return logits

    return run


def listed(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {milliseconds:.1f} ms" for name, milliseconds in times.items())


def measure(
    sides: dict[str, list[Block]], inputs: list[torch.Tensor], rounds: int
) -> dict[str, float]:
    """Milliseconds for all blocks, from each block's fastest round.

    The sides take turns by whole passes, so that no block finds its weights in the cache.
    """
    fastest = {name: [float("inf")] * len(inputs) for name in sides}
    for _ in range(rounds):
        for name, blocks in sides.items():
            for index, (block, x) in enumerate(zip(blocks, inputs, strict=True)):
                start = clock()
                block(x)
                fastest[name][index] = min(fastest[name][index], clock() - start)
    return {name: 1000 * sum(times) for name, times in fastest.items()}


def compare(
    blocks: list[torch.nn.Module], patched: list[Block], inputs: list[torch.Tensor], rounds: int
) -> str:
    # batched_mm copies an expert for each route: 6 GB a block for this prefill in bfloat16.
    names = ["eager", "grouped_mm", *(["batched_mm"] if inputs[0].shape[1] == 1 else [])]
    sides = {name: [through_transformers(block, name) for block in blocks] for name in names}
    sides["moekit"] = patched
    expected, found = (sides[name][0](inputs[0]).float() for name in ("eager", "moekit"))
    error = (found - expected).norm() / expected.norm()
    times = measure(sides, inputs, rounds)
    speedup = min(times[name] for name in names) / times["moekit"]
    return f"{listed(times)}: {speedup:.2f}x the best (relative L2 difference {error:.0e})"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--dtype", nargs="*", choices=dtypes, default=dtypes)
    parser.add_argument("--quantize", nargs="+", default=[], help="also time these formats")
    parser.add_argument("--rounds", type=int, default=3, help="of prefill; decode gets 5x as many")
    arguments = parser.parse_args()

    recorded = record_inputs(load("float32"))
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {capability}, {torch.get_num_threads()} threads")

    def phases(dtype: torch.dtype) -> list[tuple[str, list[torch.Tensor], int]]:
        return [
            ("prefill", [x.to(dtype) for x in recorded], arguments.rounds),
            ("decode", [x[:, -1:].to(dtype) for x in recorded], 5 * arguments.rounds),
        ]

    for dtype in arguments.dtype:
        model = load(dtype)
        # The patched layers borrow the blocks' weights, so both sides read the same memory.
        blocks, patched = blocks_of(model), blocks_of(moekit.patch(model))
        for phase, inputs, rounds in phases(model.dtype):
            print(f"{dtype} {phase}: {compare(blocks, patched, inputs, rounds)}", flush=True)
    if not arguments.quantize:
        return
    model = moekit.patch(load("bfloat16"))
    sides = {"bfloat16": blocks_of(model)}
    for format in arguments.quantize:
        sides[format] = blocks_of(moekit.patch(load("bfloat16"), quantize=format))
    for phase, inputs, rounds in phases(torch.bfloat16):
        print(f"blocks, {phase}: {listed(measure(sides, inputs, rounds))}", flush=True)
    prompt = text_tokens()
    models = {name: [whole(model, blocks)] for name, blocks in sides.items()}
    print(f"model, prefill: {listed(measure(models, [prompt], arguments.rounds))}", flush=True)
    cache = model(prompt[:, :-1], logits_to_keep=1).past_key_values
    models = {name: [whole(model, blocks, cache)] for name, blocks in sides.items()}
    times = measure(models, [prompt[:, -1:]], 10 * arguments.rounds)
    print(f"model, decode: {listed(times)}", flush=True)


if __name__ == "__main__":
    main()
