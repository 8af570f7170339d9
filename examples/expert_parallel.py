"""Generate text with a model's experts spread over ranks. Each rank answers its own prompt.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL where each rank has a GPU, and otherwise gloo on the CPU.
"""

import argparse
import os

import torch
from torch import distributed
from transformers import AutoTokenizer

import moekit

PROMPTS = (
    "What is the capital of France?",
    "In one sentence, name the largest planet of the solar system.",
    "What is a mixture of experts?",
    "Write a haiku about rain.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dispatch", default="all-to-all")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, dtype = torch.device("cuda", int(os.environ["LOCAL_RANK"])), torch.bfloat16
        torch.cuda.set_device(device)
        distributed.init_process_group("nccl")
    else:
        device, dtype = torch.device("cpu"), torch.float32
        distributed.init_process_group("gloo")
    rank = distributed.get_rank()

    parallel = moekit.Parallel(expert_group=distributed.group.WORLD, dispatch=arguments.dispatch)
    model = moekit.load_model(arguments.model, device=device, dtype=dtype, parallel=parallel)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    layers = [module for module in model.modules() if isinstance(module, moekit.MoE)]
    distributed.barrier()  # loading can take one rank longer than the layers' timeout

    prompt = PROMPTS[rank % len(PROMPTS)]
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)
    # With synced_gpus, a rank that has finished keeps serving its experts to the others.
    output = model.generate(
        **inputs, max_new_tokens=arguments.max_new_tokens, do_sample=False, synced_gpus=True
    )
    for layer in layers:
        layer.check()
        layer.close()

    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    held = layers[0].experts.num_experts
    print(f"rank {rank} holds {held} experts a layer. {prompt} {answer}\n", end="", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
