"""`moekit tune`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moekit.backends.triton.availability import on_device, why_unavailable
from moekit.cli import common, targets
from moekit.errors import MoEError
from moekit.measuring import tuner
from moekit.measuring.workloads import SHAPES, STANDARD, Workload
from moekit.progress import progress_bar
from moekit.tuning.files import user_folder


def tune(
    target: targets.TargetArgument,
    format: targets.FormatOption = None,
    tokens: targets.TokensOption = "1,4,8,32,128,256,512,1024,2048,8192",
    out: Annotated[
        Path | None, typer.Option(help="The folder to write to.", show_default="MOEKIT_CONFIG_DIR")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Redo the counts that the file has already.")
    ] = False,
    device: common.DeviceOption = None,
) -> None:
    """Find the fastest tiles for a layer on this GPU. A stopped run goes on where it was.

    The target "standard" is every workload that moekit ships a file for.

    Example: moekit tune olmoe --format fp8-block --out tuned
    """
    counts = targets.token_counts(tokens)
    if target == "standard":
        chosen = [(shape, name) for shape, name in STANDARD if format in (None, name)]
        if not chosen:
            raise MoEError(f"no standard workload has the format {format!r}")
        workloads = [Workload.named(SHAPES[shape], name) for shape, name in chosen]
    else:
        workloads = [targets.workload_of(target, format)]
    if (folder := out or user_folder()) is None:
        raise MoEError("there is no folder to write to; give --out or set MOEKIT_CONFIG_DIR")
    gpu = common.choose_device(device)
    if reason := why_unavailable(gpu):
        raise MoEError(f"only the triton backend is tuned: {reason}")
    folder.mkdir(parents=True, exist_ok=True)

    with on_device(gpu), progress_bar("Tuning") as progress:
        steps = tuner.tune(workloads, counts, folder, gpu, again=again)
        for done, step in enumerate(steps, 1):
            _report(step, first=step.tokens == counts[0], last=step.tokens == counts[-1])
            progress(done, len(workloads) * len(counts))
    if folder != user_folder():
        print(f"Layers use these tiles with MOEKIT_CONFIG_DIR={folder}")


def _report(step: tuner.Step, *, first: bool, last: bool) -> None:
    if first:
        print(step.workload)
    time = "kept" if step.microseconds is None else f"{step.microseconds:.1f} µs"
    print(f"{step.tokens:7} tokens {time:>11}  {step.config}")
    for config, error in step.wrong.items():
        print(f"moekit: rejected {config}, whose error is {error:.3g}", file=sys.stderr)
    if last:
        print(f"Saved in {step.path}")
