"""DeepEP's three transports."""
