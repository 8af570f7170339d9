"""The persistent GEMM, for many tokens: W16A16 and W8A8."""
