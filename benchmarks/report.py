"""Print the tables of docs/speed.md, and draw the chart, from the CSV that compare.py wrote.

python benchmarks/report.py benchmarks/results/speed.csv
"""

import csv
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

GROUPS = {
    "bf16": ("bf16",),
    "FP8, block and tensor": ("fp8-block", "fp8-tensor"),
    "MXFP8, NVFP4, MXFP4, INT4": ("mxfp8", "nvfp4", "mxfp4", "int4"),
}


class Cell(NamedTuple):
    shape: str
    format: str
    suite: str
    tokens: int


Times = dict[Cell, dict[str, float]]  # by contender


def read(path: Path, column: str = "us") -> Times:
    found: Times = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if row[column]:
                cell = Cell(row["shape"], row["format"], row["suite"], int(row["tokens"]))
                found.setdefault(cell, {})[row["contender"]] = float(row[column])
    return found


def as_shipped(contender: str) -> bool:
    return is_peer(contender) and not contender.endswith("-tuned")


def is_peer(contender: str) -> bool:
    return not contender.startswith("moekit")


def ratios(
    times: Times, suite: str, ours: str = "moekit", against: Callable[[str], bool] = as_shipped
) -> dict[Cell, float]:
    """The best of the others' figures divided by ours, wherever there are both."""
    found = {}
    for cell, figures in times.items():
        others = [value for name, value in figures.items() if against(name)]
        if cell.suite == suite and others and ours in figures:
            found[cell] = min(others) / figures[ours]
    return found


def mean(found: dict[Cell, float], keep: Callable[[Cell], bool] = lambda cell: True) -> str:
    values = [value for cell, value in found.items() if keep(cell)]
    return f"{geometric_mean(values):.2f}" if values else ""


def means_by_tokens(found: dict[Cell, float], counts: list[int]) -> list[str]:
    return [mean(found, lambda cell, count=count: cell.tokens == count) for count in counts]


def markdown(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def by_workload(found: dict[Cell, float]) -> str:
    counts = sorted({cell.tokens for cell in found})
    rows = [["Tokens", *map(str, counts), "all"]]
    for key in dict.fromkeys(cell[:2] for cell in found):
        own = {cell: value for cell, value in found.items() if cell[:2] == key}
        rows.append([" ".join(key), *means_by_tokens(own, counts), mean(own)])
    return markdown([*rows, ["all", *means_by_tokens(found, counts), mean(found)]])


def summary(times: Times) -> str:
    by_title, packed = tables(times), list(GROUPS.values())[-1]
    found = by_title["Standard"]
    return markdown(
        [
            ["Cells", "Geometric mean"],
            [f"all {len(found)}", mean(found)],
            ["1 token", mean(found, lambda cell: cell.tokens == 1)],
            ["2048 and 8192 tokens", mean(found, lambda cell: cell.tokens >= 2048)],
            ["bf16 and block FP8", mean(found, lambda cell: cell.format in ("bf16", "fp8-block"))],
            ["MXFP8, NVFP4, MXFP4 and INT4", mean(found, lambda cell: cell.format in packed)],
            ["all, against tuned vLLM too", mean(by_title["Against tuned vLLM too"])],
            ["all, with moekit's tuned files off", mean(by_title["Tuned files off"])],
            ["32 and 2048 tokens, uneven routing", mean(by_title["Uneven routing"])],
            ["the lowest cell", f"{min(found.values()):.2f}" if found else ""],
        ]
    )


def draw(times: Times, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    found = ratios(times, "standard") or ratios(times, "off-grid")
    counts = sorted({cell.tokens for cell in found})
    names = {name for figures in times.values() for name in figures}
    peer = "vLLM" if any(name.startswith("vllm") for name in names) else "transformers"
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (label, formats) in enumerate(GROUPS.items()):
        own = {cell: value for cell, value in found.items() if cell.format in formats}
        heights = means_by_tokens(own, counts)
        places = [place + 0.28 * (index - 1) for place in range(len(counts))]
        bars = axes.bar(places, [float(height or 0) for height in heights], 0.27, label=label)
        axes.bar_label(bars, heights, fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(counts)), list(map(str, counts)))
    axes.set(xlabel="tokens", ylabel=f"best time of {peer} ÷ moekit's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "moekit"}):
        figure.savefig(path, metadata={"Date": None})


def tables(times: Times) -> dict[str, dict[Cell, float]]:
    """Ratios of times, by their titles."""

    def variant(name: str, other: str) -> dict[Cell, float]:
        return ratios(times, "standard", f"moekit-{name}", other.__eq__)

    return {
        "Standard": ratios(times, "standard"),
        "Against tuned vLLM too": ratios(times, "standard", against=is_peer),
        "Tuned files off": ratios(times, "standard", "moekit-untuned"),
        "Uneven routing": ratios(times, "skewed"),
        "Off the grid": ratios(times, "off-grid"),
        "With holes, against the peer without": ratios(times, "standard", "moekit-holes"),
        "Portable, against vLLM's Triton kernel": variant("portable", "vllm-triton"),
        "Portable, against the Hopper kernels": variant("portable", "moekit"),
        "Batch invariant, against vLLM's Triton kernel": variant("invariant", "vllm-triton"),
        "W4A8, against W4A16": variant("w4a8", "moekit"),
        "The deep_gemm backend, against moekit's kernels": variant("deep_gemm", "moekit"),
    }


def write(table: Path) -> None:
    times = read(table)
    print(summary(times))
    memory = {"Peak memory": ratios(read(table, "peak_bytes"), "standard")}
    for title, found in (tables(times) | memory).items():
        if found:
            print(f"\n{title}\n\n{by_workload(found)}")
    if not any(ratios(times, suite) for suite in ("standard", "off-grid")):
        return
    if importlib.util.find_spec("matplotlib"):
        draw(times, table.with_suffix(".svg"))
    else:
        print("\nNo chart was drawn, as matplotlib is not installed.")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
