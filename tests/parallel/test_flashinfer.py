"""What only FlashInfer's adapter does, against its double."""

from unittest import mock

import pytest
import torch
from torch import distributed

from moekit import MoEError
from tests.parallel import doubles
from tests.parallel.cases import (
    assert_close,
    assert_same_on_rounded_rows,
    assert_same_output,
    over_world,
    pair,
    tokens,
)
from tests.parallel.test_adapters import BF16, FLASHINFER, layers
from tests.support import TOLERANCE


def of_sizes_that_it_lacks():
    whole, spread = layers(FLASHINFER, top_k=5, hidden=100)
    assert_same_output(whole, spread, tokens(3, 100, BF16))
    whole, aligned = layers(FLASHINFER)
    assert_same_output(whole, aligned, tokens(1, 3 * 128 + 1, BF16)[0, 1:].view(3, 128))
    whole, half = pair(over_world(FLASHINFER), dtype=torch.float16)
    x = tokens(3, dtype=torch.float16)
    assert_close(half(x), whole(x), TOLERANCE[torch.float16])
    for layer in (spread, aligned, half):
        layer.close()


def test_it_takes_any_top_k_hidden_size_and_address_and_float16(worlds):
    worlds[2].run(of_sizes_that_it_lacks)


def in_packets():
    for format in ("nvfp4", "fp8-group32"):  # at this size, packets are wider than plain rows
        whole, spread = layers(FLASHINFER, settings={"wire_format": format}, hidden=16, shared=None)
        assert_same_on_rounded_rows(whole, spread, tokens(3, 16, BF16), format, TOLERANCE[BF16])
        spread.close()


def test_quantized_rows_travel_as_packets_under_the_fence_protocol(worlds):
    worlds[2].run(in_packets)


def without_nvlink():
    kind, (_, spread) = doubles.flashinfer.NVLinkOneSidedAlltoAll, layers(FLASHINFER)
    with (
        mock.patch.object(kind, "has_nvlink", distributed.get_rank() == 0),
        pytest.raises(MoEError, match="rank 1's GPU does not have all NVLinks up"),
    ):
        spread(tokens(1, dtype=BF16))


def test_one_rank_without_nvlink_is_refused_on_every_rank(worlds):
    worlds[2].run(without_nvlink)
