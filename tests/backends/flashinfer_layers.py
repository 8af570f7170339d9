"""Layers for each of the FlashInfer backend's kernels."""

from typing import NamedTuple

from moekit.backends import selector
from moekit.backends.flashinfer import FlashInferBackend, library
from moekit.experts import own_weights
from tests.support import build, random_weights

# Static scales under which unit rows, and relu2's larger activations, are not clipped.
STATIC = {
    "fp8-tensor": {"input_scale": 6 / 448, "down_input_scale": 200 / 448},
    "nvfp4": {"input_scale": 6 / 2688, "down_input_scale": 200 / 2688},
}


class Kind(NamedTuple):
    architecture: int
    format: str | None
    gated: bool = True

    def __str__(self):
        return f"sm_{self.architecture}-{self.format or 'bf16'}-{'silu' if self.gated else 'relu2'}"

    @property
    def input_format(self):
        return {None: "none", "fp8-block": "fp8-group128"}.get(self.format, self.format)

    @property
    def tolerance(self):
        """Those of the conformance check."""
        return {None: 1e-2, "nvfp4": 1e-1}.get(self.format, 3e-2)

    def weights(self, *sizes, device="cpu"):
        return random_weights(*sizes, format=self.format, gated=self.gated, device=device)

    def build(self, backend, weights, **changes):
        activation = "silu" if self.gated else "relu2"
        usual = {"activation": activation, "input_format": self.input_format}
        experts = build(backend, weights, **(usual | STATIC.get(self.format, {}) | changes))
        return own_weights(experts)


KINDS = [
    *(Kind(100, format, gated) for format in ("fp8-tensor", "nvfp4") for gated in (True, False)),
    Kind(100, "fp8-block"),
    *(Kind(90, None), Kind(90, None, gated=False), Kind(90, "fp8-block")),
]


def register(monkeypatch):
    """Its entry point is missing where moekit was not installed from this tree."""
    monkeypatch.setitem(selector.BACKENDS, "flashinfer", FlashInferBackend)


def pretend(monkeypatch, architecture):
    """Make the CPU that GPU, on which nothing has had its first use."""
    register(monkeypatch)
    monkeypatch.setattr(library, "architecture_of", lambda device: architecture)
    monkeypatch.setattr("moekit.backends.first_use.verdicts._RIGHT", set())
    monkeypatch.setattr("moekit.backends.first_use.verdicts._WRONG", {})
