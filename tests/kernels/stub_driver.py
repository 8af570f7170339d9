"""A driver for no GPU. Kernels are really compiled and loaded, and their launches are recorded."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moekit.tuning.records import Gpu
from tests.kernels.offline import SHARED_BYTES

STREAM = 77
# One list for all recordings, as a kernel that is loaded keeps its launcher.
_LAUNCHES = []


def outline(argument):
    """All of an argument but its address."""
    if isinstance(argument, tuple):
        return tuple(map(outline, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.shape
    return getattr(argument, "shape", argument)  # a TMA descriptor has one


@contextlib.contextmanager
def recording(architecture=90):
    """Gives a list of each launch's kernel, grid, stream and arguments."""
    shared = SHARED_BYTES[architecture]

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, description, enter, leave, *arguments):
            assert function == metadata.name and packed[0] == metadata.num_warps
            if enter is not None:
                enter(description)
            _LAUNCHES.append((function, (x, y, z), stream, outline(arguments)))

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: 1000 + architecture,  # Triton's caches are by device
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda name, *rest: (object(), name, 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared},
        ),
    )
    gpu = Gpu("stub", architecture, 132, shared)
    _LAUNCHES.clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("moekit.backends.triton.backend.gpu_of", lambda device: gpu),
        mock.patch("moekit.backends.triton.backend.why_unavailable", lambda device: None),
    ):
        yield _LAUNCHES
