"""The arguments and loading steps that several commands share."""

import codecs
import enum
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moekit.checkpoints.families import text_config
from moekit.checkpoints.hosts import find_host, import_transformers, one_line
from moekit.checkpoints.hub import small_files
from moekit.checkpoints.layers import Model, Request, as_device, weight_format
from moekit.checkpoints.models import build_model
from moekit.errors import MoEError
from moekit.formats.format import GROUP_SIZES, WEIGHT_FORMATS, Format
from moekit.options import Options
from moekit.progress import progress_bar

FORMATS = ", ".join(WEIGHT_FORMATS)


class Precision(enum.StrEnum):
    bfloat16 = enum.auto()
    float16 = enum.auto()
    float32 = enum.auto()


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A checkpoint folder or a hub id.")
]
DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="a GPU if there is one")
]
DtypeOption = Annotated[
    Precision | None,
    typer.Option(help="Of activations and plain weights.", show_default="the checkpoint's"),
]
QuantizeOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help=f"Quantize the routed experts to {FORMATS}.")
]
GroupOption = Annotated[
    int | None, typer.Option(help="32, 64 or 128: the group of int4 or int8, or fp8-block's side.")
]
ZeroPointsOption = Annotated[bool, typer.Option("--zero-points", help="Asymmetric int4.")]
BackendOption = Annotated[str, typer.Option(help="auto, triton, cpu or reference.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def choose_device(name: str | None) -> torch.device:
    device = as_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "meta":
        raise MoEError("device is 'meta'; expected one that holds values, such as cpu or cuda")
    return device


def choose_format(model: Model, name: str, group: int | None, zero_points: bool) -> Format:
    """INT4's group is by default the largest that divides the experts' sizes."""
    if name == "int4" and group is None:
        sizes = model.architecture.shape("up")
        fits = [size for size in GROUP_SIZES if not any(one % size for one in sizes)]
        group = max(fits, default=GROUP_SIZES[0])
    return Format(name, group=group, zero_points=zero_points)


def open_model(source: str, *, headers_only: bool = False) -> Model:
    """Without the hub's notices, which would bury a one-line error."""
    from huggingface_hub import logging

    logging.set_verbosity_error()
    return Model(source, headers_only=headers_only)


def load_tokenizer(model: Model) -> Any:
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    folder = model.tensors.folder
    # With no files to read, transformers makes a tokenizer that has no vocabulary.
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise MoEError(f"{folder} has no tokenizer; expected tokenizer.json beside config.json")
    try:
        with _without_byte_order_marks(folder) as clean:
            return transformers.AutoTokenizer.from_pretrained(
                clean, config=find_host(model.tensors.config)[1], trust_remote_code=False
            )
    except MoEError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise MoEError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error


def tokenize(
    tokenizer: Any, text: str, *, as_chat: bool = False, earlier: Sequence[str] = ()
) -> torch.Tensor:
    """`[1, tokens]` ids. With `as_chat`, of a user's turn, if the tokenizer has a template.

    `earlier` holds the turns before it: the user's and the model's, in turn.
    """
    texts = [*earlier, text]
    try:
        if as_chat and tokenizer.chat_template:
            roles = itertools.cycle(("user", "assistant"))
            turns = [{"role": next(roles), "content": one} for one in texts]
            return tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )["input_ids"]
        return tokenizer("\n".join(texts), return_tensors="pt")["input_ids"]
    except Exception as error:  # a template can raise anything
        raise MoEError(
            "the tokenizer failed; check tokenizer_config.json and the chat template: "
            f"{one_line(error)}"
        ) from error


def require_in_vocabulary(model: Model, ids: torch.Tensor) -> None:
    """A tokenizer may have gained tokens that the model has no embedding for."""
    size = text_config(model.tensors.config).get("vocab_size")
    if isinstance(size, int) and ids.numel() and (largest := int(ids.max())) >= size:
        raise MoEError(
            f"the tokenizer gave token {largest}, but the model's vocab_size is {size}; "
            f"check that the tokenizer in {model.tensors.folder} is this model's"
        )


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """`folder`, or a clean copy of its small files: transformers rejects the marks."""
    files = {path.name: path.read_bytes() for path in small_files(folder)}
    if not any(data.startswith(codecs.BOM_UTF8) for data in files.values()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, data in files.items():
            Path(copy, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)


def make_request(
    model: Model,
    device: str | None,
    dtype: Precision | None,
    quantize: Format | str | None,
    options: Options,
) -> Request:
    first = model.architecture.moe_layers[0]
    return Request(
        quantize=weight_format(quantize),
        device=choose_device(device),
        dtype=model.dtype(first) if dtype is None else getattr(torch, dtype.value),
        options=options,
    )


def load_quietly(model: Model, request: Request) -> Any:
    model.tensors.check_shards()  # which downloads them, with the hub's bars
    logging = import_transformers().logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with progress_bar("Loading") as progress:
        return build_model(model, request, progress)


def print_rows(rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        print(f"{label:{width}}  {value}")


def format_bytes(size: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size / 2**10:.2f} KiB"
