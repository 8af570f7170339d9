import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.model
def test_granite_answers_a_prompt_on_each_rank_with_half_of_its_experts():
    script = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = subprocess.run(
        [*torchrun, script, "--max-new-tokens=16"], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    first, second = sorted(line for line in result.stdout.splitlines() if line.startswith("rank"))
    assert first.startswith("rank 0 holds 16 experts") and "Paris" in first
    assert second.startswith("rank 1 holds 16 experts") and "Jupiter" in second
