"""Chooses a layer's kernel, and brings rows and routes into the form that the kernels take."""

import torch

from moekit.activation import Activation
from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.elementwise import quantize_on_device
from moekit.backends.flashinfer import colonels, cute_dsl, library, masked, trtllm
from moekit.backends.flashinfer.kernel import (
    LARGEST_TOP_K,
    MOST_TOKENS,
    Kernel,
    PaddedRows,
)
from moekit.backends.flashinfer.layout import FusedLayout, pad
from moekit.backends.flashinfer.routes import local_routes
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.repacking import WeightLayout
from moekit.backends.triton.availability import on_device
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.formats.tensors import has_tensor_scale
from moekit.formats.weights import Weight, format_name, format_of
from moekit.routing import Routing

KERNELS: tuple[type[Kernel], ...] = (
    trtllm.TrtLlmFp8Tensor,
    trtllm.TrtLlmFp8Block,
    masked.Nvfp4WithSlabs,
    cute_dsl.CuteDslBf16,
    colonels.ColonelsFp8Block,
)
# For `workspace_bytes`: the tallest tile that an expert's rows are padded to, and room for the
# buffers that do not grow with the batch.
_TALLEST_TILE, _FIXED_BYTES = 256, 32 << 20


class FlashInferBackend(Backend):
    name = "flashinfer"

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self._kernel = _kernel_for(description, description.device)(description)

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        try:
            kernel = _kernel_for(description, device)
        except MoEError as refusal:
            return str(refusal)
        return (
            _why_unsuited(description, kernel)
            or _why_other_quantization(description, kernel)
            or kernel.declines(description)
            or library.why_missing(kernel.functions)
        )

    @classmethod
    def weight_layout(cls, description: Description) -> WeightLayout:
        return FusedLayout(description, _kernel_for(description, description.device).arrangement)

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        kernel, top_k = self._kernel, routing.ids.shape[1]
        if isinstance(kernel, masked.Nvfp4WithSlabs) and kernel.takes_slabs(routing):
            with on_device(x.device):
                return self._cropped(kernel.run_slabs(self._padded(x), routing), x.dtype)
        if top_k > LARGEST_TOP_K:
            return in_chunks(self._sum_of_routes, x, routing, self._routes_chunk(top_k))
        return in_chunks(self._sum, x, routing, self._chunk(top_k))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._routes, x, routing, self._routes_chunk(routing.ids.shape[1]))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        if top_k > 1:  # or the rows may be slabs, which are not cut into chunks
            tokens = min(tokens, self._chunk(top_k))
        apart = min(tokens, self._routes_chunk(top_k)) * top_k * self._token_bytes(1)
        padding = _TALLEST_TILE * self.description.local_experts * self._kernel.route_bytes()
        return _FIXED_BYTES + padding + max(tokens * self._token_bytes(top_k), apart)

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        # `routes` makes a token of each route, so its calls reach other variants.
        most, variant = self._routes_chunk(top_k), self._kernel.variant
        sizes = {
            (variant(tokens, top_k), variant(min(tokens, most) * top_k, 1)): tokens
            for tokens in range(1, min(max_tokens, self._chunk(top_k)) + 1)
        }
        return list(sizes.values())

    def describe(self, top_k: int) -> list[str]:
        hidden, intermediate, *_ = self._kernel.sizes
        return [*self._kernel.describe(), f"weights padded to {hidden} x {intermediate}"]

    def _token_bytes(self, top_k: int) -> int:
        # A row is quantized, padded and repeated, and its output is cropped and converted.
        return 16 * self._kernel.sizes.hidden + top_k * self._kernel.route_bytes()

    def _chunk(self, top_k: int) -> int:
        return min(MOST_TOKENS, tokens_per_chunk(self._token_bytes(top_k)))

    def _routes_chunk(self, top_k: int) -> int:
        return max(1, self._chunk(1) // top_k)

    def _sum(self, x: Rows, routing: Routing) -> torch.Tensor:
        return self._launch(self._padded(x), routing, x.dtype)

    def _sum_of_routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        holes = self.description.local_ids(routing.ids) < 0
        weights = routing.weights.float().masked_fill(holes, 0)
        return (self._routes(x, routing) * weights[..., None]).sum(1).to(x.dtype)

    def _routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        """The kernels only give sums, so each route is a token of its own, with a weight of 1."""
        ids, rows = routing.ids, self._padded(x).repeated(routing.ids.shape[1])
        alone = Routing(ids.reshape(-1, 1), ids.new_ones(ids.numel(), 1, dtype=torch.float32))
        return self._launch(rows, alone, x.dtype).unflatten(0, ids.shape)

    def _launch(self, x: PaddedRows, routing: Routing, dtype: torch.dtype) -> torch.Tensor:
        routing = local_routes(self.description, routing)
        with on_device(x.data.device):
            return self._cropped(self._kernel.run(x, routing), dtype)

    def _cropped(self, output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return output[:, : self.description.hidden_size].to(dtype).contiguous()

    def _padded(self, x: Rows) -> PaddedRows:
        format, tokens, hidden = self._kernel.rows, x.shape[0], self._kernel.sizes.hidden
        if isinstance(x, torch.Tensor):
            if format is None:
                return PaddedRows(pad(x, (tokens, hidden)))
            x = quantize_on_device(x, format, self.description.input_scale)
        if not _multiplies_alike(x.format, format):
            expected = format or "a tensor"
            raise MoEError(f"x is {x.format}; FlashInfer's {self._kernel.name} expects {expected}")
        data = pad(x.data, (tokens, hidden // 2 if x.format.element == "e2m1" else hidden))
        if (group := x.format.group[1]) is None:
            return PaddedRows(data, tensor_scale=x.scale.view(()))
        return PaddedRows(data, pad(x.scale, (tokens, hidden // group), 1), x.global_scale)


def _multiplies_alike(found: Format | None, wanted: Format | None) -> bool:
    """FP8 scales that are powers of two are held as fp32 too."""
    if found is None or wanted is None:
        return found is wanted
    return (found.element, found.group) == (wanted.element, wanted.group)


def _takes(kernel: type[Kernel], weight: Weight) -> bool:
    if isinstance(weight, torch.Tensor) and weight.dtype != torch.bfloat16:
        return False
    return _multiplies_alike(format_of(weight), kernel.weights)


def _kernel_for(layer: Description, device: torch.device) -> type[Kernel]:
    if (architecture := library.architecture_of(device)) is None:
        raise MoEError(f"it needs an NVIDIA GPU, and the weights are on {device}")
    kernels = [kernel for kernel in KERNELS if architecture in kernel.architectures]
    if not kernels:
        raise MoEError(f"it needs sm_90, sm_100 or sm_103, and the GPU is sm_{architecture}")
    for kernel in kernels:
        if _takes(kernel, layer.up) and _takes(kernel, layer.down):
            return kernel
    formats = " or ".join(str(kernel.weights or "bfloat16") for kernel in kernels)
    found = " and ".join(dict.fromkeys(map(format_name, (layer.up, layer.down))))
    raise MoEError(f"on sm_{architecture} it needs weights that are all {formats}, not {found}")


def _why_unsuited(layer: Description, kernel: type[Kernel]) -> str | None:
    if layer.gate is None and not kernel.takes_relu2:
        return f"its {kernel.name} kernel needs gated experts"
    if layer.activation != Activation("relu2" if layer.gate is None else "silu"):
        return "it needs silu with a gate and no limit, or relu2 without a gate"
    if any(bias is not None for bias in (layer.gate_bias, layer.up_bias, layer.down_bias)):
        return "it adds no biases"
    if layer.weight_on_input:
        return "it applies a route's weight to the output, not the input"
    if layer.options.batch_invariant:
        return "its tiles change with the batch, so it is not batch invariant"
    if layer.hidden_size % 16:
        return "it needs a hidden size that is a multiple of 16"
    most = kernel.most_experts // kernel.arrangement.sizes(layer).slices
    if layer.local_experts > most:
        return f"its {kernel.name} kernel takes at most {most} experts of this size"
    if not layer.owns_weights:
        return (
            "it repacks the weights, and these are borrowed; load them with moekit, or build the "
            "layer on the CPU and move it with .to()"
        )
    return None


def _why_other_quantization(layer: Description, kernel: type[Kernel]) -> str | None:
    rows, scales = kernel.rows, (layer.input_scale, layer.down_input_scale)
    names = ["none" if rows is None else rows.name]
    if rows is None or rows.element == "e4m3":  # "auto" never quantizes to FP4
        names.append("auto")
    if layer.options.input_format not in names:
        return f"its {kernel.name} kernel needs an input_format of {' or '.join(names)}"
    if rows is None or not has_tensor_scale(rows):
        is_static = any(scale is not None for scale in scales)
        return f"its {kernel.name} kernel takes no static scales" if is_static else None
    if any(scale is None for scale in scales):
        return f"its {kernel.name} kernel needs an input_scale and a down_input_scale"
    return None
