"""Number formats in plain PyTorch. Tensors always stay in their format's standard layout."""
