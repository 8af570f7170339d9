"""SGLang's own runner, and its layer filled by its own loader. Importing this imports SGLang."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.layers.moe import MoeRunner, MoeRunnerBackend, MoeRunnerConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import fp8, modelopt_quant, moe_wna16, mxfp4, w8a8_int8
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.runtime_context import get_context, get_parallel

from tests.integrations.dialects import (
    checkpoint,
    compressed_config,
    gpt_oss_checkpoint,
    gptq_config,
)

Weights = TritonMoeQuantInfo
_GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}


@contextlib.contextmanager
def launched(**flags):
    """As one rank of a server that was launched with these flags."""
    ranks = {"moe_ep_rank": 0, "moe_tp_rank": 0, "tp_group": SimpleNamespace(device="cpu")}
    with get_context().override_server_args(moe_runner_backend="triton", **flags):
        initialize_moe_config()
        with get_parallel().override(**ranks):
            yield


def runner(**settings):
    made = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(**settings))
    made.fused_func = mock.Mock(name="SGLang's kernels, which need a GPU")
    return made


def dispatched(x, routing):
    return StandardDispatchOutput(x, None, StandardTopKOutput(routing.weights, routing.ids, None))


def _quantization(dialect):
    return {
        "bf16": lambda: None,
        "fp8": lambda: fp8.Fp8Config(True, weight_block_size=[128, 128]),
        "fp8-tensor": lambda: fp8.Fp8Config(True),
        "modelopt-fp8": lambda: modelopt_quant.ModelOptFp8Config(True),
        # SGLang has no compressed-tensors scheme for INT8 experts on a GPU.
        "compressed-int8": w8a8_int8.W8A8Int8Config,
        "gpt-oss": lambda: mxfp4.Mxfp4Config(is_checkpoint_mxfp4_serialized=True),
        "gptq": lambda: moe_wna16.MoeWNA16Config.from_config(gptq_config(4)),
    }.get(
        dialect,
        lambda: compressed_tensors.CompressedTensorsConfig.from_config(compressed_config(dialect)),
    )()


@torch.no_grad()
def loaded_layer(dialect, weights):
    experts, intermediate, hidden = weights["up"].shape
    layer = FusedMoE(
        *(experts, hidden, intermediate),
        layer_id=0,
        top_k=2,
        params_dtype=torch.bfloat16,
        quant_config=_quantization(dialect),
        prefix="model.layers.0.mlp.experts",
        **_GPT_OSS if dialect == "gpt-oss" else {},
    )
    if dialect == "gpt-oss":
        _fill_stacked(layer, gpt_oss_checkpoint(weights))
    else:
        _fill(layer, checkpoint(dialect, weights))
    layer.quant_method.process_weights_after_loading(layer)
    if dialect == "bf16":  # whose method has a forward of its own for the CPU
        layer.quant_method.forward = layer.quant_method.forward_cuda
    return layer


def _fill(layer, tensors):
    parameters = dict(layer.named_parameters(prefix="experts"))
    names = ("gate_proj", "down_proj", "up_proj")
    places = FusedMoE.make_expert_params_mapping(*names, layer.num_experts)
    for name, tensor in tensors:
        name = f"experts.{name}"
        target, source, expert, shard = next(one for one in places if one[1] in name)
        name = name.replace(source, target)
        parameters[name].weight_loader(parameters[name], tensor, name, shard, expert)


def _fill_stacked(layer, tensors):
    for path, tensor in tensors:
        name = path.rpartition(".")[2].replace("bias", "weight_bias")
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor.reshape(parameter.shape), name, None, None)
