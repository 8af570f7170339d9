"""The outside libraries' contracts over gloo, behind the signatures of their real wheels.

They are as unkind as the contracts allow: results hold garbage until they are waited for, padding
rows hold NaN, a wrong dtype or width is an error, and freeing waits for every rank.
"""

from moekit.parallel.adapters.base import Adapter
from tests.parallel.doubles import common, deepep, flashinfer, mooncake

# What stands in for the kernels of the transports that need no host sync.
KERNELS = [
    *((deepep.Buffer, name) for name in ("low_latency_dispatch", "low_latency_combine")),
    *(
        (owner, name)
        for owner in (deepep.ElasticBuffer, flashinfer.NVLinkOneSidedAlltoAll, mooncake.Buffer)
        for name in ("dispatch", "combine")
    ),
    (common.Hidden, "reveal"),
]


def install(**deepep_build):
    """Gives the list that the buffers join as they are built."""
    Adapter.device_type = "cpu"
    deepep.install(**deepep_build)
    flashinfer.install()
    mooncake.install()
    common.built.clear()
    return common.built
