"""A backend with a weight layout of its own: gate and up as one padded, transposed tensor."""

import dataclasses
from unittest import mock

import torch
from torch.nn import functional

from moekit.backends import WeightLayout, selector
from moekit.backends.reference import ReferenceBackend


class Transposed(WeightLayout):
    name = "transposed"

    def __init__(self, dtype):
        self.dtype = dtype

    def repack(self, standard):
        both = torch.cat([standard["up_weight"], standard["gate_weight"]], 1)
        return {"first": functional.pad(both.view(torch.uint8), (0, 4)).mT.contiguous()}

    def restore(self, repacked):
        up, gate = repacked["first"].mT[..., :-4].contiguous().view(self.dtype).chunk(2, 1)
        return {"gate_weight": gate, "up_weight": up}


class Transposing(ReferenceBackend):
    name = "transposing"

    @classmethod
    def declines(cls, description, device):
        return "it needs a gate" if description.gate is None else None

    @classmethod
    def weight_layout(cls, description):
        return Transposed(description.per_expert_tensors()["up_weight"].dtype)

    def _outputs(self, x, routing):
        layer = self.description
        if layer.repacked is not None:
            restored = self.weight_layout(layer).restore(layer.repacked)
            layer = dataclasses.replace(layer.with_tensors(restored), repacked=None)
        return ReferenceBackend(layer)._outputs(x, routing)


def registered():
    """A context in which `Options(backend="transposing")` finds it."""
    return mock.patch.dict(selector.BACKENDS, transposing=Transposing)
