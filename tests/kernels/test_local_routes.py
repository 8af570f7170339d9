"""The kernel that prepares routes for FlashInfer, against its PyTorch twin."""

import pytest
import torch

from moekit import Routing
from moekit.backends.flashinfer import routes
from moekit.experts import description_of
from tests.support import build, random_weights, relative_error


@pytest.mark.parametrize(
    ("tokens", "top_k", "dtypes", "expert_map"),
    [
        (130, 1, (torch.int32, torch.float32), None),
        (40, 6, (torch.int64, torch.bfloat16), (-1, 2, 0, -1, 3, 1)),
        (3, 32, (torch.int32, torch.float32), None),
    ],
)
def test_holes_and_repeats(device, monkeypatch, tokens, top_k, dtypes, expert_map):
    expert_map = expert_map and torch.tensor(expert_map, device=device)
    layer = description_of(build("reference", random_weights(device=device), expert_map=expert_map))
    ids = torch.randint(-2, 8, (top_k, tokens), dtype=dtypes[0], device=device).T
    ids[0, 0] = torch.iinfo(dtypes[0]).max - 1
    weights = torch.rand(tokens, top_k, device=device).to(dtypes[1])
    routing = Routing(ids, weights.masked_fill(layer.local_ids(ids) < 0, torch.nan))
    monkeypatch.setattr(routes, "has_triton", lambda _: False)
    expected = routes.local_routes(layer, routing)
    monkeypatch.setattr(routes, "has_triton", lambda _: True)
    found = routes.local_routes(layer, routing)
    assert found.ids.dtype == torch.int32 and torch.equal(found.ids, expected.ids)
    assert relative_error(found.weights, expected.weights) < 1e-6
    assert not found.weights[found.ids < 0].any()
