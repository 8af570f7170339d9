"""vLLM's own MoE layer, from router logits to output, on seeded random weights."""

import functools
import os
import tempfile
import zlib
from pathlib import Path

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.v1.worker.workspace import init_workspace_manager

from moekit.measuring.workloads import Shape

# vLLM's `moe_backend` names that run on Hopper with a CUDA 13.0 driver and no FlashInfer.
BACKENDS = {
    "bf16": ("triton",),
    "fp8-block": ("triton", "deep_gemm", "humming"),
    "fp8-tensor": ("triton", "cutlass", "humming"),
    "mxfp8": ("humming",),
    "nvfp4": ("humming",),
    "mxfp4": ("triton", "humming"),
    "int4": ("humming",),
}
TUNED = "triton-tuned"
# What the names of its tuned files call a format.
TILE_KEYS = {"bf16": (None,), "fp8-block": ("fp8_w8a8", [128, 128]), "fp8-tensor": ("fp8_w8a8",)}
ACTIVATIONS = {"relu2": "relu2_no_mul", "swiglu-oai": "swigluoai"}


def backends(shape: Shape, format: str) -> list[str]:
    names = [name for name in BACKENDS[format] if shape.gated or name != "cutlass"]
    return [*names, TUNED] if borrowed_tiles(shape, format) else names


def borrowed_tiles(shape: Shape, format: str) -> dict[str, Path]:
    """The H200's tuned files for a layer that has none for this GPU, by the names they need."""
    if format not in TILE_KEYS:
        return {}
    own = fused_moe.get_config_file_name(shape.experts, shape.intermediate, *TILE_KEYS[format])
    folder = Path(fused_moe.__file__).with_name("configs")
    gpu, names = fused_moe.get_device_name_as_file_name(), (own, own.replace(".json", "_down.json"))
    h200 = {name: folder / name.replace(gpu, "NVIDIA_H200") for name in names}
    found = {name: path for name, path in h200.items() if path.exists()}
    return {} if (folder / own).exists() else found


@functools.cache
def tiles_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def use_tiles(files: dict[str, Path]) -> None:
    """In place of those that the last layer was given."""
    folder = Path(tiles_folder().name)
    for old in folder.iterdir():
        old.unlink()
    for name, path in files.items():
        (folder / name).symlink_to(path)
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    fused_moe.get_moe_configs.cache_clear()


def quantization(format: str) -> object:
    from vllm.model_executor.layers.quantization import fp8, modelopt, mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

    def compressed(layout: str, **scheme: dict) -> object:
        config = {"format": layout, "config_groups": {"all": {"targets": ["Linear"], **scheme}}}
        return compressed_tensors.CompressedTensorsConfig.from_config(config)

    int4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    static_fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"}
    return {
        "bf16": lambda: None,
        "fp8-block": lambda: fp8.Fp8Config(weight_block_size=[128, 128]),
        "fp8-tensor": lambda: compressed(
            "float-quantized", weights=static_fp8, input_activations=static_fp8
        ),
        "mxfp8": lambda: modelopt.ModelOptMxFp8Config(True, None, []),
        "nvfp4": lambda: modelopt.ModelOptNvFp4Config("NVFP4", True),
        "mxfp4": mxfp4.GptOssMxfp4Config,
        "int4": lambda: compressed("pack-quantized", weights=int4),
    }[format]()


@functools.cache
def start_single_rank() -> None:
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel()


def randomize(name: str, tensor: torch.Tensor, format: str) -> None:
    """Fill one parameter, in checkpoint format, so that outputs stay near unit size."""
    generator = torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()))

    def normal() -> torch.Tensor:
        return torch.randn(tensor.shape, device="cuda", generator=generator, dtype=torch.bfloat16)

    if name.endswith(("_weight", "_weight_packed")):
        if tensor.dtype.is_floating_point:
            tensor.copy_(normal() * (0.02 if format == "bf16" else 1))
        else:
            tensor.view(torch.uint8).random_(0, 256, generator=generator)
    elif name.endswith("_bias"):
        tensor.copy_(normal() * 0.02)
    elif name.endswith("_input_scale"):
        tensor.fill_(0.05)
    elif name.endswith("_weight_scale_2"):
        tensor.fill_(0.007)
    elif "_weight_scale" in name:  # uint8 scales are exponents with a bias of 127
        tensor.fill_({"mxfp8": 121, "mxfp4": 120, "nvfp4": 1, "int4": 0.004}.get(format, 0.02))


class Layer:
    """Called with hidden states and router logits, it gives the output."""

    capturable = True

    def __init__(self, shape: Shape, format: str, backend: str, device: torch.device) -> None:
        start_single_rank()
        init_workspace_manager(device)  # anew, so that its growth can be measured
        self.config = VllmConfig()
        self.config.kernel_config.moe_backend = "triton" if backend == TUNED else backend
        use_tiles(borrowed_tiles(shape, format) if backend == TUNED else {})
        routing = {}
        if shape.groups:
            routing = {
                "use_grouped_topk": True,
                "num_expert_group": shape.groups[0],
                "topk_group": shape.groups[1],
                "scoring_func": "sigmoid",
                "e_score_correction_bias": torch.zeros(shape.experts, device="cuda"),
            }
        with set_current_vllm_config(self.config), device, torch.no_grad():
            self.layer = FusedMoEFactory(
                shape.experts,
                shape.top_k,
                shape.hidden,
                shape.intermediate,
                params_dtype=torch.bfloat16,
                quant_config=quantization(format),
                prefix="model.layers.0.mlp.experts",
                activation=ACTIVATIONS.get(shape.activation, shape.activation),
                has_bias=shape.bias,
                ckpt_names=("w1", "w2", "w3" if shape.gated else None),
                **routing,
            )
            experts = self.layer.routed_experts
            for name, parameter in experts.named_parameters():
                if name.startswith(("w13_", "w2_")):
                    randomize(name, parameter.data, format)
            experts.quant_method.process_weights_after_loading(experts)

    @torch.no_grad()
    def __call__(self, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
        tokens = len(hidden_states)
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, tokens):
            return self.layer(hidden_states, router_logits)
