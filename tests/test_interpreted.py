"""The known faults and random layers once more, with the portable kernels in the CPU's place."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The rest are the reference's, or have thousands of tokens, which would take minutes.
SELECTIONS = {
    "faults": "not (reference or second_axis or batch_invariant or repeated_calls)",
    "properties": "experts",
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_the_triton_backend_passes_in_the_interpreter(name):
    pytest.importorskip("triton")
    arguments = ["-p", "tests.interpreting", "-m", "not gpu", "-k", SELECTIONS[name]]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", *arguments, f"tests/test_{name}.py"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
