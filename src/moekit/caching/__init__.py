"""The expert cache: all experts in pinned host memory, and the recently used ones on the GPU."""
