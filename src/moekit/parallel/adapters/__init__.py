"""Transports over outside libraries, which are optional and imported on first use."""
