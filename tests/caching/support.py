"""A cached layer beside a whole one, and the replacement policy in a few lines."""

import moekit
from moekit import Experts, MoE, Options, Router
from tests.support import random_weights


def both_layers(
    device, slots, experts=12, top_k=2, *, options=Options(), arguments=None, **weights
):
    """The cached layer's weights start on the CPU."""
    tensors, router = random_weights(experts, **weights), Router(experts, top_k)

    def build(**more):
        experts = Experts(**tensors, **(arguments or {}), options=options)
        return moekit.MoE(router, experts, **more).to(device)

    return build(expert_cache=slots), build()


def cached_experts(layer: MoE):
    return layer.experts._slots.expert_in.tolist()


def simulate(calls, slots):
    """The routes that hit in each call, for a list that runs from least to most recently used."""
    held, hits = list(range(slots)), []
    for ids in calls:
        hits.append(sum(expert in held for expert in ids))
        for expert in ids:
            held = [*(one for one in held if one != expert), expert]
        held = held[-slots:]
    return hits
