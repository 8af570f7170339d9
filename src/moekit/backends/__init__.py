"""The code that runs experts, and the selector that picks among it."""
