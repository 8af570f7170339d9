"""Discarding rows from L2 loses nothing that is still wanted."""

import pytest
import torch
import triton
import triton.language as tl

from moekit.kernels.eviction import discard
from tests.kernels.support import tokens_of
from tests.support import build, random_routing, random_weights

pytestmark = pytest.mark.gpu


@triton.jit
def _discard_odd_rows(rows, width: tl.constexpr):
    row = 2 * tl.program_id(0) + tl.arange(0, 2)
    discard(rows + row * width, rows + (row + 1) * width, row % 2 == 1, width)


@pytest.mark.parametrize("width", [96, 128, 200, 1000])
def test_a_discarded_rows_neighbours_keep_their_bytes(width):
    rows = torch.zeros(2048, width, dtype=torch.uint8, device="cuda")
    torch.ones(1 << 26, device="cuda")  # which pushes the zeros out to memory
    rows.fill_(7)
    _discard_odd_rows[(len(rows) // 2,)](rows, width)
    assert (rows[::2] == 7).all()


@pytest.mark.parametrize("tokens", [40, 900])
@pytest.mark.parametrize(
    ("format", "hidden", "intermediate"),
    [(None, 1064, 72), (None, 2112, 320), ("fp8-block", 1152, 384), ("int4", 1152, 128)],
)
def test_keeping_rows_in_l2_changes_no_bit(format, hidden, intermediate, tokens, monkeypatch):
    weights = random_weights(12, hidden, intermediate, format=format, device="cuda")
    x = tokens_of(tokens, hidden, "cuda")
    routes = random_routing(tokens, 12, 3, holes=0.2, device="cuda")
    kept = build("triton", weights, input_format="auto")(x, routes)
    monkeypatch.setattr("moekit.backends.triton.pipeline._MOST_KEPT_BYTES", 0)
    assert torch.equal(kept, build("triton", weights, input_format="auto")(x, routes))
