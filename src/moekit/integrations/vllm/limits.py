"""The set-ups that are left to vLLM, whatever the weights' format. Importing this imports vLLM."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.platforms import current_platform

from moekit.backends.triton.availability import why_unavailable
from moekit.errors import MoEError

GPT_OSS = "GptOssRoutedExperts"
_UNQUANTIZED = "UnquantizedFusedMoEMethod"
# These deliver plain rows, with global ids or in slabs, and ask for no layout of the weights.
_TRANSPORTS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "flashinfer_nvlink_one_sided",
)
# On Blackwell these models decode with kernels of their own, on the layer's weights.
_OWN_DECODE_ON_SM100 = ("Flint", "Glm5Next")


def require_supported(layer: Any, stock: Any) -> None:
    for reason in _reasons(layer, type(stock).__name__):
        raise MoEError(reason)


def _reasons(layer: Any, method: str) -> Iterator[str]:
    moe, config = layer.moe_config, get_current_vllm_config()
    device = torch.device(moe.device)
    if moe.moe_backend != "auto":
        yield f"--moe-backend is {moe.moe_backend}"
    if device.type != "cpu" and (reason := why_unavailable(device)):
        yield reason
    if config.load_config.load_format == "ipc_cache":
        yield "--load-format ipc_cache shares weights in the layouts of vLLM's kernels"
    if _decodes_on_its_own(config):
        yield "the model's decode kernels need the layout of one of vLLM's backends"
    if moe.is_lora_enabled:
        yield "it uses LoRA"
    if getattr(layer.quant_config, "online_quantization_config", None):
        yield "it uses online quantization"
    if envs.VLLM_STRICT_QUANT_SCHEME and method != _UNQUANTIZED:
        yield "VLLM_STRICT_QUANT_SCHEME asks for the checkpoint's activation quantization"
    is_gpt_oss = type(layer).__name__.endswith(GPT_OSS)
    if is_gpt_oss and method not in (_UNQUANTIZED, "GptOssMxfp4MoEMethod"):
        yield "gpt-oss's loader for this format needs vLLM's own method"
    yield from _parallel_reasons(moe, config.parallel_config)


def _decodes_on_its_own(config: Any) -> bool:
    model = getattr(config.model_config, "architecture", None) or ""
    return config.kernel_config.monokernel or (
        model.startswith(_OWN_DECODE_ON_SM100) and current_platform.is_device_capability_family(100)
    )


def _parallel_reasons(moe: Any, engine: Any) -> Iterator[str]:
    parallel = moe.moe_parallel_config
    if engine.enable_elastic_ep:
        yield "it uses elastic expert parallelism"
    has_transport = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    if has_transport and parallel.all2all_backend not in _TRANSPORTS:
        yield f"its all-to-all backend is {parallel.all2all_backend}"
    if maybe_roundup_layer_hidden_size(moe.hidden_dim, moe.in_dtype, parallel) != moe.hidden_dim:
        yield f"{parallel.all2all_backend} pads the hidden size of {moe.hidden_dim}"
