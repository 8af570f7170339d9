import pytest
import torch

import moekit
from moekit import Experts, MoEError, QuantizedRows, Routing
from moekit.parallel import to_slabs
from moekit.routing import slab_routing
from tests.support import random_routing, random_weights, relative_error


def test_rows_keep_their_order_and_a_repeated_id_takes_one_place():
    rows = torch.arange(4.0)[:, None]
    ids = torch.tensor([[2, 0], [-1, 3], [2, 2], [0, 2]])
    slabs = to_slabs(rows, Routing(ids, torch.ones(4, 2)), 3)
    assert slabs.data.shape == (3, 4, 1) and slabs.counts.tolist() == [2, 0, 3]
    assert slabs.data[0, :2, 0].tolist() == [0, 3] and slabs.data[2, :3, 0].tolist() == [0, 2, 3]
    assert slabs.reduce(slabs.data + 10)[:, 0].tolist() == [20, 0, 24, 26]


@pytest.mark.parametrize("format", [None, "fp8-tensor", "fp8-group32", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 11])
def test_a_slab_kernel_gives_the_experts_result_whatever_its_padding_holds(format, tokens):
    experts = Experts(**random_weights(4, 64, 32, dtype=torch.float32))
    x, routing = torch.randn(tokens, 64), random_routing(tokens, 4, 2, holes=0.2)
    x = moekit.quantize_rows(x, format) if format else x
    slabs = to_slabs(x, routing, 4)
    rows = slabs.data.flatten(0, 1)
    if format:
        scale = x.scale if format == "fp8-tensor" else slabs.scale.flatten(0, 1)
        rows = QuantizedRows(format, rows, scale, dtype=x.dtype, global_scale=x.global_scale)
    grouped = slab_routing(slabs.counts, slabs.data.shape[1], tokens)
    outputs = experts(rows, grouped).masked_fill(grouped.ids < 0, torch.nan)
    found = slabs.reduce(outputs.view(4, -1, 64))
    assert found.shape == (tokens, 64) and not slabs.overflowed
    assert not tokens or relative_error(found, experts(x, routing)) < 1e-6


def test_a_row_that_does_not_fit_is_nan_and_flagged():
    routing = Routing(torch.tensor([[0], [0], [1], [0]]), torch.ones(4, 1))
    slabs = to_slabs(torch.ones(4, 2), routing, 2, capacity=2)
    assert slabs.overflowed and slabs.counts.tolist() == [2, 1]
    assert slabs.reduce(slabs.data).isnan().all(1).tolist() == [False, False, False, True]


def test_grouping_reads_no_values_on_the_host():
    routing = random_routing(5, 4, 2, device="meta")
    slabs = to_slabs(torch.empty(5, 8, device="meta"), routing, 4)
    assert slabs.reduce(slabs.data).shape == (5, 8)


def test_mismatched_shapes_are_refused():
    with pytest.raises(MoEError, match="routing is for 5 tokens"):
        to_slabs(torch.ones(4, 8), random_routing(5, 4, 2), 4)
    with pytest.raises(MoEError, match="outputs has shape"):
        to_slabs(torch.ones(5, 8), random_routing(5, 4, 2), 4).reduce(torch.ones(4, 4, 8))
