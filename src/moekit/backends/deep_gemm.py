"""FP8 block experts on DeepGEMM's grouped GEMMs, with moekit's permutation and PyTorch around them.

It is written as an outside backend is: the selector finds it through an entry point.
"""

import functools
import importlib
import math
from types import ModuleType
from typing import NamedTuple

import torch

from moekit.activation import activate
from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.interface import Backend, Description, Rows
from moekit.backends.routing import sort_on_device
from moekit.backends.triton.availability import on_device
from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.formats.gate_up import join_gate_up
from moekit.formats.tensors import QuantizedRows, QuantizedWeight, quantize_rows
from moekit.routing import Routing

# The side of a weight's block, and the most rows in a tile of the masked GEMM.
_BLOCK = 128
_ROWS = Format("fp8-group128")


class _Layout(NamedTuple):
    """Where the routes lie in a GEMM's operands."""

    shape: tuple[int, ...]  # contiguous: (rows,); masked: (experts, capacity)
    groups: torch.Tensor  # contiguous: each row's expert, or -1; masked: each expert's count
    places: torch.Tensor  # each route's row; holes share a spare one past the end


class DeepGemmBackend(Backend):
    name = "deep_gemm"

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        return _why_unsuited(description) or _why_unavailable(device)

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._sum, x, routing, self._chunk(routing.ids.shape[1]))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._routes, x, routing, self._chunk(routing.ids.shape[1]))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        layer = self.description
        padded_row = 4 * (layer.hidden_size + layer.intermediate_size)
        padding = (2 * _BLOCK * layer.local_experts + 1) * padded_row
        return padding + min(tokens, self._chunk(top_k)) * self._token_bytes(top_k)

    def warmup_sizes(self, max_tokens: int, top_k: int) -> list[int]:
        # DeepGEMM picks tiles by rules that it does not expose, so this reaches every shape.
        experts = self.description.local_experts
        shapes = {
            (_shape(tokens * top_k, experts), min(tokens * top_k, _BLOCK)): tokens
            for tokens in range(1, min(max_tokens, self._chunk(top_k)) + 1)
        }
        return list(shapes.values())

    def describe(self, top_k: int) -> list[str]:
        return [f"masked layout up to {_BLOCK} routes, then contiguous; activations {_ROWS}"]

    def _token_bytes(self, top_k: int) -> int:
        layer = self.description
        return 16 * layer.hidden_size + top_k * (
            16 * layer.hidden_size + 32 * layer.intermediate_size + 128
        )

    def _chunk(self, top_k: int) -> int:
        return tokens_per_chunk(self._token_bytes(top_k))

    def _sum(self, x: Rows, routing: Routing) -> torch.Tensor:
        outputs = self._routes(x, routing).float()
        if not self.description.weight_on_input:
            holes = self.description.local_ids(routing.ids) < 0
            outputs *= routing.weights.masked_fill(holes, 0)[..., None]
        return outputs.sum(1).to(x.dtype)

    def _routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        layer = self.description
        ids = layer.local_ids(routing.ids)
        layout = _arrange(ids.flatten(), layer.local_experts)
        data, scale = (part.repeat_interleave(ids.shape[1], 0) for part in _in_groups(x))
        if layer.weight_on_input:
            scale = scale * routing.weights.reshape(-1, 1)
        products = [_multiply(data, scale, *weight, layout) for weight in _first_weights(layer)]
        first = torch.cat(products, 1).float()
        gate, up = (None, first) if layer.gate is None else first.chunk(2, 1)
        hidden = _in_groups(activate(layer.activation, gate, up))
        assert isinstance(layer.down, QuantizedWeight)
        outputs = _multiply(*hidden, layer.down.data, layer.down.scale, layout)
        return outputs.unflatten(0, ids.shape).masked_fill_(ids[..., None] < 0, 0).to(x.dtype)


def _shape(routes: int, experts: int) -> tuple[int, ...]:
    """Enough rows for the worst routing, so that the host need not wait for the counts."""
    if routes <= _BLOCK:
        return experts, _BLOCK
    alignment = _library().get_mk_alignment_for_contiguous_layout()
    return ((routes // alignment + min(experts, routes)) * alignment,)


def _arrange(ids: torch.Tensor, experts: int) -> _Layout:
    shape, device = _shape(len(ids), experts), ids.device
    rows, masked = math.prod(shape), len(shape) == 2
    counts = ids.new_zeros(experts + 1).scatter_add_(0, ids + 1, torch.ones_like(ids))[1:]
    if masked:
        starts = _BLOCK * torch.arange(experts, device=device)
    else:
        padded = counts + -counts % _library().get_mk_alignment_for_contiguous_layout()
        starts = padded.cumsum(0) - padded
    gaps = starts - (counts.cumsum(0) - counts)
    places = (sort_on_device(ids, experts) + gaps[ids]).masked_fill_(ids < 0, rows)
    if masked:
        return _Layout(shape, counts.int(), places)
    owners = ids.new_full((rows + 1,), -1).scatter_(0, places, ids)
    return _Layout(shape, owners[:-1].int(), places)


def _multiply(
    data: torch.Tensor,
    scale: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    layout: _Layout,
) -> torch.Tensor:
    """Each route's row times its expert's matrix, in bf16. A hole's result may be anything."""
    rows = math.prod(layout.shape)

    def placed(values: torch.Tensor) -> torch.Tensor:
        spread = values.new_empty(rows + 1, values.shape[1])
        return spread.index_copy_(0, layout.places, values)[:-1].unflatten(0, layout.shape)

    outputs = data.new_empty(rows + 1, weight.shape[1], dtype=torch.bfloat16)
    operands = (
        (placed(data).view(weight.dtype), placed(scale)),
        (weight, weight_scale.contiguous()),
        outputs[:-1].unflatten(0, layout.shape),
        layout.groups,
    )
    with on_device(data.device):
        if len(layout.shape) == 1:
            _library().m_grouped_fp8_gemm_nt_contiguous(*operands)
        else:
            _library().m_grouped_fp8_gemm_nt_masked(*operands, -(-len(data) // len(weight)))
    return outputs[layout.places]


def _in_groups(x: Rows) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes as bytes, and an fp32 scale for each 128 columns."""
    if not isinstance(x, QuantizedRows):
        x = quantize_rows(x, _ROWS)
    elif not x.format.name.startswith("fp8") or x.format.group[1] not in (None, _BLOCK):
        raise MoEError(f"x is {x.format}; deep_gemm expects fp8-group128, fp8-token or fp8-tensor")
    return x.data.view(torch.uint8), x.scale.expand(x.shape[0], x.shape[1] // _BLOCK)


def _first_weights(layer: Description) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The data and scales of gate and up: as one matrix, if they are the halves of one."""
    weights = [one for one in (layer.gate, layer.up) if isinstance(one, QuantizedWeight)]
    joined = join_gate_up(weights[0].data, weights[1].data) if len(weights) == 2 else None
    if joined is not None and not joined[1] and joined[0].is_contiguous():
        return [(joined[0], torch.cat([one.scale for one in weights], 1))]
    return [(one.data, one.scale) for one in weights]


def _why_unsuited(layer: Description) -> str | None:
    for weight in (layer.up, layer.down):
        if not isinstance(weight, QuantizedWeight) or weight.format.group != (_BLOCK, _BLOCK):
            return f"it needs fp8-block weights with blocks of {_BLOCK}"
    assert isinstance(layer.down, QuantizedWeight)
    if layer.hidden_size % _BLOCK or layer.intermediate_size % _BLOCK:
        return f"it needs sizes that are multiples of {_BLOCK}"
    matrices = [layer.down.data, *(data for data, _ in _first_weights(layer))]
    if not all(one.is_contiguous() and one.storage_offset() % 16 == 0 for one in matrices):
        return "it needs weights that are contiguous and aligned"
    if any(bias is not None for bias in (layer.gate_bias, layer.up_bias, layer.down_bias)):
        return "it adds no biases"
    if layer.input_scale is not None or layer.down_input_scale is not None:
        return "it takes no static scales"
    if layer.options.input_format not in ("auto", _ROWS.name):
        return f"it always rounds activations to {_ROWS}"
    if layer.options.batch_invariant:
        return "its layout and tiles change with the batch, so it is not batch invariant"
    return None


def _why_unavailable(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return f"it needs an NVIDIA GPU, and the weights are on {device}"
    if (major := torch.cuda.get_device_capability(device)[0]) != 9:
        return f"DeepGEMM takes fp32 scales on compute capability 9 only, and the GPU has {major}"
    try:
        _library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"DeepGEMM does not import, on its own or from vLLM ({error})"
    return None


@functools.cache
def _library() -> ModuleType:
    try:
        return importlib.import_module("deep_gemm")
    except ModuleNotFoundError:
        return importlib.import_module("vllm.third_party.deep_gemm")
