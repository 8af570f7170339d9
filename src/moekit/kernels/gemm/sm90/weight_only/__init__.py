"""The weight-only GEMM: W4A16 and W8A16."""
