"""Seeded layers and inputs, and the comparison of a backend's output with the reference's."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from moekit.activation import Activation
from moekit.backends.interface import Backend, Description, Rows, in_own_layout
from moekit.backends.reference import ReferenceBackend
from moekit.backends.tolerances import error_bound
from moekit.errors import MoEError, require_tensor
from moekit.formats.format import Format
from moekit.formats.gate_up import split_gate_up
from moekit.formats.tensors import quantize
from moekit.formats.weights import ROWS, Weight, alignment
from moekit.options import Options
from moekit.routing import Routing

EXPERTS, TOP_K = 4, 3

# One token's error is noisier than a batch's, but a wrong token is off by about 1.
_TOKEN_SLACK = 3


@dataclass(frozen=True, kw_only=True)
class Layer:
    """What a case varies. `storage` is "separate", "halves", "interleaved" or "transposed"."""

    format: Format | str | None = None
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 256
    intermediate: int = 384
    activation: Activation = Activation("silu")  # noqa: RUF009 (it is frozen)
    gated: bool = True
    bias: bool = False
    storage: str = "separate"
    expert_map: tuple[int, ...] | None = None
    weight_on_input: bool = False
    input_format: str = "none"
    static_scales: bool = False
    batch_invariant: bool = False

    def describe(self, backend: str, device: torch.device) -> Description:
        generator = torch.Generator().manual_seed(0)

        def weight(rows: int, columns: int) -> Weight:
            shape = (EXPERTS, rows, columns)
            if device.type == "meta":
                values = _outline(shape, self.dtype, self.format)
            else:
                values = _varied(shape, generator).to(device, self.dtype)
                values = values if self.format is None else quantize(values, self.format)
            if self.storage == "transposed" and isinstance(values, torch.Tensor):
                return values.mT.contiguous().mT
            return values

        def bias(size: int) -> torch.Tensor | None:
            values = torch.randn(EXPERTS, size, generator=generator) / 2
            return values.to(device, self.dtype) if self.bias else None

        size = self.intermediate
        gate, up = weight(size, self.hidden), weight(size, self.hidden)
        if self.storage in ("halves", "interleaved"):
            both = weight(2 * size, self.hidden)
            interleaved = self.storage == "interleaved" and isinstance(both, torch.Tensor)
            if size % alignment(both, ROWS) == 0:
                gate, up = split_gate_up(both, interleaved=interleaved)
        # Small enough to clip, so that a backend that ignores them is caught.
        static = torch.tensor(1 / 448, device=device) if self.static_scales else None
        mapped = self.expert_map and torch.tensor(self.expert_map, dtype=torch.int32, device=device)
        return Description(
            gate=gate if self.gated else None,
            up=up,
            down=weight(self.hidden, size),
            activation=self.activation,
            gate_bias=bias(size) if self.gated else None,
            up_bias=bias(size),
            down_bias=bias(self.hidden),
            input_scale=static,
            down_input_scale=static,
            expert_map=mapped if isinstance(mapped, torch.Tensor) else None,
            weight_on_input=self.weight_on_input,
            options=Options(
                backend=backend,
                input_format=self.input_format,
                batch_invariant=self.batch_invariant,
            ),
        )


@functools.cache  # operators on the meta device are slow
def _outline(shape: tuple[int, ...], dtype: torch.dtype, format: Format | str | None) -> Weight:
    values = torch.empty(shape, dtype=dtype, device="meta")
    return values if format is None else quantize(values, format)


def _varied(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Magnitudes vary by expert, row, block and group, so that a wrong scale index shows."""
    values = torch.randn(shape, generator=generator) * shape[2] ** -0.5
    for dimension, run in ((0, 1), (1, 1), (1, 128), (2, 16), (2, 128)):
        factors = 2 ** (torch.rand(shape[dimension], generator=generator) - 0.5)
        values.transpose(dimension, 2).mul_(factors[torch.arange(len(factors)) // run])
    return values


class Trial:
    """A backend on one layer."""

    def __init__(self, backend: type[Backend], layer: Description, dtype: torch.dtype) -> None:
        self.layer, self.dtype = layer, dtype
        own, self._repacked = in_own_layout(backend, layer)
        self.backend = backend(own)
        self.device = self.layer.device
        self._generator = torch.Generator().manual_seed(1)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The weights and biases that the reference reads."""
        return self.layer.held_tensors()

    def roll_experts(self) -> None:
        """Give each expert the next one's weights, in place."""
        for tensor in self.tensors().values():
            tensor.copy_(torch.cat([tensor[1:], tensor[:1]]))
        if self._repacked is not None:
            self._repacked.rewrite(self.tensors())

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def rows(self, tokens: int) -> torch.Tensor:
        return self.normal(tokens, self.layer.hidden_size).to(self.dtype)

    def routing(self, tokens: int) -> Routing:
        ids = self.normal(tokens, self.layer.global_experts).argsort(1)[:, :TOP_K]
        return Routing(ids.int().contiguous(), self.normal(tokens, TOP_K).sigmoid())

    def compare(self, x: Rows, choice: Any, method: str = "run") -> torch.Tensor:
        """The backend's output, once it is known to be the reference's."""
        expected = getattr(ReferenceBackend(self.layer), method)(x, choice)
        self._poison_freed_memory()
        found = getattr(self.backend, method)(x, choice)
        what = f"the output of {method} for {x.shape[0]} tokens"
        require_tensor(what, found, (expected.dtype,), tuple(expected.shape), self.device)
        if not found.isfinite().all():
            raise MoEError(f"{what} holds NaN or infinity; expected finite values")
        errors, sizes = (
            (found.float() - expected.float()).norm(dim=-1),
            expected.float().norm(dim=-1),
        )
        if errors[sizes == 0].any():
            raise MoEError(f"{what} is not exactly zero where the reference's is")
        bound = error_bound(self.layer, x.dtype)
        if (error := errors.norm() / sizes.norm()) > bound:
            raise MoEError(f"{what} has a relative error of {error:.3g}; expected at most {bound}")
        if (wrong := errors > _TOKEN_SLACK * bound * sizes).any():
            raise MoEError(f"{what} is wrong at {wrong.nonzero()[0].tolist()}")
        return found

    def _poison_freed_memory(self) -> None:
        """The allocator hands these blocks out next, so a read of unwritten memory finds NaN."""
        sizes = [4**power for power in range(4, 11) for _ in range(4)]
        blocks = [torch.full((size,), -1, dtype=torch.int32, device=self.device) for size in sizes]
        blocks.clear()
