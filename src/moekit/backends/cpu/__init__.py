"""Experts on the CPU: native kernels, and PyTorch's operators for what those cannot read."""

from moekit.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
