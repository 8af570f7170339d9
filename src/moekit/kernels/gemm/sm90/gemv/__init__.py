"""The GEMV, for a token or a few."""
