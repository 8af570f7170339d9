import importlib
import importlib.util
from unittest import mock

import pytest
import torch

from tests.integrations.installed import write_moekit_metadata


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """The helpers of `vllm_layers`, once vLLM has found the plug-in through its entry point."""
    if not importlib.util.find_spec("vllm") or torch.cuda.is_available():
        pytest.skip("needs vLLM on its CPU platform")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("MOEKIT_VLLM", "1")
        patch.syspath_prepend(write_moekit_metadata(tmp_path_factory.mktemp("site")))
        helpers = importlib.import_module("tests.integrations.vllm_layers")
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
        from vllm.plugins import load_general_plugins

        # It prepares a whole engine for the CPU build, which this need not be.
        patch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", mock.Mock())
        load_general_plugins()
        yield helpers
        destroy_model_parallel()
        destroy_distributed_environment()
