"""A random-weight Qwen3-30B-A3B under transformers: its default experts against moekit's.

    python benchmarks/transformers_model.py [--layers 48]

Times are wall-clock medians of whole eager calls, taken in turns on one model. Decode is timed
inside `generate`, where transformers may switch to the experts that suit one token.
"""

import argparse
import statistics
import time

import torch
import transformers

import moekit

PREFILL, PROMPT, STEPS, ROUNDS = 2048, 16, 32, 5


def qwen3_config(layers: int) -> transformers.Qwen3MoeConfig:
    return transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )


def build(layers: int, device: torch.device) -> transformers.PreTrainedModel:
    config = qwen3_config(layers)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Or attention's output would swamp the embeddings, and all tokens would choose alike.
    model.get_input_embeddings().weight.normal_()
    return model.eval()


def now() -> float:
    torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


def prefill(model: transformers.PreTrainedModel, ids: torch.Tensor) -> float:
    start = now()
    model(ids, logits_to_keep=1)
    return now() - start


def decode(model: transformers.PreTrainedModel, ids: torch.Tensor) -> float:
    moments = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        moments.append(now())
        return scores

    model.generate(
        ids[:, :PROMPT],
        max_new_tokens=STEPS + 1,
        do_sample=False,
        logits_processor=transformers.LogitsProcessorList([note]),
    )
    return (moments[-1] - moments[0]) / (len(moments) - 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=48, help="all 48 take 61 GB")
    layers = parser.parse_args().layers
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    moekit.register_with_transformers()
    model = build(layers, torch.device("cuda"))
    ids = torch.randint(model.config.vocab_size, (1, PREFILL), device="cuda")
    names = (default := model.config._experts_implementation, "moekit")

    block, outputs = model.model.layers[0].mlp, []
    for name in names:
        model.set_experts_implementation(name)
        outputs.append(block(model.get_input_embeddings()(ids)).float())
    error = float((outputs[1] - outputs[0]).norm() / outputs[0].norm())
    if not error < 1e-2:
        raise SystemExit(f"the two disagree on the first block: relative error {error:.3g}")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", end=", ")
    print(f"transformers {transformers.__version__}, {layers} layers, block error {error:.1e}")
    print(f"| | {default}, ms | moekit, ms | speed-up |\n|---|---|---|---|")
    for label, measure in ((f"prefill, {PREFILL} tokens", prefill), ("decode, a token", decode)):
        times = {name: [] for name in names}
        for _ in range(1 + ROUNDS):
            for name in names:
                model.set_experts_implementation(name)
                times[name].append(measure(model, ids))
        # The first round compiles.
        theirs, ours = (statistics.median(times[name][1:]) for name in names)
        print(f"| {label} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
