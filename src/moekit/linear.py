"""A dense projection around the experts: to logits, to a latent space, or in a shared expert."""

import torch
from torch.nn import functional

from moekit.errors import FLOAT_DTYPES, require_tensor
from moekit.inference import InferenceModule, without_autocast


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


class Fp32Logits(InferenceModule):
    """A router projection that stays in fp32, through dtype casts and autocast."""

    weight: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        require_tensor("x", x, FLOAT_DTYPES, ("tokens", self.weight.shape[1]), self.weight.device)
        with without_autocast(x.device):
            return functional.linear(x.float(), self.weight.float())
