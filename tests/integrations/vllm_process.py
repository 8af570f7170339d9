"""A process for the functions of `vllm_on_gpu`. vLLM patches PyTorch, and is slow to import."""

import faulthandler
import importlib
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.integrations.installed import write_moekit_metadata


class VllmProcess:
    """A failed launch spoils a CUDA context, so the call after one gets a new process."""

    def __init__(self, folder, **variables):
        self._set_up = (str(write_moekit_metadata(folder)), variables)
        self._pool = self._new_pool()

    def __call__(self, function, *arguments):
        if not self._is_sound():
            self.close()
            self._pool = self._new_pool()
        result, failure = self._pool.submit(_call, function, arguments).result()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def close(self):
        self._pool.shutdown()

    def _new_pool(self):
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, self._set_up)

    def _is_sound(self):
        try:
            self._pool.submit(torch.cuda.synchronize).result()
        except RuntimeError:  # from CUDA, or because the process has died
            return False
        return True


def _start(metadata, variables):
    faulthandler.enable()
    sys.path.insert(0, metadata)
    os.environ.update(variables, MOEKIT_VLLM="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # under which Humming chooses other kernels


def _call(function, arguments):
    """A failure travels as text: vLLM's and Triton's exceptions cannot all be unpickled."""
    try:
        return importlib.import_module("tests.integrations.vllm_on_gpu").run(
            function, *arguments
        ), None
    except Exception:
        return None, traceback.format_exc()
