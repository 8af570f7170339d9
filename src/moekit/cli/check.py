"""`moekit check`."""

import codecs
import dataclasses
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moekit.cli import common
from moekit.errors import MoEError
from moekit.experts import Experts
from moekit.layer import MoE
from moekit.options import Options

VERSION = 1  # of the JSON's keys
SAMPLE = Path(__file__).with_name("sample.txt")
# Longer texts run in windows of this many tokens, each with no memory of the last.
WINDOW = 1024


def check(
    model: common.ModelArgument,
    quantize: Annotated[str, typer.Option(metavar="FORMAT", help=f"One of {common.FORMATS}.")],
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="What to measure on.", show_default="prose and code"),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to use.")] = WINDOW,
    input_format: Annotated[
        str, typer.Option(help="Round the experts' activations too, as to fp8-token.")
    ] = "none",
    device: common.DeviceOption = None,
    dtype: Annotated[
        common.Precision | None,
        typer.Option(
            help="Of activations.", show_default="float32 on a CPU, else the checkpoint's"
        ),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Measure what quantizing a model's experts costs, against the model as it is stored.

    Example: moekit check ibm-granite/granite-3.1-1b-a400m-instruct --quantize nvfp4
    """
    passage = read_text(text or SAMPLE)
    if dtype is None and common.choose_device(device).type == "cpu":
        dtype = common.Precision.float32
    checkpoint = common.open_model(model)
    options = Options(input_format=input_format)
    request = common.make_request(checkpoint, device, dtype, quantize, options)
    all_ids = common.tokenize(common.load_tokenizer(checkpoint), passage)[0]
    if len(all_ids) < 2:
        raise MoEError(f"{text} has {len(all_ids)} token; expected at least 2")
    windows = [ids for ids in all_ids[:max_tokens].split(WINDOW) if len(ids) > 1]

    baseline = dataclasses.replace(request, quantize=None, options=Options(input_format="none"))
    host = common.load_quietly(checkpoint, baseline)
    # As stored: the copy in memory may have been widened to fp32 for the measurement.
    stored_dtype = checkpoint.dtype(checkpoint.architecture.moe_layers[0])
    bytes_before = _expert_bytes(host, stored_dtype)
    expected = list(_predictions(host, windows, "Running the original"))
    del host  # so that the two models are never in memory together
    gc.collect()
    host = common.load_quietly(checkpoint, request)
    found = _predictions(host, windows, f"Running {quantize}")
    result = {
        "version": VERSION,
        "format": quantize,
        "tokens": sum(map(len, windows)),
        **compare(windows, expected, found),
        "expert_bytes": _expert_bytes(host, stored_dtype),
        "original_expert_bytes": bytes_before,
    }
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        common.print_rows(_rows(result, len(all_ids)))


def read_text(path: Path) -> str:
    """The same text, whatever its byte order mark and line endings."""
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        passage = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise MoEError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise MoEError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in passage:
        raise MoEError(f"{path} holds NUL bytes; expected text, saved as UTF-8")
    if not passage.strip():
        raise MoEError(f"{path} is empty; expected some text")
    return passage.replace("\r\n", "\n").replace("\r", "\n")


def _predictions(host: Any, windows: list[torch.Tensor], label: str) -> Iterator[torch.Tensor]:
    """Each window's `[tokens - 1, vocabulary]` log-probabilities of the next token."""
    blocks = [module for module in host.modules() if isinstance(module, MoE)]
    with common.progress_bar(label) as progress:
        steps = iter(range(1, len(blocks) * len(windows) + 1))
        for block in blocks:
            block.register_forward_hook(
                lambda *_: progress(next(steps), len(blocks) * len(windows))
            )
        for ids in windows:
            with torch.inference_mode():
                logits = host(ids[None].to(host.device), use_cache=False).logits
            yield logits[0, :-1].float().log_softmax(-1).cpu()


def compare(
    windows: list[torch.Tensor], expected: list[torch.Tensor], found: Iterator[torch.Tensor]
) -> dict[str, float]:
    totals = torch.zeros(4, dtype=torch.float64)
    for ids, before, after in zip(windows, expected, found, strict=True):
        per_token = (
            (before.exp() * (before - after)).sum(-1),
            before.argmax(-1) == after.argmax(-1),
            -before.gather(1, ids[1:, None]),
            -after.gather(1, ids[1:, None]),
        )
        totals += torch.stack([values.double().sum() for values in per_token])
    divergence, agreement, loss_before, loss_after = totals / sum(len(ids) - 1 for ids in windows)
    if not totals.isfinite().all():
        raise MoEError("the model's output holds NaN or infinity; try --dtype float32")
    return {
        "kl_divergence": float(divergence),
        "top1_agreement": float(agreement),
        "perplexity": float(loss_after.exp()),
        "original_perplexity": float(loss_before.exp()),
    }


def _expert_bytes(host: torch.nn.Module, stored: torch.dtype) -> int:
    return sum(
        tensor.nbytes if experts._keeps_dtype(name) else tensor.numel() * stored.itemsize
        for experts in host.modules()
        if isinstance(experts, Experts)
        for name, tensor in experts.named_buffers()
    )


def _rows(result: dict[str, Any], available: int) -> list[tuple[str, str]]:
    before, after = result["original_perplexity"], result["perplexity"]
    sizes = (common.format_bytes(result[key]) for key in ("original_expert_bytes", "expert_bytes"))
    left_out = f" of {available} (see --max-tokens)" if available > result["tokens"] + 1 else ""
    return [
        ("format", result["format"]),
        ("tokens", f"{result['tokens']}{left_out}"),
        ("KL divergence", f"{result['kl_divergence']:.4f}"),
        ("top-1 agreement", f"{result['top1_agreement']:.1%}"),
        ("perplexity", f"{before:.3f} -> {after:.3f} ({after / before - 1:+.1%})"),
        ("expert memory", " -> ".join(sizes)),
    ]
