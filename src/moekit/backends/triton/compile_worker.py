"""A process that compiles kernels into Triton's cache. Importing this needs Triton.

Triton's front end is Python, so threads would take turns at it. These are plain subprocesses:
`multiprocessing` would import the user's script again, and a server's daemonic workers may not
use it. They are told the target, and never touch a GPU.
"""

import contextlib
import io
import os
import pickle
import pkgutil
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any

import triton

from moekit.kernels.triton_compat import CompileJob


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return NotImplemented


class CompileWorker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def compile(self, job: CompileJob) -> None:
        """Whether it worked shows in the cache."""
        message = io.BytesIO()
        _Pickler(message).dump(job)
        self._connection.send_bytes(message.getvalue())
        self._connection.recv_bytes()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve(connection: Connection) -> None:
    while True:
        message = connection.recv_bytes()
        # The parent meets the same error, and reports it.
        with contextlib.suppress(Exception):
            _compile(pickle.loads(message))
        connection.send_bytes(b"")


def _compile(job: CompileJob) -> None:
    # Kernels ask the driver for their target.
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: job.target))
    triton.compile(*job)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
