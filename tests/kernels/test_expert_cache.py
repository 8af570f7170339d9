"""The cache's kernels against their specification, and under the Triton backend."""

import pytest
import torch

from moekit import Format, Options, Routing
from moekit.caching.pages import in_pages
from moekit.caching.slots import Slots
from moekit.kernels import expert_cache
from tests.caching.support import both_layers
from tests.support import random_routing, random_rows, relative_error


def host_tensors(experts):
    """Whole words over several blocks, odd bytes, and one value an expert."""
    shapes = {"weight": (3, 3001), "codes": (7, 3), "scale": ()}
    dtypes = {"weight": torch.float32, "codes": torch.uint8, "scale": torch.float16}
    return {
        name: in_pages((torch.rand(experts, *shape) * 255).to(dtypes[name]))
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize(("experts", "count", "routes"), [(9, 3, 3), (20, 7, 4), (70, 37, 36)])
def test_admit_and_fetch_do_what_their_specification_does(device, experts, count, routes):
    host = host_tensors(experts)
    slots = Slots(host, {}, count, torch.device(device))
    plain = Slots(host, {}, count, torch.device("cpu"))
    assert isinstance(slots._fill, expert_cache.Fetcher)
    slots.refresh()
    for call in range(8):
        # With holes on both sides, and ids that repeat.
        ids = torch.randint(-2, experts + 2, (1 + call % routes, 1))
        ids = ids if call % 2 else torch.randperm(experts)[None, :routes]
        found = slots.admit(Routing(ids.to(device), torch.ones(ids.shape, device=device)))
        assert torch.equal(found.ids.cpu(), plain._admit_plainly(ids, plain.counters))
        for name in ("slot_of", "expert_in", "counters", "_clock", "_last_use", "_wanted"):
            assert torch.equal(getattr(slots, name).cpu(), getattr(plain, name)), name
        for name, tensor in host.items():
            assert torch.equal(slots.stacks[name].cpu(), tensor[plain.expert_in])


def test_a_group_takes_cached_experts_from_their_slots_and_skips_unwanted_ones(device):
    host = host_tensors(12)
    slots = Slots(host, {}, 4, torch.device(device))
    for stack in slots.stacks.values():
        stack.fill_(7)
    wanted = torch.tensor([0, 1, 2, 3, -1, 5], dtype=torch.int32, device=device)
    slots.staging.buffers[0]["weight"].fill_(9)
    slots.stage[0](wanted, 3)
    found = slots.staging.buffers[0]["weight"].cpu()
    assert (found[0] == 7).all()
    assert (found[1] == 9).all()
    assert torch.equal(found[2], host["weight"][5])


@pytest.mark.parametrize("format", [None, Format("int4", group=32, zero_points=True)], ids=str)
def test_a_cached_layer_matches_a_whole_one(device, format):
    options = Options(backend="triton")
    cached, whole = both_layers(
        device, 4, 7, format=format, hidden=64, intermediate=32, bias=True, options=options
    )
    for tokens in (1, 2, 1, 5):
        x, logits = random_rows(tokens, 64, device=device), torch.randn(tokens, 7, device=device)
        assert relative_error(cached(x, logits=logits), whole(x, logits=logits)) < 5e-3
    routing = random_routing(5, 7, 2, holes=0.3, device=device)
    assert relative_error(cached(x, routing=routing), whole(x, routing=routing)) < 5e-3
