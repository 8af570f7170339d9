"""The expert cache against the bus: one layer, or a random-weight model within a memory budget.

    python benchmarks/expert_cache.py layer [--slots 32]
    python benchmarks/expert_cache.py qwen3-30b --gpu-memory 8GB
    python benchmarks/expert_cache.py gpt-oss-120b --gpu-memory 16GB [--layers 8]

With fewer layers, each still gets only the slots that the whole model has room for. The
allocator is capped at the budget, which takes PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.
"""

import argparse
import copy

import torch
import transformers
from generate import PROMPT, ROUNDS, Clock
from transformers_model import qwen3_config

import moekit
from moekit.caching.budget import Footprint, bus_rate
from moekit.caching.experts import cache_counts, cache_experts
from moekit.cli.gpu_memory import parse_size
from moekit.measuring.accuracy import relative_error
from moekit.measuring.timing import time_calls
from moekit.measuring.workloads import SHAPES, Workload, random_batches, random_layer

DEVICE, TOKENS = torch.device("cuda", 0), 64
MODELS = {
    "qwen3-30b": (qwen3_config(48), "int4"),
    "gpt-oss-120b": (transformers.GptOssConfig(), "mxfp4"),
}


def experts_bytes(layer: moekit.MoE) -> int:
    return sum(tensor.nbytes for tensor in layer.experts.buffers())


def time_layer(slots: int) -> None:
    workload, rate = Workload.named(SHAPES["qwen3-30b"], "int4"), bus_rate(DEVICE)
    whole, experts = random_layer(workload, DEVICE), workload.shape.experts
    cached = moekit.MoE(whole.router, whole.experts, expert_cache=slots)
    copying = experts_bytes(whole) / experts / rate * 1e6
    print(f"{workload}, {slots} slots; the bus copies {rate / 1e9:.1f} GB/s", flush=True)

    def time(layer: moekit.MoE, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
        x, logits = batches[0]
        error = relative_error(layer(x, logits=logits), whole(x, logits=logits))
        assert error < 1e-2, error
        return time_calls(lambda x, logits: layer(x, logits=logits), batches, DEVICE, 5)

    batches = random_batches(workload, 1, DEVICE)
    spent, (routes, hits) = time(cached, batches), cache_counts(cached)
    misses = workload.shape.top_k * (1 - hits / routes)
    print(f"1 token, {misses:.2f} misses: {spent:.0f} us, {spent / misses / copying:.2f}x copying")
    # Both layers are kept to the same experts, so that L2 serves them alike.
    within = [
        (x, logits - 100 * (torch.arange(experts) >= slots).to(DEVICE)) for x, logits in batches
    ]
    print(f"1 token, no miss: {time(cached, within):.1f} us; no cache: {time(whole, within):.1f}")
    for tokens in (512, 8192):
        spent = time(cached, random_batches(workload, tokens, DEVICE))
        ratio = spent / (experts - slots) / copying
        print(f"{tokens} tokens: {spent / 1e3:.2f} ms, {ratio:.2f}x copying", flush=True)


def time_model(name: str, budget: int, layers: int | None) -> None:
    config, format = copy.deepcopy(MODELS[name])
    shape, all_layers = SHAPES[name], config.num_hidden_layers
    layers = layers or all_layers
    # The real experts never exist unpacked: thin ones hold their place until the model is patched.
    config.update({"num_hidden_layers": layers, "moe_intermediate_size": 8, "intermediate_size": 8})
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()
    source = random_layer(Workload.named(shape, format), DEVICE)
    blocks = [one for one in moekit.patch(model).modules() if isinstance(one, moekit.MoE)]
    every, first = (
        sum(one.nbytes for one in part.parameters()) for part in (model, model.model.layers[0])
    )
    attention = 4 * config.num_key_value_heads * config.head_dim * (PROMPT + TOKENS) * all_layers
    footprint = Footprint(
        experts=shape.experts,
        top_k=shape.top_k,
        layer_bytes=(experts_bytes(source),) * all_layers,
        other_bytes=every
        + (all_layers - layers) * first
        + attention
        + source.workspace_bytes(PROMPT),
    )
    slots = footprint.slots_within(budget)
    source.cpu()
    torch.cuda.empty_cache()  # or the slots would split the blocks that quantizing left behind
    for block in blocks:
        block.experts = cache_experts(source.experts, slots, shape.top_k, DEVICE)
    del source
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((budget - outside) / total)
    print(f"{name}, {format}, {layers} of {all_layers} layers, {slots} slots", flush=True)
    ids = torch.randint(config.vocab_size, (1, PROMPT), device=DEVICE)
    for _ in range(1 + ROUNDS):
        clock, before = Clock(), cache_counts(model)
        # Sampled, since a greedy answer soon repeats itself and then never misses.
        moekit.generate(model, ids, max_new_tokens=TOKENS, do_sample=True, top_k=0, streamer=clock)
        routes, hits = (now - then for now, then in zip(cache_counts(model), before, strict=True))
        print(
            f"{clock.rate:.1f} tokens/s, first after {clock.wait:.2f} s, {hits / routes:.0%} hits, "
            f"{(total - torch.cuda.mem_get_info()[0]) / 1e9:.2f} GB of the GPU in use",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=["layer", *MODELS])
    parser.add_argument("--slots", type=int, default=32, help="of the layer")
    parser.add_argument("--gpu-memory", type=parse_size, default="8GB", help="for a model")
    parser.add_argument("--layers", type=int, help="of a model")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if arguments.target == "layer":
        time_layer(arguments.slots)
    else:
        time_model(arguments.target, arguments.gpu_memory, arguments.layers)


if __name__ == "__main__":
    main()
