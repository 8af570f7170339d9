"""Kernels, with no policy and no validation. All but those in `cpu` need Triton."""
