"""`moekit check`."""

import codecs
import dataclasses
import gc
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moekit.checkpoints.families import text_config
from moekit.checkpoints.layers import Model
from moekit.cli import common
from moekit.errors import MoEError, require_choice
from moekit.experts import Experts, description_of
from moekit.formats.format import WEIGHT_FORMATS
from moekit.formats.weights import format_name
from moekit.layer import MoE
from moekit.options import Options
from moekit.progress import progress_bar

VERSION = 1  # of the JSON's keys
SAMPLE = Path(__file__).with_name("sample.txt")
# Longer texts run in windows of this many tokens, each with no memory of the last.
WINDOW = 1024
FIRST_READ = 1 << 16  # characters; a tokenizer takes some 200 bytes for each


def check(
    model: common.ModelArgument,
    quantize: common.QuantizeOption = None,
    group: common.GroupOption = None,
    zero_points: common.ZeroPointsOption = False,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="What MODEL was quantized from.", show_default="MODEL"),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="What to measure on.", show_default="prose and code"),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to use.")] = WINDOW,
    input_format: Annotated[
        str, typer.Option(help="Quantize the experts' activations too, as to fp8-token.")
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
    """Measure what quantizing a model's experts costs, or what it has cost a saved checkpoint.

    Example: moekit check ibm-granite/granite-3.1-1b-a400m-instruct --quantize nvfp4
    """
    if quantize is not None:
        require_choice("--quantize", quantize, WEIGHT_FORMATS)
    elif group is not None or zero_points:
        raise typer.BadParameter("--group and --zero-points need --quantize")
    elif original is None:
        raise typer.BadParameter("give --quantize FORMAT, or --original for a saved checkpoint")
    passages = _growing_passages(text or SAMPLE)
    passages = itertools.chain([next(passages)], passages)  # so that a bad file is refused first
    if dtype is None and common.choose_device(device).type == "cpu":
        dtype = common.Precision.float32
    candidate = common.open_model(model)
    reference = candidate if original is None else common.open_model(original)
    _require_same_shape(candidate, reference)
    format = common.choose_format(candidate, quantize, group, zero_points) if quantize else None
    request = common.make_request(
        reference, device, dtype, format, Options(input_format=input_format)
    )
    ids, available = _first_tokens(common.load_tokenizer(reference), passages, max_tokens)
    if len(ids) < 2:
        raise MoEError(f"{text} has {len(ids)} token; expected at least 2")
    common.require_in_vocabulary(reference, ids)
    windows = [window for window in ids.split(WINDOW) if len(window) > 1]

    baseline = dataclasses.replace(request, quantize=None, options=Options(input_format="none"))
    host = common.load_quietly(reference, baseline)
    bytes_before = _expert_bytes(host, reference)
    expected = list(_predictions(host, windows, "Running the original"))
    del host  # so that the two models are never in memory together
    gc.collect()
    host = common.load_quietly(candidate, request)
    name = _format_names(host) if format is None else str(format)
    result = {
        "version": VERSION,
        "format": name,
        "tokens": sum(map(len, windows)),
        **compare(windows, expected, _predictions(host, windows, f"Running {name}")),
        "expert_bytes": _expert_bytes(host, candidate),
        "original_expert_bytes": bytes_before,
    }
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        common.print_rows(_rows(result, available))


def _require_same_shape(candidate: Model, reference: Model) -> None:
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        found, expected = (
            text_config(one.tensors.config).get(key) for one in (candidate, reference)
        )
        if found != expected:
            raise MoEError(
                f"{candidate.tensors.name} has a {key} of {found}, and {reference.tensors.name} "
                f"of {expected}; expected one to be quantized from the other"
            )


def _growing_passages(path: Path) -> Iterator[tuple[str, bool]]:
    """Ever longer beginnings of a text, each with whether it is the whole."""
    passage, size = "", FIRST_READ
    try:
        with path.open("rb") as data:
            is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            file = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8-sig")
            while True:
                passage += file.read(size - len(passage))
                is_whole = len(passage) < size
                if "\0" in passage:
                    raise MoEError(f"{path} holds NUL bytes; expected text, saved as UTF-8")
                if is_whole and not passage.strip():
                    raise MoEError(f"{path} is empty; expected some text")
                yield passage, is_whole
                size *= 2
    except OSError as error:
        raise MoEError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise MoEError(f"{path} is not UTF-8; save it as UTF-8") from None


def _first_tokens(
    tokenizer: Any, passages: Iterator[tuple[str, bool]], count: int
) -> tuple[torch.Tensor, int | None]:
    """At most `count`, and how many the text has, if all of it was read."""
    while True:
        passage, is_whole = next(passages)
        ids = common.tokenize(tokenizer, passage)[0]
        # The tokens next to the cut may differ from the whole text's.
        if is_whole or len(ids) >= count + 256:
            return ids[:count], len(ids) if is_whole else None


def _predictions(host: Any, windows: list[torch.Tensor], label: str) -> Iterator[torch.Tensor]:
    """Each window's `[tokens - 1, vocabulary]` log-probabilities of the next token."""
    blocks = [module for module in host.modules() if isinstance(module, MoE)]
    with progress_bar(label) as progress:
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


def _format_names(host: torch.nn.Module) -> str:
    layers = [description_of(one) for one in host.modules() if isinstance(one, Experts)]
    names = (format_name(weight) for layer in layers for weight in (layer.up, layer.down))
    return ", ".join(dict.fromkeys(names))


def _expert_bytes(host: torch.nn.Module, model: Model) -> int:
    """Plain weights count as stored: in memory they may have been widened for the measurement."""
    stored = model.dtype(model.architecture.moe_layers[0])
    return sum(
        tensor.nbytes if experts._keeps_dtype(name) else tensor.numel() * stored.itemsize
        for experts in host.modules()
        if isinstance(experts, Experts)
        for name, tensor in experts.named_buffers()
    )


def _rows(result: dict[str, Any], available: int | None) -> list[tuple[str, str]]:
    before, after = result["original_perplexity"], result["perplexity"]
    sizes = (common.format_bytes(result[key]) for key in ("original_expert_bytes", "expert_bytes"))
    is_cut = available is None or available > result["tokens"] + 1
    left_out = f" of {available or 'a longer text'} (see --max-tokens)" if is_cut else ""
    return [
        ("format", result["format"]),
        ("tokens", f"{result['tokens']}{left_out}"),
        ("KL divergence", f"{result['kl_divergence']:.4f}"),
        ("top-1 agreement", f"{result['top1_agreement']:.1%}"),
        ("perplexity", f"{before:.3f} -> {after:.3f} ({after / before - 1:+.1%})"),
        ("expert memory", " -> ".join(sizes)),
    ]
