"""A pytest plug-in under which `auto` chooses the Triton backend on the CPU, in its interpreter."""

from moekit.backends.triton.backend import TritonBackend
from tests.kernels.interpreter import mend

mend()
TritonBackend.declines = classmethod(lambda *_: None)
