"""`moekit bench`."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moekit.backends.triton.availability import on_device
from moekit.cli import common, targets
from moekit.errors import MoEError
from moekit.measuring.figures import measure, measure_block
from moekit.measuring.timing import measure_ceilings
from moekit.measuring.workloads import TOKENS, random_layer
from moekit.progress import progress_bar

VERSION = 1  # of the JSON's keys
_CPU_TOKENS = (1, 8, 32, 128)
_COLUMNS = {
    "tokens": ("tokens", "d"),
    "microseconds": ("µs", ".1f"),
    "teraflops": ("TFLOP/s", ".3g"),
    "gigabytes_per_second": ("GB/s", ".0f"),
    "over_floor": ("÷ floor", ".2f"),
    "error": ("error", ".1e"),
    "block_microseconds": ("block µs", ".1f"),
}


def bench(
    target: targets.TargetArgument = "granite-1b",
    format: targets.FormatOption = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="Token counts, with commas between them.",
            show_default="1 to 8192; on a CPU, 1 to 128",
        ),
    ] = None,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the times, as .svg, .png or .pdf.")
    ] = None,
) -> None:
    """Time one layer's routed experts, on random weights, against what this device can do.

    "block" is the whole block: with the router's projection and any shared expert.

    Example: moekit bench qwen3-30b --format fp8-block --tokens 1,32,2048
    """
    where = common.choose_device(device)
    usual = TOKENS if where.type == "cuda" else _CPU_TOKENS
    counts = usual if tokens is None else targets.token_counts(tokens)
    workload = targets.workload_of(target, format)
    if plot is not None:
        _check_plot(plot)
    rows = []
    with on_device(where), progress_bar("Timing") as progress:
        ceilings, layer = measure_ceilings(where, workload.dtype), random_layer(workload, where)
        for count in counts:
            routed = measure(workload, layer, count, ceilings)._asdict()
            rows.append(routed | {"block_microseconds": measure_block(workload, layer, count)})
            progress(len(rows), len(counts))
    report = {
        "version": VERSION,
        "layer": str(workload),
        "device": torch.cuda.get_device_name(where) if where.type == "cuda" else where.type,
        "ceilings": ceilings._asdict(),
        "rows": rows,
    }
    print(json.dumps(report, indent=2) if as_json else _table(report))
    if plot is not None:
        _draw(report, plot)


def _table(report: dict[str, Any]) -> str:
    ceilings = report["ceilings"]
    lines = [
        f"{report['layer']}, on {report['device']}, which reads {ceilings['bytes_read'] / 1e9:.0f} "
        f"GB/s and multiplies at {ceilings['operations'] / 1e12:.3g} TFLOP/s",
        "".join(f"{title:>10}" for title, _ in _COLUMNS.values()) + "  kernel",
    ]
    for row in report["rows"]:
        cells = (f"{row[key]:10{style}}" for key, (_, style) in _COLUMNS.items())
        lines.append(f"{''.join(cells)}  {row['kernel']}")
    return "\n".join(lines)


def _check_plot(path: Path) -> None:
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise MoEError(f"--plot is {path}; expected a .svg, .png or .pdf in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        raise MoEError("--plot needs matplotlib: pip install 'moekit[plot]'")


def _draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, rows = figure.subplots(), report["rows"]
    tokens = [row["tokens"] for row in rows]
    axes.loglog(tokens, [row["microseconds"] for row in rows], "o-", label="moekit")
    axes.loglog(tokens, [row["floor_microseconds"] for row in rows], "--", label="floor")
    axes.set(xlabel="tokens", ylabel="µs", title=f"{report['layer']}\n{report['device']}")
    axes.legend()
    figure.savefig(path)
