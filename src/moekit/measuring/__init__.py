"""Timing and tuning layers with random weights."""
