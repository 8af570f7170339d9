"""Tokens a second of a random-weight Qwen3-30B-A3B at batch 1, from a CUDA graph and eagerly.

    python benchmarks/generate.py [--layers 48] [--quantize int4]

The rate is that of the tokens after the first, by wall time, as the command reports it.
"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers_model import build

import moekit

PROMPT, EAGER_TOKENS, TOKENS, ROUNDS = 32, 32, 256, 3


class Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        start, _, first, *later = self.times
        self.rate, self.wait = len(later) / (later[-1] - first), first - start


def report(name: str, generate: Callable[..., object], tokens: int) -> None:
    clocks = []
    for _ in range(1 + ROUNDS):
        clocks.append(Clock())
        generate(max_new_tokens=tokens, do_sample=False, streamer=clocks[-1])
    cold, *warm = clocks
    rates = ", ".join(f"{clock.rate:.1f}" for clock in warm)
    print(f"{name}: {rates} tokens/s; first after {warm[-1].wait:.2f} s, cold {cold.wait:.1f} s")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=48, help="all 48 take 61 GB")
    parser.add_argument("--quantize", help="a format for the routed experts")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    model = moekit.patch(build(arguments.layers, torch.device("cuda")), quantize=arguments.quantize)
    ids = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.layers} layers")
    report("moekit.generate", lambda **more: moekit.generate(model, ids, **more), TOKENS)
    report("model.generate", lambda **more: model.generate(ids, **more), EAGER_TOKENS)


if __name__ == "__main__":
    main()
