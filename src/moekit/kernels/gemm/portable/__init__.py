"""The GEMM and the GEMV in plain Triton, for any GPU from sm_80."""
