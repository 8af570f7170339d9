"""The doctor passes sound transports, and names a broken one on every rank."""

from unittest import mock

import torch
from torch import distributed

from moekit.cli.doctor import transports
from moekit.parallel import registry
from moekit.parallel.all_gather import AllGather
from moekit.parallel.all_to_all import AllToAll
from tests.parallel import doubles
from tests.parallel.cases import ADAPTERS, COLLECTIVE_TRANSPORTS


def examined(kinds, only, timeout=30):
    with (
        mock.patch.dict(registry.TRANSPORTS, {kind.name: kind for kind in kinds}, clear=True),
        mock.patch.multiple(
            transports, HIDDEN=256, MAX_TOKENS=8, TIMED_TOKENS=(1,), REPEATS=1, TIMEOUT=timeout
        ),
        transports.checked_transports(torch.device("cpu"), "gloo", only) as findings,
    ):
        return findings


def sound(names):
    doubles.install()
    return examined([registry.TRANSPORTS[name] for name in names], "*")


def test_every_transport_passes_or_says_why_it_cannot_run(worlds):
    names = (*COLLECTIVE_TRANSPORTS, *ADAPTERS)
    findings, others = worlds[2].run(sound, (*names, "one-sided"))
    assert findings == others
    assert findings.pop("one-sided").outcome.startswith("declined: it needs an NVIDIA GPU")
    for name in names:
        assert findings[name].cases == {"bf16": "passed", "fp8-group128": "passed"}
        assert all(times[1] > 0 for times in findings[name].microseconds.values())


class Misplacing(AllToAll):
    name = "misplacing"

    def local_slots(self, ids):
        slots = super().local_slots(ids)
        return slots.masked_fill(slots == 7, 6) if distributed.get_rank() else slots


class Crashing(AllToAll):
    name = "crashing"

    def unpack(self, *arguments):
        if distributed.get_rank():
            raise OSError("no route")
        return super().unpack(*arguments)


def test_a_wrong_output_or_one_rank_s_crash_is_named_and_the_next_transport_runs(worlds):
    findings, others = worlds[2].run(examined, [Misplacing, Crashing, AllGather], "*/bf16", 3)
    misplacing, crashing, after = (finding.cases["bf16"] for finding in findings.values())
    assert findings == others and after == "passed"
    assert misplacing.startswith("failed: MoEError: with a full batch")
    assert crashing == "failed: OSError: no route (on rank 1)"
    assert not findings["misplacing"].microseconds
