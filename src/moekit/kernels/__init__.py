"""Triton and Gluon kernels: no policy and no validation. Importing them needs Triton."""
