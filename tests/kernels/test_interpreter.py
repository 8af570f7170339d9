import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "name",
    [
        *("topk", "permute", "local_routes", "quantize", "portable", "dense", "expert_cache"),
        *("new_kernel", "untried"),
    ],
)
def test_plain_triton_kernels_pass_in_the_interpreter(name):
    """Triton decides on import whether it interprets, so these tests need their own process."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        str(Path(__file__).with_name(f"test_{name}.py")),
    ]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout.splitlines()[-1]
