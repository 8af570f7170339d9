"""Counting each expert's routes on the device."""

import torch


class LoadCounter:
    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._counts = self._zeros(torch.device("cpu"))

    def _zeros(self, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self._experts + 1, dtype=torch.int64, device=device)

    def add(self, ids: torch.Tensor) -> torch.Tensor:
        """Count `ids`, and return them as int64, with every hole as the number of experts."""
        if self._counts.device != ids.device:
            self._counts = self._zeros(ids.device).copy_(self._counts)
        ids = ids.long().masked_fill((ids < 0) | (ids > self._experts), self._experts)
        flat = ids.flatten()
        self._counts.scatter_add_(0, flat, torch.ones_like(flat))
        return ids

    def read(self) -> torch.Tensor:
        return self._counts[:-1].clone()

    def clear(self) -> None:
        self._counts.zero_()
