import json
import subprocess
import sys
import warnings

import pytest
import torch

import moekit
from moekit.backends import selector
from moekit.backends.reference import ReferenceBackend
from moekit.parallel.registry import TRANSPORTS


def test_the_report_has_the_versions_the_device_and_each_case(moekit_command, device, tmp_path):
    path, case = tmp_path / "report.json", "format/float32"
    arguments = ("doctor", "--device", device, "--only", f"[cr]*/{case}")
    status, out, _ = moekit_command(*arguments, "--json", "--out", path)
    report = json.loads(out)
    assert status == 0 and report == json.loads(path.read_text())
    assert report["versions"]["moekit"] == moekit.__version__
    assert report["versions"]["torch"] == torch.__version__
    assert (report["device"]["type"], report["ranks"]) == (device, 1)
    assert report["backends"]["reference"]["cases"] == {case: "passed"}
    on_cpu = {"cpu": "passed", "cuda": "declined: the weights are on cuda:0"}[device]
    assert report["backends"]["cpu"]["outcome"] == on_cpu
    text = " ".join(moekit_command(*arguments)[1].split())
    assert "backend reference passed 1 of 1 cases" in text
    assert (torch.cuda.get_device_name() if device == "cuda" else "device cpu") in text


def test_one_process_lists_the_transports_that_could_run(moekit_command):
    out = moekit_command("doctor", "--device", "cpu", "--only", "*/bf16", "--json")[1]
    outcomes = {name: one["outcome"] for name, one in json.loads(out)["transports"].items()}
    assert list(outcomes) == list(TRANSPORTS) and outcomes["all-to-all"] == "available"
    assert outcomes["one-sided"].startswith("declined: it needs an NVIDIA GPU")


def test_a_wrong_backend_fails_the_command_after_a_whole_report(moekit_command, monkeypatch):
    class Loud(ReferenceBackend):
        name = "loud"

        def run(self, x, routing):
            warnings.warn("a kernel did not build", stacklevel=1)
            return super().run(x, routing) * (2 if x.dtype == torch.float16 else 1)

    monkeypatch.setitem(selector.BACKENDS, Loud.name, Loud)
    status, out, error = moekit_command(
        "doctor", "--device", "cpu", "--only", "[lr]*/format/float*"
    )
    text = " ".join(out.split())
    assert (status, error) == (1, "moekit: error: these failed their checks: loud\n")
    assert "backend loud failed: 1 of 2 cases format/float16 failed: MoEError: the output" in text
    assert "backend reference passed 2 of 2" in text
    assert text.count("warning a kernel did not build") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--only", "tritn/*"], "--only is 'tritn/*'"), (["--out", "absent/report"], "--out is")],
)
def test_a_mistake_is_refused_before_any_check(arguments, cause, refused):
    assert cause in refused("doctor", *arguments)


def test_under_torchrun_rank_0_reports_a_transport_s_check_and_times(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    path, case = tmp_path / "report.json", "all-to-all/bf16"
    command = ["-m", "moekit", "doctor", "--device", "cpu", "--only", case, "--out", path]
    result = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("transport all-to-all") == 1
    report = json.loads(path.read_text())
    [finding] = report["transports"].values()
    assert (report["ranks"], finding["cases"]) == (2, {"bf16": "passed"})
    assert list(finding["microseconds"]["bf16"]) == ["1", "128"]
