"""`moekit quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from moekit.checkpoints.writer import caveats, write_quantized
from moekit.cli import common
from moekit.errors import MoEError, require_choice
from moekit.formats.format import WEIGHT_FORMATS
from moekit.progress import progress_bar


def quantize(
    model: common.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to create.")],
    format: Annotated[str, typer.Option(help=f"One of {common.FORMATS}.")],
    group: common.GroupOption = None,
    zero_points: common.ZeroPointsOption = False,
    fp8_activations: Annotated[
        bool, typer.Option("--fp8-activations", help="Mark an fp8 format W8A8, as vLLM needs.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at OUT.")
    ] = False,
    device: common.DeviceOption = None,
) -> None:
    """Write a checkpoint with the routed experts quantized to a format.

    Example: moekit quantize ibm-granite/granite-3.1-1b-a400m-instruct granite-nvfp4 --format nvfp4
    """
    require_choice("--format", format, WEIGHT_FORMATS)
    if fp8_activations and not format.startswith("fp8"):
        raise MoEError(f"--fp8-activations needs an fp8 format, but --format is {format}")
    place = common.choose_device(device)
    checkpoint = common.open_model(model)
    chosen = common.choose_format(checkpoint, format, group, zero_points)
    with progress_bar("Quantizing") as progress:
        written = write_quantized(
            checkpoint,
            out,
            chosen,
            device=place,
            overwrite=overwrite,
            fp8_activations=fp8_activations,
            progress=progress,
        )
    print(f"Wrote {out}: {common.format_bytes(written.tensor_bytes)}, with {chosen} experts")
    if written.left_out:
        print(f"Left out, as other copies of the weights: {', '.join(written.left_out)}")
    for caveat in caveats(checkpoint, chosen, fp8_activations=fp8_activations):
        print(f"Warning: {caveat}. moekit reads it as it is.")
