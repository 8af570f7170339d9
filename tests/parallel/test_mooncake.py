"""What only Mooncake's adapter does, against its double."""

import pytest
from torch import distributed

from moekit import PeerLostError
from tests.parallel.cases import tokens
from tests.parallel.doubles.common import built
from tests.parallel.test_adapters import BF16, MOONCAKE, layers
from tests.parallel.test_agreement import as_on_a_gpu


def masked_by_one_rank():
    _, spread = layers(MOONCAKE, {"disable_p2p": True}, settings={"timeout": 10**4})
    spread(x := tokens(3, dtype=BF16))
    [buffer] = built
    assert buffer.built.disable_p2p
    if distributed.get_rank() == 0:
        buffer.gives_up_on = 2
    with as_on_a_gpu(spread):
        output = spread(x)
    assert output.isnan().all()
    for call in (spread.check, lambda: spread(x), spread.check):
        with pytest.raises(PeerLostError, match="Mooncake marked rank 2 inactive"):
            call()
    spread.close()


def test_a_rank_that_one_peer_masks_is_a_lost_peer_to_all_and_to_itself(worlds):
    worlds[3].run(masked_by_one_rank)
