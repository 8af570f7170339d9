"""vLLM's own MoE layer, filled by its own loader. Importing this imports vLLM."""

import contextlib
import dataclasses
import functools
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization import (
    auto_awq,
    auto_gptq,
    fp8,
    modelopt,
    moe_wna16,
    mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.v1.worker.workspace import init_workspace_manager

import moekit
from tests.integrations.dialects import (
    FORMATS,
    checkpoint,
    compressed_config,
    gpt_oss_checkpoint,
    gptq_config,
)
from tests.support import build, random_rows, random_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 512, 256


def quantization(dialect):
    if dialect.startswith("compressed-"):
        return compressed_tensors.CompressedTensorsConfig.from_config(compressed_config(dialect))
    return {
        "bf16": lambda: None,
        "fp8": lambda: fp8.Fp8Config(weight_block_size=[128, 128]),
        "fp8-tensor": fp8.Fp8Config,
        "modelopt-fp8": lambda: modelopt.ModelOptFp8Config("FP8", True, None, []),
        "modelopt-mxfp8": lambda: modelopt.ModelOptMxFp8Config(True, None, []),
        "modelopt-nvfp4": lambda: modelopt.ModelOptNvFp4Config("NVFP4", True),
        "gptq": lambda: auto_gptq.AutoGPTQConfig.from_config(gptq_config(4)),
        "gptq-int8": lambda: auto_gptq.AutoGPTQConfig.from_config(gptq_config(8)),
        "awq": lambda: auto_awq.AutoAWQConfig.from_config(
            {"bits": 4, "group_size": 128, "zero_point": True}
        ),
        "mxfp4": mxfp4.Mxfp4Config,
        "gpt-oss": mxfp4.GptOssMxfp4Config,
        "gpt-oss-bf16": lambda: None,
        "moe-wna16": lambda: moe_wna16.MoeWNA16Config.from_config(gptq_config(4)),
    }[dialect]()


def make_weights(dialect, intermediate=INTERMEDIATE, **keywords):
    keywords.setdefault("bias", dialect.startswith("gpt-oss"))
    sizes = (EXPERTS, HIDDEN, intermediate)
    weights = random_weights(*sizes, format=FORMATS[dialect], device=DEVICE, **keywords)
    if dialect in ("compressed-w8a16", "gptq-int8"):  # whose checkpoints have 16-bit scales
        for name in ("gate", "up", "down"):
            weights[name].scale.copy_(weights[name].scale.bfloat16())
    return weights


def reference(dialect, weights, **arguments):
    if dialect.startswith("gpt-oss"):
        arguments["activation"] = "swiglu-oai"
    return build("reference", weights, **arguments)


def exact(dialect, weights, x, logits):
    """What a layer with the default router computes, in fp32."""
    return moekit.MoE(moekit.Router(EXPERTS, TOP_K), reference(dialect, weights))(x, logits=logits)


def inputs(tokens):
    return random_rows(tokens, HIDDEN, device=DEVICE), torch.randn(tokens, EXPERTS, device=DEVICE)


@functools.cache
def _start_one_rank():
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel()
    if DEVICE == "cuda":
        init_workspace_manager(torch.device("cuda:0"))


class Layer:
    """`parallel` holds fields of `FusedMoEParallelConfig`. The other ranks do not exist."""

    def __init__(
        self,
        dialect,
        *,
        backend="auto",
        max_tokens=1,
        intermediate=INTERMEDIATE,
        parallel=None,
        configure=lambda config: None,
        gate=False,
        **settings,
    ):
        _start_one_rank()
        self.dialect, self.config = dialect, VllmConfig()
        self.config.kernel_config.moe_backend = backend
        self.config.scheduler_config.max_num_batched_tokens = max_tokens
        configure(self.config)
        alone = FusedMoEParallelConfig.make_no_parallel()
        self.parallel = dataclasses.replace(alone, **parallel or {})
        if dialect.startswith("gpt-oss"):
            from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

            own = {"routed_experts_cls": GptOssRoutedExperts, "activation": "swigluoai"}
            settings = {**own, "has_bias": True, **settings}
        # The GPU build of vLLM has no CPU kernels for its methods to choose from.
        choosing = contextlib.nullcontext if DEVICE == "cuda" else skip_checkpoint_backend_selection
        as_rank = mock.patch.object(factory, "make_parallel_config", return_value=self.parallel)
        with self.context(), choosing(), as_rank:
            if gate:
                settings["gate"] = GateLinear(HIDDEN, EXPERTS, params_dtype=torch.bfloat16)
                settings["gate"].weight.normal_(0, HIDDEN**-0.5)
            self.runner = factory.FusedMoEFactory(
                *(EXPERTS, TOP_K, HIDDEN, intermediate),
                params_dtype=torch.bfloat16,
                prefix="model.layers.0.mlp.experts",
                **{"quant_config": quantization(dialect), **settings},
            )
        self.experts = self.runner.routed_experts

    @contextlib.contextmanager
    def context(self):
        with set_current_vllm_config(self.config), torch.device(DEVICE), torch.no_grad():
            yield

    def fill(self, weights):
        with self.context():
            if self.dialect.startswith("gpt-oss"):
                assert self._fill_as_gpt_oss(weights)
            else:
                assert list(self.runner.load_weights(checkpoint(self.dialect, weights)))

    def load(self, weights):
        self.fill(weights)
        with self.context():
            self.experts.quant_method.process_weights_after_loading(self.experts)
        return self

    def _fill_as_gpt_oss(self, weights):
        """The model's own `load_weights`, on a model that has nothing but these experts."""
        from vllm.model_executor.models.gpt_oss import GptOssModel

        model, modules = GptOssModel.__new__(GptOssModel), torch.nn.ModuleDict
        torch.nn.Module.__init__(model)
        model.layers = modules({"0": modules({"mlp": modules({"experts": self.runner})})})
        model.parallel_config = self.config.parallel_config
        model.config = SimpleNamespace(
            num_local_experts=EXPERTS, intermediate_size=self.experts.moe_config.intermediate_size
        )
        if self.dialect == "gpt-oss":
            model.config.quantization_config = {"quant_method": "mxfp4"}
        rank = (self.parallel.tp_size, self.parallel.tp_rank)
        with mock.patch.object(
            FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", return_value=rank
        ):
            return model.load_weights(gpt_oss_checkpoint(weights))

    @torch.no_grad()
    def __call__(self, x, logits, is_padding=None):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, len(x)):
            get_forward_context().is_padding = is_padding
            return self.runner(x.clone(), logits)


def behind_a_transport(dialect, weights, format, *, capacity=16, **settings):
    """Both ranks of data with expert parallelism, whose outputs sum to the layer's.

    Their transports are those of vLLM's that send nothing, so each sees all the tokens.
    """
    layers = []
    for rank in range(2):
        transport = {
            "standard": MoEPrepareAndFinalizeNoDPEPModular(),
            "batched": BatchedPrepareAndFinalize(capacity, EXPERTS // 2, 1, rank),
        }[format]
        parallel = {"use_ep": True, "dp_size": 2, "dp_rank": rank, "ep_size": 2, "ep_rank": rank}
        layers.append(Layer(dialect, parallel=parallel, **settings))
        choice = "moekit.integrations.vllm.method.maybe_make_prepare_finalize"
        with mock.patch(choice, return_value=transport):
            layers[-1].load(weights)
        assert layers[-1].experts.quant_method.moe_kernel.prepare_finalize is transport
    return layers
