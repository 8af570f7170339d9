"""The weight-only GEMM for Hopper, with 16-bit activations and with FP8 ones."""
