"""`moekit quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from moekit.checkpoints.writer import write_quantized
from moekit.cli import common
from moekit.errors import require_choice
from moekit.formats.format import GROUP_SIZES, WEIGHT_FORMATS, Format


def quantize(
    model: common.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to create.")],
    format: Annotated[str, typer.Option(help=f"One of {common.FORMATS}.")],
    group: Annotated[
        int | None,
        typer.Option(
            help="32, 64 or 128: int4's group, or fp8-block's side.",
            show_default="128, or for int4 the largest that fits",
        ),
    ] = None,
    zero_points: Annotated[bool, typer.Option("--zero-points", help="Asymmetric int4.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at OUT.")
    ] = False,
    device: common.DeviceOption = None,
) -> None:
    """Write a compressed-tensors checkpoint with the routed experts rounded to a format.

    Example: moekit quantize ibm-granite/granite-3.1-1b-a400m-instruct granite-nvfp4 --format nvfp4
    """
    require_choice("--format", format, WEIGHT_FORMATS)
    place = common.choose_device(device)
    checkpoint = common.open_model(model)
    if format == "int4" and group is None:
        sizes = checkpoint.architecture.shape("up")
        fits = [size for size in GROUP_SIZES if not any(one % size for one in sizes)]
        group = max(fits, default=GROUP_SIZES[0])
    chosen = Format(format, group=group, zero_points=zero_points)
    with common.progress_bar("Quantizing") as progress:
        size = write_quantized(
            checkpoint, out, chosen, device=place, overwrite=overwrite, progress=progress
        )
    print(f"Wrote {out}: {common.format_bytes(size)}, with {chosen} experts")
    if format == "nvfp4":
        print(
            "Load it with moekit: transformers 5.17 to 5.27 misreads the scales of NVFP4 experts."
        )
