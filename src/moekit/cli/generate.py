"""`moekit generate`."""

import dataclasses
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any

import torch
import typer

from moekit import generation
from moekit.caching.experts import cache_counts
from moekit.checkpoints.footprint import footprint_of
from moekit.checkpoints.hosts import import_transformers
from moekit.cli import common
from moekit.cli.gpu_memory import (
    USUAL_LENGTH,
    USUAL_PROMPT,
    GpuMemoryOption,
    is_gpu,
    parse_size,
    with_cache,
)
from moekit.errors import MoEError, require_number
from moekit.experts import Experts, backend_of
from moekit.formats.weights import format_name
from moekit.options import Options
from moekit.progress import progress_bar


def generate(
    model: common.ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="What to ask the model. Without it: stdin, or on a terminal a conversation.",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 256,
    quantize: common.QuantizeOption = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="Sample at this temperature.", show_default="greedy"),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Sample among the likeliest tokens that add up to this."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    gpu_experts: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Keep N experts of a layer on the GPU, and run the rest on the CPU.",
        ),
    ] = None,
    device: common.DeviceOption = None,
    dtype: common.DtypeOption = None,
    backend: common.BackendOption = "auto",
    gpu_memory: GpuMemoryOption = None,
) -> None:
    """Stream a model's answer to a prompt, then print its speed and backend.

    Example: moekit generate ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?"
    """
    sampling = _sampling(temperature, top_k, top_p)
    budget = None if gpu_memory is None else parse_size(gpu_memory)
    if gpu_memory is not None and gpu_experts is not None:
        raise MoEError("--gpu-memory and --gpu-experts were both given; expected at most one")
    is_conversation = prompt is None and sys.stdin.isatty()
    if prompt is not None:
        _require_text("PROMPT", prompt)
    elif not is_conversation:
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        _require_text("stdin", prompt)
    checkpoint = common.open_model(model)
    tokenizer = common.load_tokenizer(checkpoint)
    request = common.make_request(checkpoint, device, dtype, quantize, Options(backend=backend))
    for name, value in (("--gpu-experts", gpu_experts), ("--gpu-memory", gpu_memory)):
        if value is not None and not is_gpu(request.device):
            raise MoEError(f"{name} needs a GPU, but the model is to run on the CPU")
    if gpu_experts is not None:
        if gpu_experts > (total := checkpoint.architecture.num_experts):
            raise MoEError(f"--gpu-experts is {gpu_experts}; expected at most {total}")
        request = dataclasses.replace(request, gpu_experts=gpu_experts)
    turns: list[str] = []

    def tokenize(text: str) -> torch.Tensor:
        ids = common.tokenize(tokenizer, text, as_chat=not raw, earlier=turns)
        common.require_in_vocabulary(checkpoint, ids)
        return ids.to(request.device)

    # A tokenizer that fails does so before the model is loaded.
    tokens = USUAL_PROMPT if prompt is None else tokenize(prompt).shape[1]
    if gpu_experts is None and is_gpu(request.device):
        length = max(tokens + max_new_tokens, USUAL_LENGTH if prompt is None else 0)
        headers = common.open_model(model, headers_only=True)
        request = with_cache(request, footprint_of(headers, request, tokens, length), budget)
    host = common.load_quietly(checkpoint, request)
    running = _describe(host)
    torch.seed() if seed is None else torch.manual_seed(seed)
    for text in _typed_turns() if prompt is None else [prompt]:
        ids, before = tokenize(text), cache_counts(host)
        with torch.inference_mode(), _TimedStreamer(tokenizer) as streamer:
            output = generation.generate(
                *(host, ids),
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                num_beams=1,
                streamer=streamer,
                **sampling,
            )
        routes, hits = (now - then for now, then in zip(cache_counts(host), before, strict=True))
        hit_rate = f"; cache hits: {hits / routes:.0%}" if routes else ""
        print(f"\n{streamer.speed()}; {running}{hit_rate}")
        turns += [text, tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)]


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """A setting that is not given is off, whatever the checkpoint suggests."""
    for name, value in (("--temperature", temperature), ("--top-p", top_p)):
        if value is not None:
            require_number(name, value)
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return {"do_sample": False}
    top_p = 1.0 if top_p is None else top_p
    return {
        "do_sample": True,
        "temperature": temperature or 1.0,
        "top_k": top_k or 0,
        "top_p": top_p,
    }


def _require_text(name: str, text: str) -> None:
    if not text.strip():
        raise MoEError(f"{name} is empty; expected some text")
    # Python gives the bytes that it cannot decode as lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise MoEError(f"{name} holds bytes that are not text; expected UTF-8")


def _typed_turns() -> Iterator[str]:
    print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    while True:
        try:
            line = input("\n> ")
        except EOFError:
            print()
            return
        if line.strip():
            _require_text("the message", line)
            yield line


class _TimedStreamer(ExitStack):
    """Prints text as it comes, and until then shows progress. It gets the prompt first."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self.printer = import_transformers().TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        self.start = time.perf_counter()
        self.times: list[float] = []
        self.enter_context(progress_bar("Reading the prompt and compiling kernels"))

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            self.close()
        self.printer.put(ids)

    def end(self) -> None:
        self.printer.end()

    def speed(self) -> str:
        _, first, *later = self.times
        if not later:
            return f"1 token, {1 / (first - self.start):.1f} tokens/s"
        rate, wait = len(later) / (later[-1] - first), first - self.start
        return f"{len(later) + 1} tokens, {rate:.1f} tokens/s after {wait:.1f} s to the first"


def _describe(host: torch.nn.Module) -> str:
    backends = [backend_of(module) for module in host.modules() if isinstance(module, Experts)]
    kinds = (
        f"{one.name} ({format_name(one.description.up)} on {one.description.device})"
        for one in backends
    )
    return f"backend: {', '.join(dict.fromkeys(kinds))}"
