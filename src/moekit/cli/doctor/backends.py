"""The conformance check of every backend, with each failure kept and not raised."""

import fnmatch

import torch

from moekit.backends.conformance import outcome_of
from moekit.backends.conformance.cases import CASES
from moekit.backends.selector import backend_named, backend_names
from moekit.backends.triton.availability import on_device
from moekit.cli.doctor.findings import Finding, failure
from moekit.progress import progress_bar


def check_backends(device: torch.device, only: str) -> dict[str, Finding]:
    findings = {}
    for name in backend_names():
        if cases := [case for case in CASES if fnmatch.fnmatchcase(f"{name}/{case}", only)]:
            findings[name] = Finding.of_cases(_outcomes(name, cases, device))
    return findings


def _outcomes(backend: str, cases: list[str], device: torch.device) -> dict[str, str]:
    outcomes = {}
    with progress_bar(f"Checking {backend}") as progress:
        for case in cases:
            try:
                with on_device(device):
                    outcomes[case] = outcome_of(backend_named(backend), CASES[case], device)
            except Exception as error:  # a crash fails one case, and the report still comes
                outcomes[case] = failure(error)
            progress(len(outcomes), len(cases))
    return outcomes
