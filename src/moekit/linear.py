"""A dense projection around the experts: to logits, to a latent space, or in a shared expert."""

import torch
from torch.nn import functional

from moekit.errors import FLOAT_DTYPES, require_tensor


class Linear(torch.nn.Module):
    """A borrowed weight, applied in its own dtype: fp32 router weights give fp32 logits."""

    def __init__(self, name: str, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.name = name
        self.weight = torch.nn.Parameter(weight.detach(), requires_grad=False)
        self.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        require_tensor(
            f"{self.name}'s input", rows, FLOAT_DTYPES, ("tokens", weight.shape[1]), weight.device
        )
        return functional.linear(rows.to(weight.dtype), weight, self.bias)
