"""The comparison's scripts, and that the manual gives their results."""

import csv
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
REPORT = runpy.run_path(str(ROOT / "benchmarks/report.py"))


def test_a_ratio_is_the_best_peers_time_over_ours():
    cell = REPORT["Cell"]("olmoe", "bf16", "standard", 8)
    times = {cell: {"moekit": 10.0, "moekit-untuned": 5.0, "vllm-a": 30.0, "vllm-b": 20.0}}
    assert REPORT["ratios"](times, "standard") == {cell: 2}
    assert REPORT["ratios"](times, "standard", "moekit-untuned") == {cell: 4}
    assert REPORT["ratios"](times, "skewed") == {}


def test_a_tuned_peer_counts_only_where_it_is_asked_for():
    cell = REPORT["Cell"]("olmoe", "bf16", "standard", 8)
    times = {cell: {"moekit": 10.0, "vllm-triton": 30.0, "vllm-triton-tuned": 15.0}}
    assert REPORT["ratios"](times, "standard") == {cell: 3}
    assert REPORT["ratios"](times, "standard", against=REPORT["is_peer"]) == {cell: 1.5}


def test_the_manual_gives_the_stored_results():
    times = REPORT["read"](ROOT / "benchmarks/results/speed.csv")
    page = (ROOT / "docs/speed.md").read_text(encoding="utf-8")
    standard = REPORT["ratios"](times, "standard")
    assert REPORT["summary"](times) in page
    tables = {title: found for title, found in REPORT["tables"](times).items() if found}
    absent = [title for title, found in tables.items() if REPORT["by_workload"](found) not in page]
    assert absent == ["Against tuned vLLM too", "Tuned files off", "Uneven routing"]  # summarized
    assert f"{REPORT['mean'](standard)}x" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_without_vllm_it_compares_with_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script, cells = ROOT / "benchmarks/compare.py", ("--only", "granite", "--tokens", "3")
    subprocess.run([sys.executable, script, tmp_path, *cells], check=True)
    with (tmp_path / "speed.csv").open() as file:
        rows = {row["contender"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["moekit", "transformers-grouped_mm", "transformers-eager"]
    assert 0 < float(rows["moekit"]["error"]) < 1e-2
    assert "best time of transformers" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


def test_a_resumed_comparison_keeps_only_whole_workloads(tmp_path):
    compare = runpy.run_path(str(ROOT / "benchmarks/compare.py"))
    cells = (compare["Cell"]("standard", 8), compare["Cell"]("standard", 1))
    jobs = [
        compare["Job"](shape, "bf16", who, cells) for shape in "ab" for who in ("moekit", "peer")
    ]
    lines = [
        f"{job.shape},bf16,standard,{cell.tokens},{job.contender}" for job in jobs for cell in cells
    ]
    lines = ["shape,format,suite,tokens,contender", "other,int4,standard,1,moekit", *lines[:-1]]
    (tmp_path / "speed.csv").write_text("\n".join(lines))
    kept, left = compare["resumed"](tmp_path / "speed.csv", jobs)
    assert [row["shape"] for row in kept] == ["other", *"aaaa"]
    assert left == jobs[2:]
