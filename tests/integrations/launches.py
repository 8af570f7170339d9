"""A plug-in on an H100's configs, with no GPU."""

import contextlib
import functools
from unittest import mock

from moekit import Options
from tests.kernels import offline


@contextlib.contextmanager
def kernels_asked_for(module):
    """`module`, under `moekit.integrations`, is where the plug-in makes its `Options`."""
    in_triton = functools.partial(Options, backend="triton")
    with mock.patch(f"moekit.integrations.{module}.Options", in_triton):
        with offline.looking_up() as asked:
            yield asked
