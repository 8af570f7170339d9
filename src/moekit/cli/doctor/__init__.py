"""`moekit doctor`."""

import contextlib
import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import distributed

from moekit.cli import common
from moekit.cli.doctor import machine
from moekit.cli.doctor.backends import check_backends
from moekit.cli.doctor.findings import DECLINED, FAILED, PASSED, Finding, named
from moekit.cli.doctor.transports import checked_transports, list_transports
from moekit.errors import MoEError

VERSION = 1  # of the JSON's keys

Sections = dict[str, dict[str, Finding]]


def doctor(
    device: common.DeviceOption = None,
    only: Annotated[
        str, typer.Option(metavar="PATTERN", help="The cases to run, such as 'triton/format/*'.")
    ] = "*",
    as_json: common.JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the JSON to a file.")
    ] = None,
) -> None:
    """Print the versions and the device, and check every backend there against the reference.

    Under torchrun, it checks and times the transports between the ranks instead.

    Example: moekit doctor --out report.json
    """
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise MoEError(f"--out is {out}; expected a file in a folder that exists")
    is_launched = distributed.is_available() and distributed.is_torchelastic_launched()
    where, backend = _own_device(device) if is_launched else (common.choose_device(device), "")
    where = torch.empty(0, device=where).device  # with its index
    # Before any check, since a faulty kernel can end the CUDA context.
    report: dict[str, Any] = {
        "version": VERSION,
        "versions": machine.versions(),
        "device": machine.hardware(where),
        "ranks": int(os.environ["WORLD_SIZE"]) if is_launched else 1,
    }
    checks = _between_ranks(where, backend, only) if is_launched else _alone(where, only)
    with warnings.catch_warnings(record=True) as caught, checks as sections:
        if not any(sections.values()):
            raise MoEError(f"--only is {only!r}; expected it to match a NAME/CASE")
        if is_launched and distributed.get_rank():
            return
        report["warnings"] = list(dict.fromkeys(str(one.message) for one in caught))
        _publish(report, sections, as_json, out)
    outcomes = {name: one.outcome for each in sections.values() for name, one in each.items()}
    if failed := named(FAILED, outcomes):
        raise MoEError(f"these failed their checks: {', '.join(failed)}")


def _own_device(name: str | None) -> tuple[torch.device, str]:
    """This rank's device, and the process group backend that carries its tensors."""
    device = common.choose_device(name)
    # NCCL allows one rank a GPU, so ranks that are all given one meet over gloo.
    if device.type != "cuda" or device.index is not None:
        return device, "gloo"
    if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
        raise MoEError(
            f"this machine has {ranks} ranks and {gpus} GPUs; expected a GPU for each, "
            "or --device cuda:0 to share one"
        )
    return torch.device("cuda", int(os.environ["LOCAL_RANK"])), "cpu:gloo,cuda:nccl"


@contextlib.contextmanager
def _alone(device: torch.device, only: str) -> Iterator[Sections]:
    yield {"backends": check_backends(device, only), "transports": list_transports(device, only)}


@contextlib.contextmanager
def _between_ranks(device: torch.device, backend: str, only: str) -> Iterator[Sections]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("gloo")
    with checked_transports(device, backend, only) as transports:
        yield {"backends": {}, "transports": transports}
    distributed.destroy_process_group()


def _publish(report: dict[str, Any], sections: Sections, as_json: bool, out: Path | None) -> None:
    findings = {
        title: {name: dataclasses.asdict(one) for name, one in each.items()}
        for title, each in sections.items()
    }
    text = json.dumps(report | findings, indent=2)
    if as_json:
        print(text)
    else:
        common.print_rows(list(_rows(report, sections)))
    sys.stdout.flush()  # closing a transport may yet crash
    if out is not None:
        out.write_text(text + "\n", encoding="utf-8")


def _rows(report: dict[str, Any], sections: Sections) -> Iterator[tuple[str, str]]:
    yield from report["versions"].items()
    yield "device", machine.describe(report["device"])
    if report["ranks"] > 1:
        yield "ranks", str(report["ranks"])
    for title, findings in sections.items():
        for name, finding in findings.items():
            cases, outcome = finding.cases, finding.outcome
            if outcome == PASSED:
                outcome = f"passed {len(named(PASSED, cases))} of {len(cases)} cases"
                outcome += ", and declined the rest" if named(DECLINED, cases) else ""
            yield f"{title.removesuffix('s')} {name}", outcome
            for case in named(FAILED, cases):
                yield f"  {case}", cases[case]
            for case, times in finding.microseconds.items():
                cells = (f"{span:,.0f} µs for {tokens}" for tokens, span in times.items())
                yield f"  {case}", f"{' and '.join(cells)} tokens a rank"
    for warning in report["warnings"]:
        yield "warning", warning
