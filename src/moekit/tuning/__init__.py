"""Tuned files, and the configs that the tuner searches. It knows kernels only as `Tunable`."""
