import pytest
import torch

import moekit
from moekit.measuring import compiling
from moekit.measuring.workloads import Shape, Workload, random_layer


@pytest.mark.gpu
def test_a_layer_uses_the_file_that_was_written(moekit_command, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEKIT_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_MOST_WORKERS", 1)
    assert moekit_command("tune", "8x2x128x64", "--tokens", 1)[0] == 0
    (path,) = tmp_path.iterdir()
    layer = random_layer(Workload.named(Shape(8, 2, 128, 64), "bf16"), torch.device("cuda"))
    assert str(path) in str(moekit.explain(layer))
    assert "kept" in moekit_command("tune", "8x2x128x64", "--tokens", 1)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["olmoe"], "give --out"),
        (["olmoe", "--out", "tuned", "--device", "cpu"], "needs a CUDA device"),
        (["standard", "--format", "int8"], "no standard workload"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, refused, monkeypatch):
    monkeypatch.delenv("MOEKIT_CONFIG_DIR", raising=False)
    assert cause in refused("tune", *arguments)
