import contextlib
import importlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
from transformers.utils import is_torchvision_available

from tests.integrations.installed import write_moekit_metadata


@contextlib.contextmanager
def _switched_on(server, tmp_path_factory):
    if not importlib.util.find_spec(server) or torch.cuda.is_available():
        pytest.skip(f"needs {server} and no GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"MOEKIT_{server.upper()}", "1")
        patch.syspath_prepend(write_moekit_metadata(tmp_path_factory.mktemp("site")))
        yield patch


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """The helpers of `vllm_layers`, once vLLM has found the plug-in through its entry point."""
    with _switched_on("vllm", tmp_path_factory) as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        helpers = importlib.import_module("tests.integrations.vllm_layers")
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
        from vllm.plugins import load_general_plugins

        # It prepares a whole engine for the CPU build, which this need not be.
        patch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", mock.Mock())
        load_general_plugins()
        yield helpers
        destroy_model_parallel()
        destroy_distributed_environment()


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    """The helpers of `sglang_layers`, once SGLang has found the plug-in through its entry point."""
    with _switched_on("sglang", tmp_path_factory) as patch:
        if not is_torchvision_available():
            # SGLang's model configs import it, and its wheels need a CUDA build of torch.
            for name in ("", ".transforms", ".transforms.functional"):
                patch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock())
        from sglang.srt.plugins import load_plugins

        load_plugins()
        helpers = importlib.import_module("tests.integrations.sglang_layers")
        with helpers.launched(chunked_prefill_size=16):
            yield helpers
