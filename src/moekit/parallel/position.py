"""Whose share a state dict holds. The shares of different ranks have the same names and shapes."""

import warnings
from typing import NamedTuple

import torch

from moekit.errors import MoEError, require_instance, require_shape


class Position(NamedTuple):
    expert_rank: int
    expert_ranks: int
    tensor_rank: int
    tensor_ranks: int
    first_channel: int  # of the intermediate size

    def __str__(self) -> str:
        return (
            f"expert rank {self.expert_rank} of {self.expert_ranks} and tensor rank "
            f"{self.tensor_rank} of {self.tensor_ranks}, from channel {self.first_channel}"
        )

    def require_saved_here(self, name: str, saved: torch.Tensor | None) -> None:
        """`saved` is the state dict's entry `name`, which the first release did not write."""
        if saved is None:
            if self.expert_ranks * self.tensor_ranks > 1:
                warnings.warn(
                    f"the state dict has no {name}, so the rank that saved it cannot be known; "
                    f"the results are wrong unless it was {self}. Save it again to record that",
                    stacklevel=2,
                )
            return
        require_instance(name, saved, torch.Tensor)
        require_shape(name, saved.shape, (len(self),))
        if (found := Position(*saved.long().tolist())) != self:
            raise MoEError(
                f"the state dict is the share of {found}; this layer is {self}. Expected each "
                "rank to load the state that it saved, or to pass whole tensors to update_weights"
            )
