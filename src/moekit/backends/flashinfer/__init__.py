"""Experts on FlashInfer's kernels. The selector finds it through an entry point."""

from moekit.backends.flashinfer.backend import FlashInferBackend

__all__ = ["FlashInferBackend"]
