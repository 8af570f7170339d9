import pytest
import torch

from moekit import MoEError
from moekit.formats.weights import COLUMNS, ROWS, alignment, as_float, select_experts, shard
from tests.support import WEIGHT_FORMATS, random_weight

every_format = pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS], ids=str)


@every_format
@pytest.mark.parametrize("dimension", [ROWS, COLUMNS])
def test_a_shard_holds_exactly_its_part_of_the_values(format, dimension):
    weight = random_weight(2, 301, 301, format)
    whole, unit = as_float(weight), alignment(weight, dimension)
    last = 300 // unit * unit
    for start, stop in [(0, unit), (unit, 2 * unit), (unit, 301), (last, 301), (0, 7), (0, 0)]:
        part = shard(weight, dimension, start, stop)
        assert torch.equal(as_float(part), whole.narrow(dimension, start, stop - start))


@every_format
def test_a_shard_is_a_view(format):
    weight = random_weight(2, 256, 256, format)
    part = shard(weight, COLUMNS, 128, 256)
    assert part.data.untyped_storage().data_ptr() == weight.data.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("format", "dimension", "start", "unit"),
    [
        ("fp8-block", ROWS, 192, 128),
        ("fp8-block", COLUMNS, 64, 128),
        ("nvfp4", COLUMNS, 24, 16),
        ("mxfp4", COLUMNS, 16, 32),
        ("int4", COLUMNS, 192, 128),
    ],
)
def test_a_cut_through_a_scale_group_is_refused(format, dimension, start, unit):
    with pytest.raises(MoEError, match=f"a cut at {start} splits .* multiple of {unit}"):
        shard(random_weight(1, 384, 384, format), dimension, start, 384)


def test_a_cut_outside_the_weight_is_refused():
    with pytest.raises(MoEError, match="cannot cut 0:9 from a size of 8"):
        shard(random_weight(1, 8, 16), ROWS, 0, 9)


@every_format
def test_selected_experts_keep_their_own_scales(format):
    weight = random_weight(4, 130, 161, format)
    for index in (2, slice(1, 3), torch.tensor([3, 0, 0])):
        assert torch.equal(as_float(select_experts(weight, index)), as_float(weight)[index])
