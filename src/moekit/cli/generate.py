"""`moekit generate`."""

import dataclasses
import time
from typing import Annotated, Any

import torch
import typer

from moekit.checkpoints.hosts import import_transformers
from moekit.cli import common
from moekit.errors import MoEError
from moekit.experts import Experts, backend_of
from moekit.formats.weights import format_name
from moekit.options import Options


def generate(
    model: common.ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask the model.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 256,
    quantize: common.QuantizeOption = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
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
) -> None:
    """Stream a model's answer to a prompt, then print its speed and backend.

    Example: moekit generate ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?"
    """
    if not prompt.strip():
        raise MoEError("PROMPT is empty; expected some text")
    # Python gives the bytes of an argument that it cannot decode as lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise MoEError("PROMPT holds bytes that are not text; expected UTF-8")
    checkpoint = common.open_model(model)
    tokenizer = common.load_tokenizer(checkpoint)
    request = common.make_request(checkpoint, device, dtype, quantize, Options(backend=backend))
    if gpu_experts is not None:
        if request.device.type == "cpu":
            raise MoEError("--gpu-experts needs a GPU, but the model is to run on the CPU")
        if gpu_experts > (total := checkpoint.architecture.num_experts):
            raise MoEError(f"--gpu-experts is {gpu_experts}; expected at most {total}")
        request = dataclasses.replace(request, gpu_experts=gpu_experts)
    ids = common.tokenize(tokenizer, prompt, as_chat=not raw).to(request.device)
    common.require_in_vocabulary(checkpoint, ids)
    host = common.load_quietly(checkpoint, request)
    running = _describe(host)
    streamer = _TimedStreamer(tokenizer)
    with torch.inference_mode():
        host.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=streamer,
        )
    print(f"\n{streamer.speed()}; {running}")


class _TimedStreamer:
    """Prints text as it comes. `generate` hands over the prompt first, then each new token."""

    def __init__(self, tokenizer: Any) -> None:
        self.printer = import_transformers().TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.printer.put(ids)

    def end(self) -> None:
        self.printer.end()

    def speed(self) -> str:
        start, first, *later = self.times
        if not later:
            return f"1 token, {1 / (first - start):.1f} tokens/s"
        rate = len(later) / (later[-1] - first)
        return (
            f"{len(later) + 1} tokens, {rate:.1f} tokens/s after {first - start:.1f} s to the first"
        )


def _describe(host: torch.nn.Module) -> str:
    backends = [backend_of(module) for module in host.modules() if isinstance(module, Experts)]
    kinds = (
        f"{one.name} ({format_name(one.description.up)} on {one.description.device})"
        for one in backends
    )
    return f"backend: {', '.join(dict.fromkeys(kinds))}"
