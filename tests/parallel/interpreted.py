"""The one-sided transport's real kernels on the CPU: Triton's interpreter over shared memory."""

import functools
import tempfile
import time

import torch

from moekit.parallel import register_transport
from moekit.parallel.one_sided import OneSided

NAME = "one-sided-interpreted"


@functools.cache
def mend_once():
    from tests.kernels.interpreter import mend

    mend()


@register_transport
class Interpreted(OneSided):
    name = NAME

    @classmethod
    def why_unavailable(cls, device):
        return None

    def _map_buffers(self, size):
        import triton.language as tl

        from moekit.kernels import exchange

        mend_once()

        def publish(address, flag, stamp):
            pointer = address.to(tl.pointer_type(tl.int64))
            tl.store(pointer + 1, stamp)
            tl.atomic_xchg(pointer, flag, sem="release")

        # The interpreter can neither read the GPU's clock nor run PTX.
        exchange._nanoseconds = lambda: tl.full([], time.monotonic_ns(), tl.int64)
        exchange._publish = publish
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(size)
            paths = self.peers.gather_objects(file.name, self.channel.device)
            buffers = [
                torch.from_file(path, shared=True, size=size, dtype=torch.uint8) for path in paths
            ]
            self.peers.gather_objects(None, self.channel.device)
        return buffers
