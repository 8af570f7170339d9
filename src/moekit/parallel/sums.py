"""Summing each token's rows, wherever they lie: in fp32, in slot order, with no atomics."""

import torch


def sum_rows(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """`sum(weights[t, j] * rows[places[t, j]] for j)` for each token t. Place -1 adds nothing."""
    if not len(rows) or not places.numel():
        return rows.new_zeros(len(places), rows.shape[1])
    if rows.is_cuda:
        from moekit.kernels import exchange  # Triton is absent on some platforms

        return exchange.sum_rows(rows, places, weights)
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for slot, place in enumerate(places.unbind(1)):
        term = rows[place].float()
        if weights is not None:
            term *= weights[:, slot, None]
        total += term.masked_fill_(place[:, None] < 0, 0)
    return total.to(rows.dtype)
