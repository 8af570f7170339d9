"""Granite's recorded routing, whose tokens come back to their experts as random ones do not."""

import functools

import pytest
import torch

from moekit import Routing
from moekit.caching.experts import cache_counts
from tests.backends.test_gpu_granite import recording  # noqa: F401 (a fixture)
from tests.caching.support import both_layers, simulate
from tests.support import random_rows, relative_error

pytestmark = pytest.mark.model


@pytest.mark.parametrize("slots", [8, 16])
def test_it_hits_as_often_as_a_simulation(recording, slots, device):  # noqa: F811
    cached, whole = both_layers(device, slots, 32, 8)
    ids, weights = (recording[name].to(device) for name in ("ids", "weights"))
    x = random_rows(len(ids), device=device)
    row, routing = x[:1].clone(), Routing(ids[:1].clone(), weights[:1].clone())
    step, calls, outputs = functools.partial(cached, row, routing=routing), [], []
    for token in range(len(ids)):
        for held, values in ((row, x), (routing.ids, ids), (routing.weights, weights)):
            held.copy_(values[token])
        if device == "cuda" and token == len(ids) // 2:  # the second half comes from a graph
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = step()
            step = lambda graph=graph, output=output: graph.replay() or output.clone()  # noqa: E731
        outputs.append(step())
        calls.append(ids[token].tolist())
    expected = whole(x, routing=Routing(ids, weights))
    assert max(map(relative_error, torch.cat(outputs), expected)) < 1e-2
    hits = sum(simulate(calls, slots))
    print(f"{slots} slots of 32: {hits / ids.numel():.1%} hits")
    assert cache_counts(cached) == (ids.numel(), hits)
    assert hits / ids.numel() > slots / 32 + 0.1
