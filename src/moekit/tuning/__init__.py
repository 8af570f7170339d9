"""Which kernel and which tiles a batch gets."""
