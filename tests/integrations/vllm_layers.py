"""vLLM's own MoE layer, filled by its own loader. Importing this imports vLLM.

As a script, it compares the plug-in with stock vLLM on a GPU, and prints the figures as JSON.
"""

import contextlib
import faulthandler
import functools
import json
import os
import sys
import tempfile
import time
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

import moekit
from tests.backends.gpu import compilations, host_microseconds
from tests.support import random_rows, random_weights, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 512, 256

FORMATS = {
    "bf16": None,
    "fp8": "fp8-block",
    "compressed-fp8": "fp8-block",
    "modelopt-nvfp4": "nvfp4",
    "compressed-nvfp4": "nvfp4",
}


def quantization(dialect):
    def compressed(layout, **scheme):
        config = {"format": layout, "config_groups": {"all": {"targets": ["Linear"], **scheme}}}
        return compressed_tensors.CompressedTensorsConfig.from_config(config)

    eight, four = ({"num_bits": bits, "type": "float", "symmetric": True} for bits in (8, 4))
    match dialect:
        case "fp8":
            return fp8.Fp8Config(weight_block_size=[128, 128])
        case "fp8-tensor":
            return fp8.Fp8Config()
        case "compressed-fp8":
            return compressed(
                "float-quantized",
                weights={**eight, "strategy": "block", "block_structure": [128, 128]},
                input_activations={
                    **eight,
                    "strategy": "group",
                    "group_size": 128,
                    "dynamic": True,
                },
            )
        case "modelopt-nvfp4":
            return modelopt.ModelOptNvFp4Config("NVFP4", True)
        case "compressed-nvfp4":
            scheme = {**four, "strategy": "tensor_group", "group_size": 16}
            return compressed("nvfp4-pack-quantized", weights=scheme)


def checkpoint(dialect, weights):
    """The names and tensors that a checkpoint of this dialect has for `Experts`' arguments."""
    for name in ("gate", "up", "down"):
        weight = weights[name]
        match dialect:
            case "bf16":
                parts = {"weight": weight}
            case "fp8":
                parts = {"weight": weight.data, "weight_scale_inv": weight.scale}
            case "compressed-fp8":
                parts = {"weight": weight.data, "weight_scale": weight.scale}
            case "modelopt-nvfp4":
                parts = {"weight": weight.data, "weight_scale": weight.scale}
                parts["weight_scale_2"] = weight.global_scale
                parts["input_scale"] = torch.ones_like(weight.global_scale)
            case "compressed-nvfp4":
                parts = {"weight_packed": weight.data, "weight_scale": weight.scale}
                parts["weight_global_scale"] = 1 / weight.global_scale[:, None]
        if f"{name}_bias" in weights:
            parts["bias"] = weights[f"{name}_bias"]
        for suffix, stack in parts.items():
            for expert, tensor in enumerate(stack):
                yield f"{expert}.{name}_proj.{suffix}", tensor


def make_weights(dialect, **keywords):
    sizes = (EXPERTS, HIDDEN, INTERMEDIATE)
    return random_weights(*sizes, format=FORMATS[dialect], device=DEVICE, **keywords)


@functools.cache
def _start_one_rank():
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel()
    if DEVICE == "cuda":
        init_workspace_manager(torch.device("cuda:0"))


class Layer:
    def __init__(self, dialect, *, backend="auto", max_tokens=1, **settings):
        _start_one_rank()
        self.dialect, self.config = dialect, VllmConfig()
        self.config.kernel_config.moe_backend = backend
        self.config.scheduler_config.max_num_batched_tokens = max_tokens
        # The GPU build of vLLM has no CPU kernels for its methods to choose from.
        choosing = contextlib.nullcontext if DEVICE == "cuda" else skip_checkpoint_backend_selection
        with set_current_vllm_config(self.config), torch.device(DEVICE), choosing():
            self.runner = FusedMoEFactory(
                *(EXPERTS, TOP_K, HIDDEN, INTERMEDIATE),
                params_dtype=torch.bfloat16,
                quant_config=quantization(dialect),
                prefix="model.layers.0.mlp.experts",
                **settings,
            )
        self.experts = self.runner.routed_experts

    @torch.no_grad()
    def load(self, weights):
        with set_current_vllm_config(self.config), torch.device(DEVICE):
            assert list(self.runner.load_weights(checkpoint(self.dialect, weights)))
            self.experts.quant_method.process_weights_after_loading(self.experts)
        return self

    @torch.no_grad()
    def __call__(self, x, logits):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, len(x)):
            return self.runner(x.clone(), logits)


def inputs(tokens):
    return random_rows(tokens, HIDDEN, device=DEVICE), torch.randn(tokens, EXPERTS, device=DEVICE)


def _with_one_global_scale(weights):
    """Stock vLLM would use the gate's for both."""
    if (overall := getattr(weights["gate"], "global_scale", None)) is not None:
        weights["up"].global_scale.copy_(overall)
    return weights


def _replayed(layer, x, logits):
    """Captured on other tokens and another routing than it is replayed on."""
    held, graph = inputs(len(x)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*held)
    held[0].copy_(x)
    held[1].copy_(logits)
    graph.replay()
    return output.clone()


def _switch_on():
    os.environ["MOEKIT_VLLM"] = "1"
    load_general_plugins()


def _note(*words):
    """So that a run that is cut short shows how far it came."""
    print(f"{time.process_time():.0f} s of CPU:", *words, flush=True)


def compare_with_stock(dialect):
    weights = _with_one_global_scale(make_weights(dialect))
    _switch_on()
    plugged = Layer(dialect).load(weights)
    _note("the plug-in's layer is loaded")
    reference = moekit.Experts(**weights, options=moekit.Options(backend="reference"))
    exact = moekit.MoE(moekit.Router(EXPERTS, TOP_K), reference)
    # Several single tokens, since the rounding error of one is noisy.
    batches = {"prefill": [inputs(300)], "decode": [inputs(1) for _ in range(16)]}

    def outputs(call):
        return {name: torch.cat([call(*one) for one in each]) for name, each in batches.items()}

    errors = {}

    def compare(label, found, expected):
        errors[label] = {name: relative_error(found[name], expected[name]) for name in batches}
        _note(label, errors[label])

    eager, fp32 = outputs(plugged), outputs(lambda x, logits: exact(x, logits=logits))
    compare("plug-in to fp32", eager, fp32)
    compare("graph to eager", outputs(functools.partial(_replayed, plugged)), eager)
    # Last, since Humming compiles its kernels, which can be slow.
    backend = "humming" if "nvfp4" in dialect else "triton"
    with mock.patch.dict(op_registry_oot, clear=True):
        stock = Layer(dialect, backend=backend, max_tokens=2048)
    _note("the stock layer is built")
    theirs = outputs(stock.load(weights))
    compare("stock to fp32", theirs, fp32)
    compare("plug-in to stock", eager, theirs)
    methods = [type(layer.experts.quant_method).__name__ for layer in (stock, plugged)]
    return {"methods": methods, "errors": errors}


def compiles_after_the_first_call(dialect):
    _switch_on()
    layer = Layer(dialect, max_tokens=12).load(make_weights(dialect))
    with compilations() as first:
        layer(*inputs(12))
    with compilations() as later:
        for tokens in range(1, 13):
            layer(*inputs(tokens))
    return {"first": len(first), "later": later}


@torch.no_grad()
def host_times(dialect):
    """Microseconds from logits to output. vLLM enters its contexts once a step, so not in these."""
    weights, (x, logits) = make_weights(dialect), inputs(1)

    def in_vllm(layer):
        with set_current_vllm_config(layer.config), set_forward_context(None, layer.config, 1):
            return host_microseconds(lambda: layer.runner(x, logits))

    stock = in_vllm(Layer(dialect, backend="triton").load(weights))
    _switch_on()
    own = moekit.MoE(moekit.Router(EXPERTS, TOP_K), moekit.Experts(**weights))
    return {
        "stock": stock,
        "plugged": in_vllm(Layer(dialect).load(weights)),
        "moekit": host_microseconds(lambda: own(x, logits=logits)),
    }


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(150)  # shows where a slow run is, and lets it go on
    _note("vLLM is imported")
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
